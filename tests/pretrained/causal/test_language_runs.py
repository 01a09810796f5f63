"""Whole runs of the language tasks, and their models in use."""

import json
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import scarabs
from scarabs import InputError
from scarabs.cli import app
from scarabs.core.job_file import load_job
from tests.helpers import ROOT, assert_same_weights, losses
from tests.language import SIZES, assistant, chats, pairs, save_base, story, tokenizer, train, user, write_rows

ROWS = {"pretrain": [{"text": story(seed)} for seed in range(20)], "sft": chats(25), "dpo": pairs(25)}


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 0, (done.exception, done.output)
    return done.stdout


@pytest.fixture(scope="module")
def chat_model(llama, tmp_path_factory):
    keys = {"batch_size": 21, "micro_batch_size": 21, "max_steps": 120, "learning_rate": 0.01, "save_every": 1000}
    return train(tmp_path_factory.mktemp("chat"), "sft", llama, chats(21), **keys).model_dir


def test_a_new_model_trains_its_tokenizer_and_reports_bits_per_byte(tmp_path):
    model = {"tokenizer": {"vocab_size": 285}, "config": SIZES | {"intermediate_size": 48}}
    valid = [{"text": story(99, 3)}, {"text": story(98, 2)}]
    result = train(tmp_path / "run", "pretrain", "llama", ROWS["pretrain"], {"valid": valid}, model, max_steps=25)
    trained, own = (
        AutoModelForCausalLM.from_pretrained(result.model_dir),
        AutoTokenizer.from_pretrained(result.model_dir),
    )
    assert trained.config.vocab_size == len(own) == 285
    tokens = torch.tensor([[2, *(token for row in valid for token in [*own.encode(row["text"]), 2])]])
    loss, size = trained(tokens, labels=tokens).loss.item(), sum(len(row["text"].encode()) for row in valid)
    expected = {
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_byte": loss * (tokens.numel() - 1) / math.log(2) / size,
    }
    assert result.metrics["valid"] == pytest.approx(expected | {"rows": 1}, rel=1e-4)
    assert scarabs.load(result.model_dir).evaluate(valid) == pytest.approx(result.metrics["valid"], rel=1e-4)
    assert loss < 0.7 * math.log(285)
    assert json.loads((tmp_path / "run/result.json").read_text())["tokens_per_second"] > 0
    command("export", result.model_dir, "--format", "llama2c", "--output", tmp_path / "c")


def test_a_folder_without_weights_starts_from_scratch(tmp_path):
    save_base(tmp_path / "base")
    (tmp_path / "base/model.safetensors").unlink()
    keys = {"config": {"num_hidden_layers": 1, "initializer_range": 0.001}}
    train(tmp_path / "run", "pretrain", str(tmp_path / "base"), ROWS["pretrain"], None, keys, max_steps=1)
    assert losses(tmp_path / "run") == pytest.approx([math.log(len(tokenizer()))], rel=0.01)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").config.num_hidden_layers == 1


@pytest.mark.parametrize("lora", [None, {"rank": 2, "dropout": 0.1}], ids=["whole", "lora"])
@pytest.mark.parametrize("task", ROWS)
def test_a_run_continues_to_the_same_weights(task, lora, llama, tmp_path):
    rows, model = write_rows(tmp_path / "rows.jsonl", ROWS[task]), {"lora": lora, "add_tokens": ["<new>"]}
    train(tmp_path / "unbroken", task, llama, rows, {"max_length": 40}, model, max_steps=7)
    train(tmp_path / "continued", task, llama, rows, {"max_length": 40}, model, max_steps=3)
    assert scarabs.train(load_job(tmp_path / "continued/job.yaml", ["train.max_steps=7"])).resumed_from_step == 3
    assert_same_weights(tmp_path / "unbroken", tmp_path / "continued")


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_checkpointing_and_accumulation_change_nothing(lora, llama, tmp_path):
    train(tmp_path / "plain", "dpo", llama, ROWS["dpo"], None, {"lora": lora}, max_steps=4)
    train(
        tmp_path / "lean",
        "dpo",
        llama,
        ROWS["dpo"],
        None,
        {"lora": lora},
        max_steps=4,
        micro_batch_size=2,
        gradient_checkpointing=True,
    )
    np.testing.assert_allclose(losses(tmp_path / "lean"), losses(tmp_path / "plain"), atol=1e-4)
    assert losses(tmp_path / "lean")[-1] < 0.69


