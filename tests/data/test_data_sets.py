"""Data as Hugging Face's `datasets` and hub hold it."""

import io
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Image, List
from huggingface_hub import constants

import scarabs
from scarabs.commands.planning import open_inputs
from scarabs.core.errors import InputError
from scarabs.core.job import Reading
from scarabs.core.job_file import load_job
from scarabs.core.task_registry import TASKS
from scarabs.data.inputs import open_sources
from scarabs.data.source import Piece
from tests import helpers, tasks
from tests.hub import serving

datasets.disable_progress_bars()


def rows_in(sources):
    chunks = (chunk for source in sources for chunk in Piece(source).chunks(skip_blank_rows=True))
    return [row for chunk in chunks for row in chunk.table.to_pylist()]


def splits_of(job):
    return {split: rows_in(own) for split, own in open_inputs(load_job(job)).sources.items()}


def table_job(tmp_path, train, **data):
    return helpers.job(tmp_path / "run", {"train": train, "labels": ["click"], **data})


def clicks_set(clicks, start, stop):
    return Dataset(clicks[start:stop].select(["user_id", "item", "click"]))


# In memory and on a disk


def test_a_dataset_gives_the_rows_that_it_shows(clicks):
    shown = clicks_set(clicks, 0, 2500).shuffle(seed=1).filter(lambda row: row["click"] == 0).select(range(3, 1200))
    for formatted in shown, shown.with_format("torch", columns=["click"]), shown.with_format("pandas"):
        assert rows_in(open_sources(formatted, "data.train", Reading())) == shown.to_list()
    with pytest.raises(InputError, match="a Dataset with a transform"):
        open_sources(shown.with_transform(dict), "data.train", Reading())
    with pytest.raises(InputError, match=r"data\.train is an IterableDataset"):
        open_sources(shown.to_iterable_dataset(), "data.train", Reading())


@pytest.mark.parametrize("task", TASKS)
def test_every_task_takes_a_dataset_dict_and_its_folder(task, bases, tmp_path):
    whole = Dataset.from_list(tasks.rows_of(task, 12))
    whole = whole.cast_column("image", Image()) if task == "image_classification" else whole
    splits = DatasetDict(train=whole.select([7, 0, 3, 5]), validation=whole.select([1, 2]), test=whole.select([9]))
    splits.save_to_disk(tmp_path / "saved")
    expected = [own.with_format("arrow")[:].to_pylist() for own in splits.values()]
    for given in splits, str(tmp_path / "saved"):
        found = splits_of(tasks.job(tmp_path / "run", task, bases, given))
        assert found == dict(zip(("train", "valid", "test"), expected, strict=True))


def test_a_dataset_dict_trains_continues_and_is_scored(clicks, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    splits = DatasetDict(train=clicks_set(clicks, 0, 300).shuffle(seed=1), test=clicks_set(clicks, 300, 380))
    job = table_job(tmp_path, splits) | {"output_dir": None}
    result = scarabs.train(job)
    assert scarabs.train(job).output_dir == result.output_dir
    assert "already finished" in capsys.readouterr().err
    assert list(splits_of(table_job(tmp_path, splits, valid=splits["test"]))) == ["train", "valid"]
    model = scarabs.load(result.model_dir)
    assert model.evaluate(splits)["roc_auc"] == pytest.approx(result.metrics["test"]["roc_auc"])
    assert [row["user_id"] for row in model.predict(splits["train"])] == list(splits["train"]["user_id"])


def test_a_saved_folder_is_read_without_its_caches_and_without_datasets(clicks, tmp_path, monkeypatch):
    rows = clicks_set(clicks, 0, 30)
    rows.save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"click": 1})
    assert list((tmp_path / "saved").glob("cache-*.arrow"))
    expected = rows.to_list()
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert splits_of(table_job(tmp_path, tmp_path / "saved")) == {"train": expected}
    (tmp_path / "saved/data-00001-of-00003.arrow").unlink()
    with pytest.raises(InputError, match=r"data-00001-of-00003\.arrow is missing"):
        splits_of(table_job(tmp_path, tmp_path / "saved"))


def test_two_training_splits_need_a_choice(clicks, tmp_path):
    splits = DatasetDict(train_sft=clicks_set(clicks, 0, 5), train_gen=clicks_set(clicks, 5, 9))
    splits.save_to_disk(tmp_path / "saved")
    with pytest.raises(InputError, match=r"Choose one, as in rows\['train_sft'\]"):
        splits_of(table_job(tmp_path, splits))
    with pytest.raises(InputError, match=r"Choose one, as in .*saved#train_sft"):
        splits_of(table_job(tmp_path, tmp_path / "saved"))
    assert len(splits_of(table_job(tmp_path, tmp_path / "saved#train_gen"))["train"]) == 4


# The hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving("datasets/acme/clicks", tmp_path, monkeypatch) as server:
        yield server


