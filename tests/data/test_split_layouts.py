"""Folders whose files are laid out in splits."""

import json
import shutil
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import scarabs
from scarabs.commands.planning import open_inputs
from scarabs.core.errors import InputError
from scarabs.core.job_file import load_job
from scarabs.core.storage import Place
from scarabs.data.layout import splits_by_name
from scarabs.data.source import Piece
from scarabs.training.run_folder import RunFolder
from tests import helpers, tasks

# Training, validation and test files, and those of no split.
LAYOUTS = [
    ("data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet", "", "data/test-00000-of-00001.parquet", ""),
    ("train.jsonl", "validation.jsonl", "test.jsonl", ""),
    ("train.tsv", "dev.tsv", "", "labels.txt"),
    ("train/part-0.parquet train/part-1.parquet", "val/part-0.parquet", "test/part-0.parquet", ""),
    ("data/train/data-00000-of-00001.arrow", "", "data/test/data-00000-of-00001.arrow", ""),
    ("x_train.csv", "x_valid.csv", "x_test.csv", "contest.csv"),
    ("train.csv", "", "test.csv", "sample_submission.csv stores.csv oil.csv train.py"),
    ("x_train.csv", "", "x_test.csv", "a.py b.py c.py"),
    ("TrainSet.csv", "", "TestSet.csv", ""),
    ("trainset.csv", "", "testdata.csv", ""),
    ("train-v1.1.json", "dev-v1.1.json", "", ""),
    ("eng.train", "eng.testa", "eng.testb", ""),
    ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw", ""),
    ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", "", ""),
    ("split=train/day=1/a.parquet", "", "split=test/day=2/a.parquet", ""),
    ("blood_test_train.csv", "", "blood_test_test.csv", ""),
    ("train_delays_train.csv", "", "train_delays_test.csv", ""),
    ("2024.csv 2025.csv", "", "test.csv", ""),
    ("train/cat/1.jpg train/train/2.jpg", "val/cat/3.jpg", "test/train/4.jpg", ""),
    ("cat/train/1.jpg dog/train/1.jpg", "", "cat/test/1.jpg", ""),
    ("seg_train/seg_train/sea/1.jpg", "", "seg_test/seg_test/sea/1.jpg", "seg_pred/seg_pred/1.jpg"),
    ("train/1.jpg train/metadata.csv", "", "test/1.jpg test/metadata.csv", ""),
]
NOT_LAYOUTS = [
    "contest.csv latest.csv constraints.csv interval.csv",
    "train-0.parquet train-1.parquet",
    "train.csv more.csv",
    "valid.csv invalid.csv",
    "dev.csv prod.csv",
    "ab_test_monday.csv tuesday.csv",
    "group=test/a.csv group=control/a.csv vehicle=train/a.csv",
    "bus/1.jpg train/2.jpg car/test_3.jpg",
    "bus/1.jpg train/2.jpg test_tube/3.jpg",
    "emma.txt the_great_train_robbery.txt the_turing_test.txt",
    "train.py test_model.py test_loop.py model.py",
    "a.py b.py c.py tests/fixtures/train.json tests/fixtures/test.json",
    "training.md testing.md install.md index.md usage.md",
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout[0].split()[0])
def test_usual_layouts_are_splits(layout):
    expected = {name: files.split() for name, files in zip(("train", "validation", "test"), layout, strict=False)}
    files = " ".join(layout).split()
    assert splits_by_name(files, ".jpg" in layout[0]) == {name: own for name, own in expected.items() if own}


@pytest.mark.parametrize("files", NOT_LAYOUTS)
def test_a_word_in_a_name_is_no_layout(files):
    assert splits_by_name(files.split(), ".jpg" in files) == {}


@pytest.fixture
def folder(clicks, tmp_path):
    (folder := tmp_path / "clicks").mkdir()
    for name, rows in {"train-0": clicks[:200], "train-1": clicks[200:400], "dev": clicks[400:470]}.items():
        pq.write_table(rows, folder / f"{name}.parquet")
    pq.write_table(clicks[470:520], folder / "test.parquet")
    return folder


def opened(tmp_path, **data):
    inputs = open_inputs(load_job(helpers.job(tmp_path / "run", {"labels": ["click"], **data})))
    return {split: [Path(source.name).stem for source in own] for split, own in inputs.sources.items()}


def test_a_folders_splits_train_the_model_that_its_files_do(folder, tmp_path, capsys):
    result = helpers.train(tmp_path / "a", {"train": str(folder), "labels": ["click"]})
    assert "'train' is data.train; 'validation' is data.valid; 'test' is data.test." in capsys.readouterr().err
    files = {"train": folder / "train-*", "valid": folder / "dev.parquet", "test": folder / "test.parquet"}
    assert helpers.train(tmp_path / "b", {**files, "labels": ["click"]}).metrics == result.metrics

    model = scarabs.load(result.model_dir)
    assert model.evaluate(str(folder))["roc_auc"] == pytest.approx(result.metrics["test"]["roc_auc"])
    assert (len(model.predict(str(folder))), len(model.predict(f"{folder}#all"))) == (50, 520)
    assert model.evaluate(f"{folder}#val")["rows"] == 70

    (tmp_path / "moved").mkdir()
    for name in "a", "clicks":
        shutil.move(tmp_path / name, tmp_path / "moved")
    assert scarabs.train(tmp_path / "moved/a/job.yaml").metrics == result.metrics
    assert "already finished" in capsys.readouterr().err


