import os
import shutil
import subprocess
import sys

import pytest

import scarabs
from scarabs import InputError
from scarabs.core.job_file import job_from_arguments, job_text, load_job

BASE = ["task=ctr", "data.train=a.csv", "data.labels=[click]"]


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("train.epoch=3", ["'train.epoch'", "'train.epochs'"]),
        ("trian.epochs=3", ["'trian'", "'train'"]),
        ("learning_rate=0.1", ["'train.learning_rate'"]),
        ("train.seed=1", ["Did you mean 'seed'"]),
        ("data.lables=[a]", ["'data.labels'"]),
        ("model.config.embeding_size=3", ["'model.config.embedding_size'"]),
        ("model.config.hidden_units=[8, 0]", ["model.config.hidden_units", "greater than 0"]),
        ("model.name=deepfn", ["'deepfm'"]),
        ("task=crt", ["'ctr'"]),
        ("data.features.user={kind: category, min_cuont: 2}", ["'data.features.user.min_count'"]),
        ("data.features.user.kind=categorical", ["data.features.user.kind", "'category'"]),
        ("data.features.user.min_count=2", ["no 'kind'"]),
        ("data.features.user={kind: category, share: item, min_count: 2}", ["data.features.user", "owner"]),
        ("data.features.age={kind: bucket, boundaries: [3, 1]}", ["must rise"]),
        ("data.features.click=number", ["data.labels", "data.features"]),
        ("data.labels=[a, a]", ["twice"]),
        ("data.top_k=3", ["no use in the task ctr"]),
        ("train.label_weights={clik: 2}", ["'click'"]),
        ("train.metric=group_auc", ["data.group_by"]),
        ("model.name=bpr", ["task=retrieval"]),
        ("data.labels=[]", ["data.labels"]),
        ("train.epochs=0", ["train.epochs", "greater than 0"]),
        ("train.epochs=true", ["train.epochs", "number"]),
        ("train.epochs=2.5", ["train.epochs"]),
        ("train.learning_rate=.nan", ["train.learning_rate", "finite"]),
        ("train.log_every=often", ["train.log_every", "'epoch'"]),
        ("train.momentum=0.9", ["sgd"]),
        ("train.metric=auc", ["roc_auc"]),
        ("train=3", ["train", "mapping"]),
        ("data.encoding=klingon", ["data.encoding"]),
        ("data.ignore=[a", ["data.ignore", "YAML"]),
        ("epochs", ["key=value"]),
    ],
)
def test_a_bad_key_is_named_with_its_fix(argument, words):
    with pytest.raises(InputError) as refusal:
        job_from_arguments([*BASE, argument])
    assert [word for word in words if word not in str(refusal.value)] == []


def test_required_keys_are_asked_for():
    with pytest.raises(InputError, match="'task'"):
        scarabs.Job(data={"train": "a.csv"})
    with pytest.raises(InputError, match=r"'data\.train'"):
        scarabs.Job(task="ctr")


def test_values_mean_what_was_typed():
    typed = ["train.learning_rate=2e-5", "train.max_steps=1e3", "data.ignore=[no, 007, 12, 2025-01-01]"]
    job = job_from_arguments([*BASE, *typed, "data.valid=*.csv", "data.delimiter=|", "output_dir=2025-01-01"])
    assert (job.train.learning_rate, job.train.max_steps, job.data.delimiter) == (2e-5, 1000, "|")
    assert job.data.ignore == ["no", "007", "12", "2025-01-01"]
    assert (job.data.valid, job.output_dir) == (os.path.abspath("*.csv"), os.path.abspath("2025-01-01"))


def test_a_columns_name_may_hold_dots():
    job = job_from_arguments(
        [*BASE, "data.features.a.b.kind=bucket", "data.features.a.b.bins=3", "data.features.c.d=number"]
    )
    assert (job.data.features["a.b"].bins, job.data.features["c.d"].kind) == (3, "number")


