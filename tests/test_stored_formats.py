"""Runs stored by each release, which every later one must open whole. Never regenerate them: add another."""

import json
import shutil

import numpy as np
import pytest

import scarabs
from scarabs import InputError
from scarabs.job_file import load_job
from tests.helpers import ROOT, losses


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
