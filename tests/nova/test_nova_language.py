"""0.1.2's programs for language models. Those in the fixtures also run on 0.1.2 itself."""

import json
import re
import runpy
import shutil
import sys

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import scarabs
from scarabs import InputError
from scarabs.nova import (
    DataFactoryWithLLMPretrain,
    TrainerFactoryWithLLMPretrain,
    TrainerFactoryWithLLMSFT,
)
from scarabs.task_factory import TaskArguments, TaskFactoryWithLLM
from tests.helpers import ROOT
from tests.language import ANIMALS, chats, story, tokenizer, write_rows
from tests.processes import torchrun

PROGRAMS = ROOT / "tests/fixtures/0.1.2-programs"


@pytest.fixture(autouse=True)
def home(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "base")
    write_rows(tmp_path / "stories.jsonl", [{"text": story(seed, 5)} for seed in range(30)])
    write_rows(tmp_path / "chats.jsonl", chats(21))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def logged(folder, key):
    return [line[key] for line in json.loads((folder / "trainer_state.json").read_text())["log_history"] if key in line]


def test_the_pretraining_program_runs_under_torchrun(tmp_path):
    done = torchrun(2, PROGRAMS / "pretrain.py", PROGRAMS / "pretrain.yaml")
    assert "Continued:  the\n" in done.stdout, done.stderr
    untrained, first, last = logged(folder := tmp_path / "pretrained/model", "eval_loss")
    assert last < first < 2 < untrained
    assert json.loads((folder / "eval_results.json").read_text())["eval_loss"] == pytest.approx(last, rel=1e-4)
    assert {"checkpoint-60", "config.json", "model.safetensors", "tokenizer.json"} < {
        path.name for path in folder.iterdir()
    }


def test_the_sft_program_trains_an_adapter(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sft.py", str(PROGRAMS / "sft.yaml")])
    runpy.run_path(str(PROGRAMS / "sft.py"))
    assert re.search(f"Answered: ({'|'.join(ANIMALS)})\n", capsys.readouterr().out)  # one word, and then it stops
    first, last = logged(tmp_path / "tuned/model", "loss")
    assert last < first
    assert not (tmp_path / "tuned/model/model.safetensors").exists()


def arguments(**keys):
    keys = {
        "data_format": "json",
        "model_tokenizer_config_name_or_path": "base",
        "use_cpu": True,
        "report_to": [],
        **keys,
    }
    return TaskArguments(**keys)


def test_each_line_is_an_example_with_the_loss_of_transformers(tmp_path):
    lines = [story(1, 1), story(2, 9)]
    (tmp_path / "lines.txt").write_text("\n\n".join(lines))
    files = {"train_file": "lines.txt", "valid_file": "lines.txt"}
    args = arguments(data_format="text", **files, do_train=True, do_eval=True, max_seq_length=20, max_steps=1)
    rows = DataFactoryWithLLMPretrain(args, tokenizer()).prepare_valid_dataset()
    assert rows == [{"text": line} for line in lines]
    examples = [torch.tensor([[*tokenizer().encode(line), 0][:20]]) for line in lines]
    model, counts = AutoModelForCausalLM.from_pretrained("base"), [ids.shape[1] - 1 for ids in examples]
    for given in (None, rows):
        before = model.lm_head.weight.clone()
        TaskFactoryWithLLM(args).train(TrainerFactoryWithLLMPretrain, model, ds_eval=given)
        assert not torch.equal(model.lm_head.weight, before)
        nats = sum(model(ids, labels=ids).loss.item() * count for ids, count in zip(examples, counts, strict=True))
        results = json.loads((tmp_path / "encode/model/eval_results.json").read_text())
        assert results["eval_loss"] == pytest.approx(nats / sum(counts), rel=1e-5)


def test_an_adapter_that_goes_on_from_another_answers_over_the_first_base():
    keys = {"train_file": "chats.jsonl", "do_train": True, "max_steps": 3, "learning_rate": 0.01}
    for start in (None, "encode/model/checkpoint-3"):
        task = TaskFactoryWithLLM(arguments(**keys, load_resume_from_checkpoint=start))
        task.train(TrainerFactoryWithLLMSFT, peft_config=LoraConfig(r=2))
    task.inference_with_load_model("base", AutoModelForCausalLM, "encode/model")
    ids = torch.tensor([tokenizer().encode(story(1, 2))])
    torch.testing.assert_close(
        task.model(ids).logits, scarabs.load("encode/model").model(ids).logits, rtol=0, atol=1e-4
    )


def test_rows_are_formatted_by_the_program_and_a_model_is_only_evaluated(tmp_path):
    write_rows(tmp_path / "pairs.jsonl", [{"question": "Say owl", "answer": "owl", "title": "Birds"}] * 4)
    args = arguments(train_file="pairs.jsonl", valid_file="pairs.jsonl", do_train=True, do_eval=True, max_steps=1)
    keys = {"formatting_func": lambda row: f"{row['question']} {row['answer']}"}
    TaskFactoryWithLLM(args).train(TrainerFactoryWithLLMSFT, **keys)
    trained = json.loads((results := tmp_path / "encode/model/eval_results.json").read_text())
    results.unlink()
    args.do_train, args.load_resume_from_checkpoint = False, "encode/model"
    TaskFactoryWithLLM(args).train(TrainerFactoryWithLLMSFT, **keys)
    assert json.loads(results.read_text()) == pytest.approx(trained)


def test_a_stopped_run_continues_to_the_same_weights():
    keys = {"train_file": "chats.jsonl", "do_train": True, "max_steps": 6, "save_steps": 3, "learning_rate": 0.01}
    TaskFactoryWithLLM(arguments(**keys)).train(TrainerFactoryWithLLMSFT)
    TaskFactoryWithLLM(arguments(**keys, output_dir="again", resume_from_checkpoint="encode/model/checkpoint-3")).train(
        TrainerFactoryWithLLMSFT
    )
    torch.testing.assert_close(
        load_file("encode/again/model.safetensors"), load_file("encode/model/model.safetensors"), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"compute_loss_func": print}, "compute_loss_func"),
        ({"data_collator": print}, "data_collator"),
        ({"ds_train": [{"input_ids": [1, 2]}]}, "are tokenized"),
        ({"peft_config": LoraConfig(use_dora=True)}, "use_dora"),
    ],
)
def test_what_a_job_cannot_follow_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        TaskFactoryWithLLM(arguments(train_file="chats.jsonl", do_train=True)).train(TrainerFactoryWithLLMSFT, **keys)
