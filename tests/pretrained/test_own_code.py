"""Users' own code, as docs/extending.md shows it."""

import importlib
import json
import pickle
import re
import shutil
import subprocess
import sys

import pytest
from sklearn.metrics import precision_score

import scarabs
from scarabs import InputError
from scarabs.cluster import own_code
from scarabs.core import plugins
from scarabs.core.job_file import load_job
from scarabs.simulate import findings
from tests import tasks
from tests.helpers import ROOT, assert_same_weights, job, logged, run, train

pytestmark = pytest.mark.usefixtures("registry")


@pytest.fixture
def code(tmp_path):
    (folder := tmp_path / "code").mkdir()
    for text, name in re.findall(
        r"```python\n(# (\S+\.py)\n.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    ):
        # The callback then stops at its second validation, however little five steps have taught the model.
        (folder / name).write_text(text.replace('["top_tenth"] > 0.2', '["top_tenth"] > 0'))
    return sorted(map(str, folder.iterdir()))


def own_task(folder, files, code, workers=0, **keys):
    data = {split: files[split] for split in ("train", "valid")}
    return job(folder, data, workers=workers, task="ceiling", **keys) | {
        "code": code,
        "model": {"config": {"width": 3}},
    }


def own_model(folder, files, code, workers=0, **keys):
    keys = {"metrics": ["top_tenth"], "metric": "top_tenth", "callbacks": ["good_enough"], "eval_every": 5, **keys}
    return job(folder, files, "gated", {"gate_bias": 2}, workers, **keys) | {"code": code}


def test_it_all_reaches_ray_workers_that_lack_the_files(ray_instance, files, code, tmp_path):
    def own_text_model(folder, files, code, workers, **keys):
        model = {"name": "bag", "tokenizer": {"vocab_size": 300}}
        rows = [row | {"label": int(row["label"] == "bird")} for row in findings(20)]
        keys |= {"metrics": "top_tenth", "callbacks": "good_enough"}
        return tasks.job(folder, "text_classification", tmp_path, rows, {"valid": rows}, model, workers, **keys) | {
            "code": code
        }

    for make, workers in (own_task, 2), (own_text_model, 1):
        alone, on_ray = (
            scarabs.train(make(tmp_path / f"{make.__name__}{n}", files, code, n, max_steps=12)) for n in (0, workers)
        )
        assert_same_weights(alone.output_dir, on_ray.output_dir, 1e-4)
        assert on_ray.metrics["valid"] == pytest.approx(alone.metrics["valid"], abs=1e-2)


def test_an_own_task_resumes_learns_and_needs_its_code_to_predict(files, code, tmp_path):
    for name, steps in ("broken", 25), ("broken", 90), ("whole", 90):
        result = scarabs.train(own_task(tmp_path / name, files, code, max_steps=steps, schedule="constant"))
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    assert result.metrics["valid"]["covered"] == pytest.approx(0.9, abs=0.06)
    (found,) = scarabs.load(result.model_dir).predict({"topic": "music", "device": "unheard of"})
    assert 15 < found["prediction"] < 40
    done = run("evaluate", result.model_dir, files["valid"])
    assert (done.returncode, "registers 'ceiling'" in done.stderr, "code=FILE" in done.stderr) == (2, True, True)


def test_a_callbacks_state_outlasts_a_stop(files, code, tmp_path):
    assert scarabs.train(own_model(tmp_path / "run", files, code, max_steps=5)).steps == 5
    result = scarabs.train(own_model(tmp_path / "run", files, code, max_steps=50))
    assert (result.resumed_from_step, result.steps) == (5, 10)
    assert json.loads((tmp_path / "run/result.json").read_text())["stopped_early"]
    assert result.metrics["valid"]["top_tenth"] == max(
        score for _, score in logged(tmp_path / "run", "valid_top_tenth")
    )


def test_a_metric_gets_the_labels_as_they_were_written(bases, files, tmp_path):
    @scarabs.register_metric("sure", "min")
    def sure(label, prediction):
        return precision_score(label, prediction, labels=["other", "phone"], average="micro", zero_division=0)

    rows = findings(30)
    runs = {
        "label": (
            tasks.train(
                tmp_path / "text", "text_classification", bases, rows, {"valid": rows}, metrics="sure", max_steps=3
            ),
            rows,
        ),
        "device": (
            train(tmp_path / "table", files | {"labels": "device"}, task="tabular_classification", metrics="sure"),
            files["valid"],
        ),
    }
    for column, (result, valid) in runs.items():
        found = scarabs.load(result.model_dir).predict(valid)
        assert (
            0
            < result.metrics["valid"]["sure"]
            == sure(*([row[key] for row in found] for key in (column, "prediction")))
        )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("-0.1 * above)", "-0.1 * above).mean()", r"shape \(\) for \d+ examples"),
        ('float(row["position"])', 'float(row["topic"])', r"train.parquet, row 1: ceiling cannot read it \(ValueError"),
        ('"value": float}', '"value": int}', "the field 'value' is"),
        ("width=4", "size=4", "model.config does not suit"),
        ('return {"covered"', 'return {"other"', "name 'covered'"),
        ("import torch", "import absent_module", r"my_task.py, line 2: ModuleNotFoundError"),
        ('"ceiling"', '"ctr"', "a task named 'ctr' already"),
    ],
)
def test_a_mistake_in_an_own_task_is_named(old, new, words, files, code, tmp_path):
    path = tmp_path / "code/my_task.py"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=words):
        scarabs.train(own_task(tmp_path / "run", files, str(path), max_steps=1))


def test_an_unregistered_name_is_refused_at_once(files, code):
    plugins.import_code(code)
    with pytest.raises(InputError, match="Did you mean 'good_enough'"):
        scarabs.Job(**job("run", files, callbacks="good_enuf"))


def test_a_tasks_defaults_give_way_and_changed_code_reads_the_rows_again(files, code, tmp_path):
    path, helper = tmp_path / "code/my_task.py", tmp_path / "code/my_helper.py"
    helper.write_text("SCALE = 1")
    text = (
        path.read_text()
        .replace("float(row[", "my_helper.SCALE * float(row[")
        .replace("import torch", "import torch, my_helper")
    )
    path.write_text(text.replace('"epochs": 3', '"optimizer": "sgd", "weight_decay": 0.1'))
    keys = own_task(tmp_path / "run", files, str(path), weight_decay=0, max_steps=1)
    assert scarabs.train(keys).metrics == (first := scarabs.train(keys)).metrics
    settled = load_job(tmp_path / "run/job.yaml").train
    assert (settled.optimizer, settled.weight_decay) == ("sgd", 0)
    helper.write_text("SCALE = 100")
    importlib.reload(sys.modules["my_helper"])
    assert scarabs.train(keys | {"overwrite": True}).metrics["valid"]["loss"] > 50 * first.metrics["valid"]["loss"]


def test_a_tabular_model_is_rebuilt_where_its_file_is_not(files, code, tmp_path):
    checked = scarabs.Job(**own_model(tmp_path / "run", files, code))
    own_code.send_by_value()
    (tmp_path / "sent").write_bytes(pickle.dumps((own_code.bundle(checked), checked.to_dict())))
    shutil.rmtree(tmp_path / "code")
    program = "import pickle, scarabs.cluster.own_code as own, scarabs\ncode, job = pickle.load(open('sent', 'rb'))\n"
    done = subprocess.run(
        [sys.executable, "-c", f"{program}own.install(code); print(scarabs.train(job).steps)"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "10\n", done.stderr
