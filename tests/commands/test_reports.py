"""report.html, the model card and MLflow."""

import html
import json
import os
import re
import shutil
import subprocess
from functools import partial

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import ModelCard

import scarabs
from scarabs.commands import driver
from scarabs.commands.reporting import importance
from scarabs.commands.reporting.tracker import imported_mlflow
from scarabs.core.task_registry import TASKS
from tests import tasks
from tests.helpers import logged, train

EVIL = "<script>document.title='run'</script><img src=x>$a_b$|"


def rendered(page, tmp_path):
    """The document as a browser has it, and a picture of it."""
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [
        *flags.split(),
        "disable-sync",
        "host-resolver-rules=MAP * ~NOTFOUND",
        *["no-sandbox"] * (not os.geteuid()),
    ]
    flags += [
        f"user-data-dir={tmp_path / 'profile'}",
        f"screenshot={tmp_path / 'page.png'}",
        "window-size=1200,1200",
        "dump-dom",
    ]
    command = [browser, *(f"--{flag}" for flag in flags), page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def importances_in(page):
    found = re.findall(r"<tr><td>([^<]*)(?:(?!</tr>).)*</span>([^<]*)", page)
    return {html.unescape(name): float(worth) for name, worth in found}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("reported")
    rows = pd.DataFrame({"noise": random.integers(5, size=900), EVIL: random.integers(3, size=900)})
    rows = rows.assign(
        y=(rows[EVIL] + random.normal(size=900) > 1).astype(int), kind=np.array(["a", "b", EVIL])[rows[EVIL]]
    )
    data = {"train": rows[:600], "valid": rows[600:], "labels": ["y", "kind"], "label_kinds": {"kind": "class"}}
    return folder, train(folder, data, epochs=8, learning_rate=0.02, log_every=5, report=True)


def test_the_report_has_the_runs_figures_and_finds_the_column_that_matters(run):
    folder, result = run
    page = (folder / "report.html").read_text()
    assert f"AUC {result.metrics['valid']['y_roc_auc']:.4f}" in page
    worth = importances_in(page)
    assert (list(worth), worth[EVIL] > 0.15, abs(worth["noise"]) < 0.03) == ([EVIL, "noise"], True, True)
    assert not re.search(r"""(src|href)=["'](?!#|data:)|url\((?!#)""", page)


@pytest.mark.parametrize("budget", [3000, 1000], ids=["alone", "in groups"])
def test_every_column_of_a_wide_table_is_ranked(budget, tmp_path, monkeypatch):
    monkeypatch.setattr(importance, "_MOST_ROWS_SCORED", budget)
    monkeypatch.setattr(importance, "SECONDS", 1e6)
    rows = pd.DataFrame(np.random.default_rng(0).integers(2, size=(1200, 100))).add_prefix("x")
    rows = rows.assign(y=rows.x97 & rows.x98)
    data = {"train": rows[:900], "valid": rows[900:], "labels": ["y"]}
    train(tmp_path, data, "lr", epochs=4, learning_rate=0.05, report=True)
    worth = importances_in(page := (tmp_path / "report.html").read_text())
    assert (len(worth), sorted(list(worth)[:2]), worth["x97"] > 0.1) == (100, ["x97", "x98"], True)
    assert ("when all were shuffled among" in page, "in groups" in page) == (True, budget == 1000)


def test_the_report_of_a_refitted_model_shows_the_validated_one(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"user_id": random.integers(30, size=600), "item_id": random.integers(20, size=600)})
    rows = rows.assign(timestamp=1_700_000_000 + 60 * np.arange(600), note="x", y=random.integers(2, size=600))
    data = {"train": rows, "labels": ["y"], "split_by": "timestamp", "ignore": ["note"]}
    result = train(tmp_path, data, epochs=3, learning_rate=0.05, report=True)
    page = html.unescape((tmp_path / "report.html").read_text())
    said = ["also learnt the held-out rows", "600 read, 540 trained on, 60 held out", "not used: 'note'", "baseline"]
    said += [f"AUC {result.metrics['valid']['roc_auc']:.4f}"]
    said += json.loads((tmp_path / "result.json").read_text())["remarks"]
    assert [words for words in said if words not in page] == []