def test_bf16_keeps_its_weights_in_fp32_and_stays_close(llama, tmp_path):
    for precision in ("fp32", "bf16"):
        train(tmp_path / precision, "sft", llama, ROWS["sft"], precision=precision, max_steps=5)
    np.testing.assert_allclose(losses(tmp_path / "bf16"), losses(tmp_path / "fp32"), rtol=0.01)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "bf16/model").dtype == torch.float32


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_adapter_learns_its_new_tokens_and_folds_in(is_tied, tmp_path):
    base, size = save_base(tmp_path / "base", tie_word_embeddings=is_tied), len(tokenizer())
    rows = [{"prompt": [user("<ask>")], "completion": [assistant("<new>")]}]
    model = {"lora": {"rank": 2}, "add_tokens": ["<ask>", "<new>"]}
    result = train(
        tmp_path / "run", "sft", base, rows, {"test": rows}, model, max_steps=30, learning_rate=0.03, save_every=99
    )
    command("export", result.model_dir, "--format", "merged", "--output", tmp_path / "merged")
    before, merged = (AutoModelForCausalLM.from_pretrained(folder) for folder in (base, tmp_path / "merged"))
    for side in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, side)().weight for model in (before, merged))
        changed = (new[:size] != old).any(1).nonzero().flatten().tolist()
        assert tokenizer().convert_ids_to_tokens(changed) == ["<|im_start|>", "<|im_end|>"]  # new to this base too
        assert (new[size:] - old.mean(0)).abs().amax(1).min() > 0.01
    tokens = torch.tensor([[5, size, size + 1]])
    adapted = AutoPeftModelForCausalLM.from_pretrained(result.model_dir)
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, rtol=1e-4, atol=1e-4)
    for folder in (result.model_dir, tmp_path / "merged"):
        assert scarabs.load(folder).evaluate(rows) == pytest.approx(result.metrics["test"], rel=1e-3)
        assert scarabs.load(folder).predict(rows, max_new_tokens=1)[0]["prediction"] == "<new>"
    later = train(tmp_path / "later", "sft", result.model_dir, rows, {"valid": rows}, {"lora": {}}, max_steps=0)
    assert scarabs.load(later.model_dir).evaluate(rows) == pytest.approx(result.metrics["test"], rel=1e-3)
    save_base(tmp_path / "base", tie_word_embeddings=is_tied, initializer_range=0.1)
    assert scarabs.load(result.model_dir).evaluate(rows) == pytest.approx(result.metrics["test"], rel=1e-3)


def test_answers_stop_by_themselves(chat_model, tmp_path):
    assert command("generate", chat_model, "Say owl 3") == "owl owl owl\n"
    assert command("generate", Path(chat_model).parent, json.dumps([user("Say 猫 2")])) == "猫 猫\n"
    rows = chats(21)
    command("predict", chat_model, write_rows(tmp_path / "rows.jsonl", rows), "-o", tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").prediction.tolist() == [
        row["completion"][0]["content"] for row in rows
    ]
    with pytest.raises(InputError, match=r"row 2, column 'prompt': the prompt has \d+ tokens"):
        scarabs.load(chat_model).predict([{"prompt": "cat"}, {"prompt": " cat" * 200}])


def test_plain_text_is_continued_as_transformers_would(llama):
    tokens = torch.tensor([tokenizer().encode("The cat")])
    expected = AutoModelForCausalLM.from_pretrained(llama).generate(tokens, max_new_tokens=9)[0, tokens.shape[1] :]
    assert (
        command("generate", llama, "The cat", "chat=false", "max_new_tokens=9") == tokenizer().decode(expected) + "\n"
    )
    drawn = [
        command("generate", llama, "cat", "temperature=1", f"seed={seed}", "max_new_tokens=9") for seed in (1, 1, 2)
    ]
    assert drawn[0] == drawn[1] != drawn[2]


def test_a_run_on_a_changed_model_is_another_job(tmp_path):
    base = save_base(tmp_path / "base")
    train(tmp_path / "run", "sft", base, ROWS["sft"], max_steps=1)
    save_base(tmp_path / "base", initializer_range=0.1)
    with pytest.raises(InputError, match=r"the model that model\.name names has changed"):
        train(tmp_path / "run", "sft", base, ROWS["sft"], max_steps=2)
    with pytest.raises(InputError, match="must stay as it is"):
        train(tmp_path / "run", "sft", str(tmp_path / "run"), ROWS["sft"])


@pytest.mark.parametrize("task", ROWS)
def test_each_demo_runs(task, llama, tmp_path, monkeypatch):
    base = [] if task == "pretrain" else [f"model.name={llama}"]
    keys = ["cluster.workers=0", "cluster.cpus_per_worker=1", "train.max_steps=1", f"output_dir={tmp_path}", *base]
    monkeypatch.setattr(sys, "argv", ["demo", *keys])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    runpy.run_path(str(ROOT / f"jobs/{task}.py"), run_name="__main__")
    assert json.loads((tmp_path / "result.json").read_text())["valid"]["loss"] > 0


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_a_changed_config_outlasts_the_run(lora, llama, tmp_path):
    rows, model = ROWS["dpo"][:6], {"lora": lora, "config": {"rope_theta": 2.0}}
    result = train(tmp_path, "dpo", llama, rows, {"valid": rows}, model, max_steps=2)
    loaded = scarabs.load(result.model_dir)
    assert loaded.model.config.rope_parameters["rope_theta"] == 2
    assert loaded.evaluate(rows) == pytest.approx(result.metrics["valid"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "model", "words"),
    [
        ("bert", {"config": SIZES}, "sees the tokens that it should predict"),
        ("llama", {"config": SIZES | {"intermediate_size": 8, "num_key_value_heads": 3}}, "model.config"),
        (None, {"lora": {"targets": ["q_proj", "v_prj"]}}, "Did you mean 'v_proj'"),
    ],
)
def test_a_model_that_cannot_learn_as_asked_is_refused(name, model, words, llama, tmp_path):
    with pytest.raises(InputError, match=words):
        train(tmp_path, "pretrain", name or llama, ROWS["pretrain"], None, model | {"tokenizer": llama})
