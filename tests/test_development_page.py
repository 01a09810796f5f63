"""Adds the model, key and task of docs/development.md to a copy of the package, as its reader would."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from scarabs.simulate import findings
from tests import tasks
from tests.helpers import ROOT, clean_environment
from tests.test_docs import DEVELOPMENT, blocks_of

PROGRAM = """
import json, sys
import scarabs
from tests.record_models import record_new_models

clicks, texts, pairs = json.load(sys.stdin)
auc = scarabs.train(clicks).metrics["valid"]["roc_auc"]
scored = scarabs.load(scarabs.train(texts).model_dir).predict([{"text": text} for pair in pairs for text in pair])
print(json.dumps({"auc": auc, "scores": [row["prediction"] for row in scored], "fixture": record_new_models()}))
"""


def insert_after(file, line, addition):
    before = file.read_text()
    assert before.count(line) == 1
    file.write_text(before.replace(line, line + addition))


@pytest.fixture
def checkout(tmp_path):
    for folder in ("scarabs", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("0.*", "test_*"))
    model, key, task = (code for language, code in blocks_of(DEVELOPMENT) if language == "python")
    for code in model, task:
        (tmp_path / code.splitlines()[0].removeprefix("# ")).write_text(code)
    insert_after(tmp_path / "scarabs/core/settings/train.py", "class Train(Settings):\n", key)
    lists = re.findall(r"Add `(.+?)` to `(\w+)` in `(\S+?)`", DEVELOPMENT.read_text())
    for (entry, name, file), bracket in zip(lists, "({", strict=True):
        insert_after(tmp_path / file, f"\n{name} = {bracket}\n", f"    {entry},\n")
    return tmp_path


def test_the_new_model_and_task_learn(checkout, bases, files):
    clicks = {
        "task": "ctr",
        "data": {"train": str(files["train"]), "labels": ["click"]},
        "model": {"name": "gatenet", "config": {"gate_bias": 2.0, "hidden_units": [16]}},
        "train": {"epochs": 3, "batch_size": 64, "refit": False, "report": False},
        "cluster": {"workers": 0},
        "output_dir": "runs/clicks",
    }
    pairs = [(f"{row['text']} 北京", f"{row['text']} 上海") for row in findings(80)]
    rows = [{"text": better, "worse": worse} for better, worse in pairs[:60]]
    texts = tasks.job("runs/texts", "text_classification", bases, rows, epochs=3, margin=1.0) | {"task": "text_ranking"}

    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        input=json.dumps([clicks, texts, pairs[60:]]),
        cwd=checkout,
        env=clean_environment(PYTHONPATH=str(checkout)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["auc"] > 0.6
    assert all(better > worse + 1 for better, worse in zip(found["scores"][::2], found["scores"][1::2], strict=True))
    assert found["fixture"].startswith("Recorded gatenet in zoo-")