def test_paths_start_at_the_file_or_at_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    text = "task: ctr\noutput_dir: out\ndata: {train: [a.csv, 's3://b/c'], labels: y, features: {user: category}}"
    (tmp_path / "jobs/job.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    job = job_from_arguments(["jobs/job.yaml", "data.valid=day=3/v.csv", "data.features.user.min_count=4"])
    assert job.data.train == [str(tmp_path / "jobs/a.csv"), "s3://b/c"]
    assert (job.data.valid, job.output_dir) == (str(tmp_path / "day=3/v.csv"), str(tmp_path / "jobs/out"))
    assert job.data.features["user"].min_count == 4


@pytest.mark.parametrize(
    "space",
    [
        "{data.train: {choice: [FILE]}}",
        "{data.train: {grid_search: [[FILE, 's3://b/c']]}}",
        "{data: {train: {grid: [FILE]}, min_count: {choice: [1, 2]}}}",
        "{data: {choice: [{valid: FILE}]}}",
        "{data.valid: FILE, model.name: {choice: [deepfm]}}",
    ],
)
def test_paths_in_a_search_start_at_the_file_too(space, tmp_path):
    def read(file):
        text = f"task: ctr\ndata: {{train: a.csv, labels: y}}\ntune: {{space: {space.replace('FILE', file)}}}"
        (tmp_path / "job.yaml").write_text(text)
        return load_job(tmp_path / "job.yaml").tune.space

    assert read("b.csv") == read(str(tmp_path / "b.csv"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("task: ctr\ntask: ctr\n", "line 2.*duplicate"),
        ("task: ctr\ndata:\n\ttrain: a\n", "line 3.*tabs"),
        ("task: !!python/object/apply:os.getcwd []\n", "line 1"),
        ("", "holds no job"),
        ("format_version: 99\n", "Upgrade"),
    ],
)
def test_a_bad_file_is_named_by_line(tmp_path, text, words):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        load_job(tmp_path / "job.yaml")


def test_a_written_job_reads_back_the_same(tmp_path):
    features = {"no": "number", "007": {"kind": "sequence", "separator": "|"}, "a.b: é": "category", "1e3": "bucket"}
    job = load_job({"task": "ctr", "data": {"train": tmp_path / "a", "labels": ["on"], "features": features}})
    (tmp_path / "job.yaml").write_text(job_text(job))
    assert load_job(tmp_path / "job.yaml") == job


@pytest.mark.parametrize("arguments", [["--help"], ["models"], ["train", *BASE, "model.config.dropuot=0.1"]])
def test_help_and_refusals_import_nothing_heavy(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "scarabs", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "pyarrow", "numpy", "pandas"}


def stored_run(folder, marker="run.json", **keys):
    folder.mkdir(parents=True)
    data = {"train": str(folder.parent / "a.csv"), "labels": ["y"], **keys.pop("data", {})}
    (folder / "job.yaml").write_text(job_text(load_job({"task": "ctr", "output_dir": folder, "data": data, **keys})))
    (folder / marker).write_text("{}")
    (folder.parent / "a.csv").touch()


def test_a_copied_run_writes_nothing_into_the_original(tmp_path):
    old, new = tmp_path / "project/run", tmp_path / "elsewhere/copy"
    stored_run(old, data={"cache_dir": str(old / "rows")})
    shutil.copytree(old, new)
    job = load_job(new / "job.yaml")
    assert (job.output_dir, job.data.cache_dir) == (str(new), str(new / "rows"))
    assert job.data.train == str(tmp_path / "project/a.csv")
    assert load_job(new / "job.yaml", [f"output_dir={tmp_path}/third"]).output_dir == str(tmp_path / "third")


def test_data_that_moved_with_its_run_is_found(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    stored_run(old / "run", data={"valid": [str(old / "*.csv"), "s3://b/c"], "cache_dir": str(old / "gone")})
    old.rename(new)
    data = load_job(new / "run/job.yaml").data
    assert (data.train, data.valid, data.cache_dir) == (str(new / "a.csv"), [str(new / "*.csv"), "s3://b/c"], None)


def test_a_downloaded_run_continues_on_the_disk(tmp_path):
    stored_run(tmp_path / "run", output_dir="s3://b/run?region=x", data={"cache_dir": "s3://b/run/rows?region=x"})
    job = load_job(tmp_path / "run/job.yaml")
    assert (job.output_dir, job.data.cache_dir) == (str(tmp_path / "run"), str(tmp_path / "run/rows"))


def test_a_moved_sweep_trains_its_winner_again_inside_itself(tmp_path):
    stored_run(tmp_path / "old", "sweep.json", output_dir=tmp_path / "old/again-3")
    (tmp_path / "old").rename(tmp_path / "new")
    assert load_job(tmp_path / "new/job.yaml").output_dir == str(tmp_path / "new/again-3")


@pytest.mark.parametrize(
    ("first_line", "stored", "meant"),
    [("format_version: 1", "null", False), ("format_version: 1", "day", "day"), ("", "null", None)],
)
def test_a_job_of_version_1_keeps_its_seeded_split(first_line, stored, meant, tmp_path):
    (tmp_path / "job.yaml").write_text(f"{first_line}\ntask: ctr\ndata: {{train: a, labels: y, split_by: {stored}}}")
    assert load_job(tmp_path / "job.yaml").data.split_by == meant
