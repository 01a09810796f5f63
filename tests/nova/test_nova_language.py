"""0.1.2's programs for language models. Those in the fixtures also run on 0.1.2 itself."""

import json
import re
import runpy
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from scarabs import InputError
from scarabs.nova import (
    CollatorFactoryWithLLMSFT,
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
    first, last = logged(folder := tmp_path / "pretrained/model", "eval_loss")
    assert last < first < 2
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
    args = arguments(data_format="text", valid_file="lines.txt", do_eval=True, max_seq_length=20)
    rows = DataFactoryWithLLMPretrain(args, tokenizer()).prepare_valid_dataset()
    assert [row["input_ids"] for row in rows] == [[*tokenizer().encode(line), 0][:20] for line in lines]
    model = AutoModelForCausalLM.from_pretrained("base")
    expected = model(**CollatorFactoryWithLLMSFT(20, pad_id=0, pad_to_multiple_of=8)(rows)).loss.item()
    for given in (None, rows):
        TaskFactoryWithLLM(args).train(TrainerFactoryWithLLMPretrain, model, ds_eval=given)
        assert json.loads((tmp_path / "encode/model/eval_results.json").read_text())["eval_loss"] == pytest.approx(
            expected, rel=1e-5
        )


def test_a_stopped_run_continues_to_the_same_weights():
    keys = {"train_file": "chats.jsonl", "do_train": True, "max_steps": 6, "save_steps": 3, "learning_rate": 0.01}
    TaskFactoryWithLLM(arguments(**keys)).train(TrainerFactoryWithLLMSFT)
    TaskFactoryWithLLM(arguments(**keys, output_dir="again", resume_from_checkpoint="encode/model/checkpoint-3")).train(
        TrainerFactoryWithLLMSFT
    )
    torch.testing.assert_close(
        load_file("encode/again/model.safetensors"), load_file("encode/model/model.safetensors"), rtol=0, atol=0
    )


def test_what_belongs_to_the_old_trainer_is_refused():
    with pytest.raises(InputError, match="compute_loss_func"):
        TaskFactoryWithLLM(arguments()).train(TrainerFactoryWithLLMSFT, compute_loss_func=print)