def test_what_the_job_names_wins_and_no_file_is_in_two_splits(folder, tmp_path, capsys):
    train = ["train-0", "train-1"]
    everything = {"train": train, "valid": ["dev"], "test": ["test"]}
    assert opened(tmp_path, train=folder / "*.parquet") == everything
    assert opened(tmp_path, train=folder, valid=folder, test=folder) == everything
    assert opened(tmp_path, train=folder, test=folder / "test.parquet") == everything
    assert opened(tmp_path, train=folder, valid=folder / "test.parquet") == {"train": train, "valid": ["test"]}
    assert opened(tmp_path, train=folder, test=folder / "dev.parquet") == {"train": train, "test": ["dev"]}
    assert opened(tmp_path, train=folder, test=folder / "train-1.parquet") == {
        "train": ["train-0"],
        "valid": ["dev"],
        "test": ["train-1"],
    }
    assert opened(tmp_path, train=f"{folder}#train") == {"train": train}
    assert opened(tmp_path, train=f"{folder}#all") == {"train": ["dev", "test", *train]}
    assert opened(tmp_path, train=folder, valid_fraction=0.2) == {"train": train, "test": ["test"]}
    assert "'validation' is not used, as the job says which rows to hold out" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"has no split 'tset'\. Did you mean 'test'"):
        opened(tmp_path, train=f"{folder}#tset")


def test_a_test_split_without_labels_is_not_scored(clicks, folder, tmp_path, capsys):
    pq.write_table(clicks[:9].drop_columns("click"), folder / "test.parquet")
    (folder / "sample_submission.csv").write_text("id,click\n1,0.5\n")
    assert opened(tmp_path, train=folder) == {"train": ["train-0", "train-1"], "valid": ["dev"]}
    told = capsys.readouterr().err
    assert "'test' is not used, as it has no labels" in told
    assert "in no split: 'sample_submission.csv'" in told


def test_a_readme_names_subsets_and_their_splits(clicks, tmp_path):
    for name in "en/a", "en/b", "en/c", "de/a":
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.csv.write_csv(clicks[:9].select(["user_id", "click"]), tmp_path / "set" / f"{name}.csv")
    english = [{"split": "train", "path": ["en/[ab].csv"]}, {"split": "validation_matched", "path": "**/c.*"}]
    configs = [{"config_name": "en", "data_files": english}, {"config_name": "de", "data_dir": "de"}]
    (tmp_path / "set/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n# A set")
    with pytest.raises(InputError, match=r"has the subsets 'en', 'de'\. Choose one, as in .*set#de"):
        opened(tmp_path, train=tmp_path / "set")
    assert opened(tmp_path, train=tmp_path / "set#en") == {"train": ["a", "b"], "valid": ["c"]}
    assert opened(tmp_path, train=tmp_path / "set#de", test=tmp_path / "set#en/valid") == {
        "train": ["a"],
        "test": ["c"],
    }


def test_a_name_may_hold_a_number_sign(clicks, tmp_path):
    for name in "clicks", "clicks#2":
        pq.write_table(clicks[:9], tmp_path / name)
    assert opened(tmp_path, train=tmp_path / "clicks#2") == {"train": ["clicks#2"]}


def test_the_partition_that_names_the_split_is_no_feature(clicks, tmp_path):
    for name in "split=train/site=1", "split=test/site=2":
        (tmp_path / "set" / name).mkdir(parents=True)
        pq.write_table(clicks[:9].select(["click"]), tmp_path / "set" / name / "part-0.parquet")
    inputs = open_inputs(load_job(helpers.job(tmp_path / "run", {"labels": ["click"], "train": tmp_path / "set"})))
    assert [own[0].columns for own in inputs.sources.values()] == [["click", "site"]] * 2


def test_folders_of_images_in_splits_keep_their_classes(bases, tmp_path):
    for split, count in {"train": 6, "val": 1}.items():
        tasks.write_photos(tmp_path / "photos" / split, count)
    (tmp_path / "photos/test").mkdir()
    shutil.copy(next((tmp_path / "photos/val").glob("*/*")), tmp_path / "photos/test")
    job = tasks.job(tmp_path / "run", "image_classification", bases, str(tmp_path / "photos"))
    labels = {
        split: sorted(label for chunk in Piece(own[0]).chunks() for label in chunk.table["label"].to_pylist())
        for split, own in open_inputs(load_job(job)).sources.items()
    }
    expected = [row["label"] for row in tasks.rows_of("image_classification", 6)]
    assert labels == {"train": sorted(expected), "valid": expected[:1]}


def test_a_run_of_the_earlier_release_keeps_its_split(folder, tmp_path):
    record = {"format_version": 1, "run_id": "1", "job": {}, "content": {}, "total_steps": 1}
    RunFolder(Place.of(tmp_path / "run")).record.write_json(record)
    assert opened(tmp_path, train=folder) == {"train": ["dev", "test", "train-0", "train-1"]}
    Place.of(tmp_path / "sweep/sweep.json").write_json({"format_version": 1})
    assert list(opened(tmp_path / "sweep/trials", train=folder)) == ["train"]
