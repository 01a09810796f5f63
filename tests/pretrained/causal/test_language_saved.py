"""What a language run saves is the model that it trained, also to transformers and peft alone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

import scarabs
from scarabs import InputError
from scarabs.inference.merged import export_merged
from tests.helpers import assert_same_weights
from tests.language import CHATML, assistant, save_base, tokenizer, train, user
from tests.multimodal import PROCESSOR, save_multimodal

ASKED, ANSWER = user("Say cat <new>"), assistant("cat <new> dog")
ROWS = [{"messages": [ASKED, ANSWER]}] * 2
LORA = {"lora": {"rank": 2}}


def tune(folder, base, model, steps=2, **keys):
    keys = {"max_steps": steps, "learning_rate": 0.02, "eval_every": 2, **keys}
    return train(folder, "sft", str(base), ROWS, {"valid": ROWS}, model, **keys)


@torch.no_grad()
def loss_of(model, folder):
    """transformers' own, on the answer and the token that ends it."""
    words = AutoTokenizer.from_pretrained(folder)
    prompt = words.apply_chat_template([ASKED], chat_template=CHATML, add_generation_prompt=True)
    start = len(prompt["input_ids"])
    tokens = torch.tensor([words.apply_chat_template([ASKED, ANSWER], chat_template=CHATML)["input_ids"][:-1]])
    logits = model.eval()(input_ids=tokens).logits
    return torch.nn.functional.cross_entropy(logits[0, start - 1 : -1], tokens[0, start:]).item()


def named_base(folder):
    return json.loads(Path(f"{folder}/adapter_config.json").read_text())["base_model_name_or_path"]


def assert_same_everywhere(result, merged, auto_class=AutoModelForCausalLM):
    folder = result.model_dir
    export_merged(folder, str(merged), False)
    on_its_base = PeftModel.from_pretrained(auto_class.from_pretrained(named_base(folder)), folder)
    found = {
        "evaluate": scarabs.load(folder).evaluate(ROWS)["loss"],
        "AutoPeftModelForCausalLM": loss_of(AutoPeftModelForCausalLM.from_pretrained(folder), folder),
        "PeftModel": loss_of(on_its_base, folder),
        "merged by peft": loss_of(on_its_base.merge_and_unload(), folder),
        "exported": loss_of(auto_class.from_pretrained(merged), merged),
    }
    assert result.best_step > 0
    assert found == pytest.approx(dict.fromkeys(found, result.metrics["valid"]["loss"]), rel=1e-4)


@pytest.mark.parametrize(
    ("targets", "tokens"),
    [(["embed_tokens", "lm_head"], []), (["embed_tokens"], ["<new>"]), (["lm_head", "q_proj"], ["<new>"])],
    ids=["both", "embeddings", "head"],
)
def test_an_adapter_on_tied_layers_is_the_same_everywhere(targets, tokens, llama, tmp_path):
    model = {"lora": {"rank": 2, "targets": targets}, "add_tokens": tokens}
    assert_same_everywhere(tune(tmp_path / "run", llama, model), tmp_path / "merged")


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_adapter_that_peft_put_on_tied_layers_is_folded_in_rightly(is_tied, llama, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=is_tied, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    export_merged(str(tmp_path / "adapter"), str(tmp_path / "merged"), False)
    expected = pytest.approx(loss_of(model, llama), rel=1e-4)
    assert loss_of(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), tmp_path / "merged") == expected
    assert scarabs.load(tmp_path / "adapter").evaluate(ROWS)["loss"] == expected


def test_peft_finds_the_config_that_the_job_changed(llama, tmp_path):
    model = LORA | {"config": {"rope_theta": 2.0, "rms_norm_eps": 0.1}}
    tune(tmp_path / "run", llama, model)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    result = tune(moved, llama, model, 4)
    assert_same_everywhere(result, tmp_path / "merged")
    (changed,) = (moved / "base").glob("changed-*")
    assert (changed / "model.safetensors").samefile(f"{llama}/model.safetensors")


def test_peft_finds_added_tokens_and_an_earlier_adapter(llama, tmp_path):
    first = tune(tmp_path / "first", llama, LORA | {"add_tokens": ["<new>"]})
    assert_same_everywhere(first, tmp_path / "merged-first")
    second = tune(tmp_path / "second", first.model_dir, LORA)
    shutil.rmtree(tmp_path / "first")
    assert_same_everywhere(second, tmp_path / "merged-second")
    copy = shutil.copytree(second.model_dir, tmp_path / "away/copy")
    assert scarabs.load(copy).evaluate(ROWS)["loss"] == pytest.approx(second.metrics["valid"]["loss"], rel=1e-4)


