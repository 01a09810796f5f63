"""Runs stored by each release, which every later one must open whole. Never regenerate them: add another."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import scarabs
from scarabs import InputError
from scarabs.core.job_file import load_job
from scarabs.models import MODELS
from tests.helpers import ROOT, last_checkpoint, losses, nearly, tensors_in, train
from tests.toy import IDS, ROW_MODELS, VALUES


@pytest.fixture(params=sorted((ROOT / "tests/fixtures").glob("format-*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads((request.param / "expected.json").read_text())


def test_a_stored_model_predicts_as_recorded(stored):
    found = scarabs.load("run/model").predict("rows.jsonl")
    np.testing.assert_allclose([row["probability"] for row in found], stored["probabilities"], atol=1e-5)
    assert [row["prediction"] for row in found] == stored["predictions"]


def test_a_stored_run_continues_as_recorded(stored):
    result = scarabs.train(load_job("run/job.yaml", [f"train.max_steps={len(stored['losses'])}"]))
    assert result.resumed_from_step == stored["steps"]
    np.testing.assert_allclose(losses("run"), stored["losses"], atol=1e-4)


@pytest.mark.parametrize(
    "file", ["run.json", "model/config.json", "model/preprocessing.json", "checkpoints/step-6/state.json"]
)
def test_a_newer_format_is_refused(stored, file):
    with open(f"run/{file}") as old:
        content = json.load(old)
    with open(f"run/{file}", "w") as new:
        json.dump(content | {"format_version": 999}, new)
    with pytest.raises(InputError, match=r"format version 999.*Upgrade"):
        scarabs.load("run/model")
        scarabs.train(load_job("run/job.yaml", ["train.max_steps=7"]))


@pytest.mark.parametrize("folder", sorted(ROOT.glob("tests/fixtures/tasks-*/*")), ids=lambda path: path.name)
def test_a_stored_model_of_each_task_works_as_recorded(folder):
    recorded, model = json.loads((folder / "expected.json").read_text()), scarabs.load(folder)
    scores = model.evaluate(recorded["rows"])
    assert {name: scores[name] for name in recorded["metrics"]} == nearly(recorded["metrics"])
    found = model.predict(recorded["rows"]) if recorded["predictions"] else []
    for row, expected in zip(found, recorded["predictions"], strict=False):
        assert {key: row[key] for key in expected} == nearly(expected)


@pytest.mark.parametrize("folder", sorted(ROOT.glob("tests/fixtures/adapter-*")), ids=lambda path: path.name)
def test_a_stored_adapter_of_dpo_scores_and_continues_as_recorded(folder, tmp_path):
    copy, recorded = shutil.copytree(folder, tmp_path / "stored"), json.loads((folder / "expected.json").read_text())
    for file in [
        *copy.glob("run/model/*.json"),
        copy / "run/job.yaml",
    ]:  # the checkpoint still names the old place
        file.write_text(file.read_text().replace("/tmp/stored", str(copy)))
    assert scarabs.load(copy / "run").evaluate(str(copy / "pairs.jsonl")) == nearly(recorded["metrics"])
    result = scarabs.train(load_job(copy / "run/job.yaml", [f"train.max_steps={len(recorded['losses'])}"]))
    assert result.resumed_from_step == recorded["steps"]
    np.testing.assert_allclose(losses(copy / "run"), recorded["losses"], atol=1e-4)
    assert scarabs.load(copy / "run").evaluate(str(copy / "pairs.jsonl"))["loss"] < recorded["metrics"]["loss"]


@pytest.mark.parametrize("folder", sorted(ROOT.glob("tests/fixtures/qlora-*")), ids=lambda path: path.name)
def test_a_stored_run_on_a_4_bit_base_scores_and_continues_as_recorded(folder, tmp_path):
    """The run has moved, and has only its own copy of the base, which is quantised anew."""
    copy, recorded = shutil.copytree(folder, tmp_path / "stored"), json.loads((folder / "expected.json").read_text())
    run, pairs = copy / "run", str(copy / "pairs.jsonl")
    assert scarabs.load(run).evaluate(pairs) == nearly(recorded["metrics"])
    changes = [f"output_dir={run}", f"data.train={pairs}", f"train.max_steps={len(recorded['losses'])}"]
    assert scarabs.train(load_job(run / "job.yaml", changes)).resumed_from_step == recorded["steps"]
    np.testing.assert_allclose(losses(run), recorded["losses"], atol=1e-4)


@pytest.mark.parametrize("name", ROW_MODELS)
def test_the_stored_weights_of_each_model_score_as_recorded(name):
    files = [file for file in ROOT.glob("tests/fixtures/zoo-*.json") if name in json.loads(file.read_text())]
    assert files, "Run `python -m tests.record_models`."
    for file in files:
        recorded, tensors = json.loads(file.read_text())[name], load_file(file.with_suffix(".safetensors"))
        model = MODELS[name](MODELS[name].config_class.from_dict(recorded["config"])).eval()
        model.load_state_dict({key.partition("/")[2]: x for key, x in tensors.items() if key.startswith(f"{name}/")})
        torch.testing.assert_close(model(IDS, VALUES).logits, torch.tensor(recorded["logits"]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("file", sorted(ROOT.glob("tests/fixtures/shards-*.json")), ids=lambda path: path.stem)
def test_a_stored_checkpoint_in_shards_predicts_and_hands_on_its_optimizer(file, files, tmp_path):
    checkpoint, recorded = file.with_suffix(""), json.loads(file.read_text())
    found = [row["probability"] for row in scarabs.load(checkpoint).predict(recorded["rows"])]
    assert found == pytest.approx(recorded["probabilities"], abs=1e-6)
    train(tmp_path, files, str(checkpoint), max_steps=0)
    before, after = (tensors_in(folder, "optimizer") for folder in (checkpoint, last_checkpoint(tmp_path)))
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
