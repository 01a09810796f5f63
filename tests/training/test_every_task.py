"""What holds for every registered task. One launch runs all the jobs that need two workers."""

import json
import pickle
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import scarabs
from scarabs.cli import app
from scarabs.core.task_registry import LANGUAGE_TASKS, PRETRAINED_TASKS, TASKS
from tests.helpers import ROOT, assert_same_weights, losses, nearly, selected, weights
from tests.tasks import RESNET, TRANSFORMER, job, rows_of

SUPERVISED = [task for task in PRETRAINED_TASKS if task not in LANGUAGE_TASKS]
# For each case: its task, and its `data`, `model` and `train` keys.
CASES = {task: (task, {}, {}, {}) for task in TASKS} | {
    "score": ("text_matching", {"columns": {"score": "score"}}, {}, {}),
    "balanced": ("text_classification", {}, {}, {"class_weights": "balanced", "label_smoothing": 0.1}),
    "pairwise": ("text_matching", {"columns": {"score": "score"}}, {"two_towers": True}, {}),
    "in_batch": ("text_matching", {}, {}, {"loss": "in_batch", "micro_batch_size": None}),
    "negatives": (
        "text_matching",
        {"columns": {"negative": "target"}},
        {},
        {"loss": "in_batch", "micro_batch_size": None},
    ),
    "orpo": ("dpo", {}, {}, {"loss": "orpo", "metrics": ["exact_match"], "max_new_tokens": 3}),
    "grpo-kl": ("grpo", {}, {"lora": {"rank": 2}}, {"beta": 0.5, "iterations": 2, "temperature": 0.8}),
    "windows": ("question_answering", {"max_length": 20}, {}, {"gradient_checkpointing": True}),
    "transformer": (
        "seq2seq",
        {},
        {"name": "transformer", "config": TRANSFORMER, "tokenizer": {"vocab_size": 300}},
        {},
    ),
}
# A change that is meant to move these records its new ones, and says why in its commit.
RECORDED_LOSSES = json.loads((ROOT / "tests/fixtures/losses.json").read_text())
PROGRAM = "import pickle, sys, scarabs\nfor job in pickle.load(open(sys.argv[1], 'rb')): scarabs.train(job)"


def make(folder, bases, case, workers=0, **changes):
    # An epoch's last batch has one row, and SGD keeps rounding errors as small as they are.
    task, data, model, train = CASES[case]
    keys = {"max_steps": 8, "batch_size": 7, "micro_batch_size": 3, "eval_every": 100, "optimizer": "sgd"}
    return job(folder, task, bases, 29, data, model, workers, **keys | {"momentum": 0.5} | train | changes)


@pytest.fixture(scope="module")
def on_two_workers(warm, bases, tmp_path_factory, request):
    cases = selected(request, "case")
    folder = tmp_path_factory.mktemp("two")
    (folder / "jobs").write_bytes(pickle.dumps([make(folder / case, bases, case, None) for case in cases]))
    done = warm.run_workers(2, PROGRAM, folder / "jobs")
    assert done.returncode == 0, done.stderr[-5000:]
    return folder