def test_a_browser_shows_the_charts_and_runs_none_of_the_users_text(run, tmp_path):
    from PIL import Image

    page = rendered(run[0] / "report.html", tmp_path)
    assert (page.count("<svg"), "<script" in page, "<img" in page, "<title>ctr: deepfm" in page) == (
        6,
        False,
        False,
        True,
    )
    assert all(
        title in page
        for title in ("ROC of y", "Calibration of y", "Confusion matrix of kind", html.escape(EVIL, False))
    )
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB")).astype(int)
    assert (pixels[..., 2] - pixels[..., 0] > 100).sum() > 200  # the blue of the curves


def test_the_report_of_a_sweep_shows_its_trials_as_text(files, tmp_path, monkeypatch):
    ending = {"steps": 1, "seconds": 1.0, "error": None}
    trials = [
        {"trial": number, "status": "finished", "roc_auc": 0.5 + number / 10, "model.name": name, **ending}
        for number, name in enumerate([EVIL, "{{ 6 * 7 }}\x1b"])
    ]
    monkeypatch.setattr(driver, "write_report", partial(driver.write_report, trials=trials))
    train(tmp_path, files, max_steps=1, report=True)
    page = (tmp_path / "report.html").read_text()
    assert re.findall("<h[12]>([^<]*)", page)[:3] == ["ctr: a search of 2 trials", "Trials", "The winner: deepfm"]
    cells = list(map(html.unescape, re.findall("<td>([^<]*)</td>", page)))
    assert (EVIL in cells, r"{{ 6 * 7 }}\x1b" in cells, "<script" in page) == (True, True, False)


def test_the_hub_reads_the_card(run):
    card = ModelCard.load(run[0] / "model/README.md")
    assert card.data.pipeline_tag == "tabular-classification"
    assert f"{run[1].metrics['valid']['roc_auc']:.4g}" in card.text
    assert ("<script" in card.text.replace("\\<", ""), str(run[0]) in card.text) == (False, False)


@pytest.mark.parametrize("task", TASKS)
def test_every_task_gets_a_report_and_can_be_inspected(task, bases, tmp_path, capsys):
    from scarabs.commands.inspection import inspect

    keys = tasks.job(tmp_path, task, bases, 14, max_steps=1, report=True)
    inspect(scarabs.Job(**keys))
    assert capsys.readouterr().out.startswith("Rows: 14 train, 11 valid.")
    scarabs.train(keys)
    assert "was not written" not in (said := capsys.readouterr().err), said
    assert re.search("<h2>(Predictions|Samples)", (tmp_path / "report.html").read_text())
    assert str(bases) not in (tmp_path / "model/README.md").read_text()


def test_a_users_own_report_and_card_stay(files, tmp_path, capsys):
    train(tmp_path, files, max_steps=1)
    for name in "report.html", "model/README.md":
        (tmp_path / name).write_text("mine")
    train(tmp_path, files, max_steps=1, overwrite=True, report=True)
    assert [(tmp_path / name).read_text() for name in ("report.html", "model/README.md")] == ["mine"] * 2
    assert "report.html was not written" in capsys.readouterr().err


def test_mlflow_gets_one_record_of_a_continued_run_and_cannot_stop_it(files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    store = f"sqlite:///{tmp_path}/mlflow.db"
    for steps in 4, 8:
        result = train(tmp_path / "run", files, max_steps=steps, log_every=2, mlflow=store)
    client = imported_mlflow().MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("scarabs").experiment_id])
    history = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss"))
    assert (history, run.info.status, run.data.params["train.batch_size"]) == (
        logged(tmp_path / "run"),
        "FINISHED",
        "128",
    )
    assert run.data.metrics["test_roc_auc"] == result.metrics["test"]["roc_auc"]
    assert train(tmp_path / "other", files, max_steps=1, mlflow="nonsense://nowhere").steps == 1
    assert "MLflow missed an update" in capsys.readouterr().err