def parquet(clicks, start, stop):
    pq.write_table(clicks[start:stop], file := io.BytesIO())
    return file.getvalue()


def sizes(job):
    return {split: len(rows) for split, rows in splits_of(job).items()}


def test_a_run_keeps_to_the_commit_that_it_began_with(hub, clicks, tmp_path, capsys, monkeypatch):
    train, test = "data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"
    hub.commits["a" * 40] = {train: parquet(clicks, 0, 300), test: parquet(clicks, 300, 360), "README.md": b"Hi"}
    job = table_job(tmp_path, "acme/clicks")
    result = scarabs.train(job)
    assert f"hf://datasets/acme/clicks@{'a' * 40}#test" in (tmp_path / "run/job.yaml").read_text()
    assert scarabs.load(result.model_dir).evaluate("acme/clicks")["rows"] == 60

    hub.commits["b" * 40] = hub.commits["a" * 40] | {train: parquet(clicks, 500, 600)}
    assert scarabs.train(job).metrics == result.metrics
    assert "already finished" in capsys.readouterr().err
    assert sizes(job | {"overwrite": True}) == {"train": 100, "test": 60}
    assert sizes(table_job(tmp_path / "other", f"acme/clicks@{'a' * 40}#train")) == {"train": 300}
    assert sizes(table_job(tmp_path / "other", "hf://datasets/acme/clicks/data/test-*")) == {"train": 60}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert sizes(table_job(tmp_path / "other", "acme/clicks")) == {"train": 100, "test": 60}


def test_only_the_chosen_subset_is_fetched(hub, clicks, tmp_path):
    readme = "---\nconfigs:\n- {config_name: en, data_dir: en}\n- {config_name: de, data_dir: de}\n---\n"
    names = ["en/train.parquet", "en/dev.parquet", "de/train.parquet"]
    files = {name: parquet(clicks, 0, 10 + at) for at, name in enumerate(names)}
    hub.commits["a" * 40] = {"README.md": readme.encode(), **files}
    with pytest.raises(InputError, match="Choose one, as in acme/clicks#de"):
        sizes(table_job(tmp_path, "acme/clicks"))
    assert sizes(table_job(tmp_path, "acme/clicks#en")) == {"train": 10, "valid": 11}
    assert hub.fetched == {"README.md", *names[:2]}