@pytest.mark.parametrize("model", [{}, LORA], ids=["whole", "adapter"])
def test_generation_settings_and_named_templates_survive(model, tmp_path):
    base = save_base(tmp_path / "base")
    settings = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": 0}  # transformers objects: do_sample is missing
    (tmp_path / "base/generation_config.json").write_text(json.dumps(settings))
    words = AutoTokenizer.from_pretrained(base)
    words.chat_template = {"default": CHATML, "rag": "{{ documents }}"}
    words.save_pretrained(base)
    tune(tmp_path / "run", base, model)
    saved = tune(tmp_path / "run", base, model, 4).model_dir
    if model:
        export_merged(saved, saved := str(tmp_path / "merged"), False)
    found = GenerationConfig.from_pretrained(saved)
    assert (found.temperature, found.top_p) == (0.6, 0.9)
    assert found.eos_token_id == tokenizer().convert_tokens_to_ids(["<|end|>", "<|im_end|>"])
    assert AutoTokenizer.from_pretrained(saved).chat_template == words.chat_template


def assert_only_text_is_tuned(base, saved):
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (base, saved))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    old, new = (json.loads(Path(f"{folder}/config.json").read_text()) for folder in (base, saved))
    assert (new["architectures"], new["model_type"]) == (old["architectures"], old["model_type"])
    assert {name: json.loads(Path(f"{saved}/{name}").read_text()) for name in PROCESSOR} == PROCESSOR


@pytest.fixture(scope="module")
def multimodal(request, tmp_path_factory):
    return save_multimodal(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("multimodal", ["llama4", "mistral3", "qwen3_5"], indirect=True)
def test_only_the_text_part_of_a_multimodal_model_is_tuned(multimodal, tmp_path):
    result = tune(tmp_path, multimodal, {}, weight_decay=0.1)
    assert_only_text_is_tuned(multimodal, result.model_dir)
    trained = AutoModelForImageTextToText.from_pretrained(result.model_dir)
    assert loss_of(trained, result.model_dir) == pytest.approx(result.metrics["valid"]["loss"], rel=1e-4)
    assert AutoTokenizer.from_pretrained(result.model_dir).chat_template == CHATML

    prompts = [{"prompt": "cat"}, {"prompt": "The cat saw the dog"}]
    answers = scarabs.load(result.model_dir).predict(prompts, max_new_tokens=3)
    inputs = tokenizer().apply_chat_template([user("cat")], add_generation_prompt=True, return_tensors="pt")
    expected = trained.generate(**inputs, max_new_tokens=3)[0, inputs["input_ids"].shape[1] :]
    assert answers[0]["prediction"] == tokenizer().decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("multimodal", ["llama4", "qwen3_5", "qwen3_vl"], indirect=True)
def test_only_the_text_part_of_a_multimodal_model_gets_adapters(multimodal, tmp_path):
    result = tune(tmp_path / "run", multimodal, LORA)
    adapted = load_file(f"{result.model_dir}/adapter_model.safetensors")
    assert all("language_model" in name or "lm_head" in name for name in adapted)
    assert_same_everywhere(result, tmp_path / "merged", AutoModelForImageTextToText)
    assert_only_text_is_tuned(multimodal, tmp_path / "merged")
    assert type(AutoPeftModel.from_pretrained(result.model_dir).get_base_model()).__name__.endswith("Generation")


@pytest.mark.parametrize("multimodal", ["gemma3"], indirect=True)
@pytest.mark.parametrize("model", [{}, LORA], ids=["whole", "adapter"])
def test_a_multimodal_run_continues_to_the_same_weights(model, multimodal, tmp_path):
    tune(tmp_path / "unbroken", multimodal, model, 4)
    tune(tmp_path / "continued", multimodal, model)
    assert tune(tmp_path / "continued", multimodal, model, 4).resumed_from_step == 2
    assert_same_weights(tmp_path / "unbroken", tmp_path / "continued")


@pytest.mark.parametrize("multimodal", ["gemma3"], indirect=True)
def test_a_checkpoint_whose_optimizer_has_the_vision_tower_continues(multimodal, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("scarabs.pretrained.building.freeze_all_but_text", lambda model: None)
        tune(tmp_path, multimodal, {})
    assert tune(tmp_path, multimodal, {}, 4).resumed_from_step == 2


@pytest.mark.parametrize("multimodal", ["gemma3"], indirect=True)
def test_a_job_s_keys_concern_the_text_part(multimodal, tmp_path):
    template, config = CHATML + "{# ours #}", {"text_config": {"rms_norm_eps": 0.1}}
    model = {
        "lora": {"targets": ["q_proj"]},
        "add_tokens": ["<a>", "<new>"],
        "chat_template": template,
        "config": config,
    }
    result = tune(tmp_path / "run", multimodal, model)
    assert not any("vision" in name for name in load_file(f"{result.model_dir}/adapter_model.safetensors"))
    assert_same_everywhere(result, tmp_path / "merged", AutoModelForImageTextToText)
    assert not (tmp_path / "merged/chat_template.json").exists()  # a processor would prefer that
    with pytest.raises(InputError, match="'fc1', which is not in the model's text part"):
        tune(tmp_path / "other", multimodal, {"lora": {"targets": ["fc1"]}})


@pytest.mark.parametrize("multimodal", ["qwen3_5"], indirect=True)
def test_an_adapter_for_the_text_part_alone_opens(multimodal, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(multimodal), config)
    model.save_pretrained(tmp_path)
    assert scarabs.load(tmp_path).evaluate(ROWS)["loss"] == pytest.approx(loss_of(model, multimodal), rel=1e-4)