@pytest.mark.parametrize("case", CASES)
def test_it_trains_alike_on_two_workers_resumes_reloads_and_predicts(case, bases, on_two_workers, tmp_path):
    keys = make(tmp_path / "whole", bases, case, micro_batch_size=None)
    result = scarabs.train(keys)
    assert case in RECORDED_LOSSES, f'Add to tests/fixtures/losses.json: "{case}": {losses(tmp_path / "whole")}'
    np.testing.assert_allclose(losses(tmp_path / "whole"), RECORDED_LOSSES[case], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(losses(on_two_workers / case), losses(tmp_path / "whole"), rtol=1e-4, atol=1e-5)
    assert_same_weights(on_two_workers / case, tmp_path / "whole", 1e-5)
    shared = json.loads((on_two_workers / case / "result.json").read_text())["valid"]
    assert shared == pytest.approx(result.metrics["valid"], rel=1e-3, abs=1e-4)

    for steps in (3, 8):
        continued = scarabs.train(make(tmp_path / "broken", bases, case, micro_batch_size=None, max_steps=steps))
    assert continued.resumed_from_step == 3
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")

    model, rows = scarabs.load(result.model_dir), keys["data"]["valid"]
    assert model.evaluate(rows) == pytest.approx(result.metrics["valid"], rel=1e-4, abs=1e-6)
    short = {"max_new_tokens": 2} if model.task.pipeline_tag == "text-generation" else {}
    together, alone = model.predict(rows, **short), model.predict(rows[3], **short)[0]
    assert all(found.items() >= row.items() for found, row in zip(together, rows, strict=True))
    assert alone == nearly(together[3])
    assert "prediction" in alone


@pytest.mark.parametrize("case", [*SUPERVISED, "reward", "score", "pairwise"])
def test_an_adapter_continues_and_folds_in(case, bases, tmp_path):
    def train(name, steps):
        keys = make(tmp_path / name, bases, case, max_steps=steps, optimizer="adamw", momentum=0, eval_every=4)
        keys["model"]["lora"] = {"rank": 2, "dropout": 0.1}
        return scarabs.train(keys), keys["data"]["valid"]

    train("broken", 2), train("broken", 4)
    result, rows = train("whole", 4)
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    assert any(tensor.any() for name, tensor in weights(tmp_path / "whole").items() if "lora_B" in name)
    done = CliRunner().invoke(app, ["export", result.model_dir, "--format", "merged", "-o", str(tmp_path / "merged")])
    assert done.exit_code == 0, done.exception
    for folder in (result.model_dir, tmp_path / "merged"):
        assert scarabs.load(folder).evaluate(rows) == pytest.approx(result.metrics["valid"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("case", [*SUPERVISED, "reward", "transformer", "pairwise"])
def test_the_saved_folder_is_whole_for_transformers(case, bases, tmp_path):
    folder = scarabs.train(make(tmp_path, bases, case, max_steps=1, precision="bf16")).model_dir
    auto_class = getattr(transformers, json.loads((tmp_path / "model/preprocessing.json").read_text())["head"])
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(model.state_dict(), scarabs.load(folder).model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("task", ["text_classification", "sft"])
def test_a_run_continues_without_the_model_that_it_started_from(task, bases, tmp_path):
    copies = shutil.copytree(bases, tmp_path / "bases")
    keys = {"model": {"add_tokens": ["<new>"]}}
    scarabs.train(job(tmp_path / "broken", task, copies, max_steps=2, **keys))
    shutil.rmtree(copies)
    assert scarabs.train(job(tmp_path / "broken", task, copies, max_steps=4, **keys)).resumed_from_step == 2
    scarabs.train(job(tmp_path / "whole", task, bases, max_steps=4, **keys))
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


def test_dropout_batch_norm_and_augmentation_resume_exactly(bases, tmp_path):
    data, model = {"augment": ["crop", "flip", "colour"]}, {"name": "resnet", "config": RESNET}
    for name, steps in ("broken", 6), ("broken", 9), ("whole", 9):
        scarabs.train(
            job(tmp_path / name, "image_classification", bases, 29, data, model, batch_size=7, max_steps=steps)
        )
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("task", [*SUPERVISED, "kto", "reward", "grpo"])
def test_each_demo_runs(task, bases, tmp_path, monkeypatch):
    base = job(tmp_path, task, bases, rows_of(task, 1))["model"]["name"]
    keys = ["cluster.workers=0", "cluster.cpus_per_worker=1", "train.max_steps=1", f"output_dir={tmp_path}"]
    keys += ["train.max_new_tokens=3"] if task == "grpo" else []
    monkeypatch.setattr(sys, "argv", ["demo", *keys, f"model.name={base}"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    runpy.run_path(str(ROOT / f"jobs/{task}.py"), run_name="__main__")
    assert json.loads((tmp_path / "result.json").read_text())["valid"]["rows"] >= 10