def test_a_cache_is_enough(hub, clicks, tmp_path, save, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    save("c" * 40, "hub/datasets--acme--clicks/refs/main")
    snapshot = save('{"version": 1}', f"hub/datasets--acme--clicks/snapshots/{'c' * 40}/notes.json")
    Path(snapshot).with_name("train.parquet").write_bytes(parquet(clicks, 0, 7))
    assert sizes(table_job(tmp_path, "acme/clicks")) == {"train": 7}
    with pytest.raises(InputError, match="acme/clocks does not exist as a path, and cannot be fetched"):
        sizes(table_job(tmp_path, "acme/clocks"))


def test_what_the_hub_lacks_is_named(hub, tmp_path):
    hub.commits["a" * 40] = {"clicks.py": b"raise SystemExit", "README.md": b"# Clicks"}
    (tmp_path / "exports/monday").mkdir(parents=True)
    for given, message in {
        "acme/clicks": "is made by its script clicks.py, which scarabs never runs",
        "acme/clicks@v2": "has no revision v2",
        "acme/clocks": "acme/clocks does not exist, as a path or as a data set on the hub",
        # These look like paths, so the hub is not asked.
        "acme/clicks.csv": f"{tmp_path}/acme/clicks.csv does not exist",
        "data/clicks": f"{tmp_path}/data/clicks does not exist",
        "exprots/monday": f"{tmp_path}/exprots/monday does not exist",
        "exports/mondya": "Did you mean .*exports/monday",
    }.items():
        with pytest.raises(InputError, match=message):
            sizes(table_job(tmp_path, given))
    assert "clicks.py" not in hub.fetched


# ClassLabel

NAMES = ["sport", "art", "unused", "food"]


def named(labels, names=NAMES, column="label", **columns):
    """`labels` are names, or `None` for a row without one."""
    numbers = [names.index(label) if label else -1 for label in labels]
    rows = Dataset.from_dict({"text": [f"about {label}" for label in labels], column: numbers, **columns})
    return rows.cast_column(column, ClassLabel(names=names))


LABELS = ["sport", "art", "food"] * 8


def test_a_files_names_decide_and_minus_one_is_no_class(bases, tmp_path, capsys):
    named([*LABELS, None, None]).to_parquet(tmp_path / "set/train-0.parquet")
    named(LABELS, NAMES[::-1]).to_parquet(tmp_path / "set/train-1.parquet")
    named([None, *LABELS[:5]], sorted(NAMES)).to_parquet(tmp_path / "set/validation.parquet")
    named([None] * 3).to_parquet(tmp_path / "set/test.parquet")
    job = tasks.job(tmp_path / "run", "text_classification", bases, str(tmp_path / "set"))
    for rows in splits_of(job).values():
        assert [f"about {NAMES[row['label']]}" for row in rows] == [row["text"] for row in rows]

    result = scarabs.train(job)
    told = capsys.readouterr().err
    assert "Leaving out 2 unlabelled rows of data.train" in told
    assert "50 read, 48 trained on, 0 held out, 2 skipped" in told
    model = scarabs.load(result.model_dir)
    assert (model.model.config.id2label, set(result.metrics)) == (dict(enumerate(NAMES)), {"valid"})
    assert all(NAMES[row["prediction"]] == row["prediction_name"] for row in model.predict(named([None, "art"])))

    as_words = model.evaluate([{"text": f"about {label}", "label": label} for label in LABELS[:5]])
    assert model.evaluate(str(tmp_path / "set")) == as_words
    assert as_words["log_loss"] == pytest.approx(result.metrics["valid"]["log_loss"], abs=1e-5)
    with pytest.raises(InputError, match=r"row 2, column 'label': .* the label 'cars'"):
        model.evaluate(named(["art", "cars"], ["cars", "art"]))


def test_a_table_goes_by_the_names_too(tmp_path):
    data = {"train": named([*LABELS * 4, None]), "valid": named([None, *LABELS], NAMES[::-1]), "labels": ["label"]}
    keys = {"task": "tabular_classification", "epochs": 8, "batch_size": 16, "learning_rate": 0.03}
    result = helpers.train(tmp_path / "run", data | {"features": {"text": "category"}}, "dnn", **keys)
    assert result.metrics["valid"]["accuracy"] == 1
    model = scarabs.load(result.model_dir)
    scores = model.evaluate(named([*LABELS, None], sorted(NAMES)))
    assert (scores["accuracy"], scores["rows"]) == (1, len(LABELS))
    predicted = model.predict({"text": "about food"})[0]
    assert (predicted["prediction"], predicted["prediction_name"]) == (3, "food")


def test_a_feature_must_be_numbered_alike(tmp_path):
    train, valid = (named(LABELS, names, "topic", click=[0, 1] * 12) for names in (NAMES, NAMES[::-1]))
    with pytest.raises(InputError, match="number the classes of 'topic' differently"):
        splits_of(table_job(tmp_path, train, valid=valid))


def test_yes_is_the_positive_whatever_its_number(tmp_path):
    rows = splits_of(table_job(tmp_path, named(["yes", None, "no"], ["yes", "no"], "click")))["train"]
    assert [row["click"] for row in rows] == ["yes", "no"]


def test_numbers_meet_words_by_their_names(bases, tmp_path):
    words = [{"text": "?", "label": label} for label in ("art", "food")]
    job = tasks.job(tmp_path / "run", "text_classification", bases, words, {"valid": named(["food", None, "art"])})
    assert [row["label"] for row in splits_of(job)["valid"]] == ["food", "art"]


@pytest.mark.parametrize("beside", ["dataset_info.json", "README.md"])
def test_names_may_stand_beside_the_files(beside, bases, tmp_path, save):
    save("text,label\na,1\nb,-1\nc,0\n", "set/rows.csv")
    if beside == "README.md":
        feature = "- name: label\n    dtype:\n      class_label:\n        names: {'1': yes, '0': no}"
        save(f"---\ndataset_info:\n  features:\n  {feature}\n---\n", "set/README.md")
    else:
        datasets.DatasetInfo(features=named(["no"], ["no", "yes"]).features).write_to_directory(str(tmp_path / "set"))
    job = tasks.job(tmp_path / "run", "text_classification", bases, str(tmp_path / "set"))
    (source,) = open_inputs(load_job(job)).sources["train"]
    assert ([row["label"] for row in rows_in([source])], source.class_names("label")) == ([1, 0], ["no", "yes"])


def test_tags_in_lists_go_by_their_names(bases, tmp_path):
    def tagged(names, *sentences):
        tags = [[names.index(tag) if tag else -1 for tag in sentence] for sentence in sentences]
        rows = Dataset(pa.table({"tokens": [["Ann", "sings"]] * len(tags), "tags": tags}))
        return rows.cast_column("tags", List(ClassLabel(names=names)))

    splits = DatasetDict(
        train=tagged(["O", "B-PER"], ["B-PER", "O"], [None, None]),
        validation=tagged(["B-PER", "O"], ["B-PER", "O"]),
        test=tagged(["O", "B-PER"], [None, None]),
    )
    found = splits_of(tasks.job(tmp_path / "run", "token_classification", bases, splits))
    assert {split: [row["tags"] for row in rows] for split, rows in found.items()} == {
        "train": [[1, 0]],
        "valid": [[1, 0]],
    }
