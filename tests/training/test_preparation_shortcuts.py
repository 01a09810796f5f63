"""Joining small files, and parsing a file once, change no result and no message."""

import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scarabs.commands.planning import open_inputs
from scarabs.core.errors import InputError
from scarabs.core.job_file import load_job
from scarabs.core.storage import Place
from scarabs.data import cache, rereading, small_files
from scarabs.data.formats import text
from scarabs.data.formats.delimited import DelimitedFile
from scarabs.data.source import every_source
from scarabs.training.preparation.prepare import prepare
from scarabs.training.preparation.sample import load_sample

FILES, ROWS = 36, 10


def frame():
    random, count = np.random.default_rng(0), FILES * ROWS
    columns = {
        "city": random.choice(["Oslo", " Oslo", "Zürich", "NA", None, "a,b"], count),
        "user_id": random.integers(300, size=count),
        "price": np.where(random.random(count) < 0.1, np.nan, random.normal(size=count).round(2)),
        "weight": [f"{number} kg" for number in random.integers(50, size=count)],
        "tags": ["|".join(random.choice(list("abcdef"), 3)) for _ in range(count)],
        "born": [f"19{year}-03-04" for year in random.integers(50, 99, count)],
        "nothing": None,
        "y": random.integers(2, size=count),
    }
    return pd.DataFrame(columns)


def in_files(folder, rows, suffix="csv"):
    folder.mkdir()
    for number in range(FILES):
        part, file = rows[number * ROWS : (number + 1) * ROWS], folder / f"{number:02d}.{suffix}"
        if suffix == "jsonl":
            part.to_json(file, orient="records", lines=True)
        else:
            getattr(part, f"to_{suffix}")(file, index=False)
    return folder


def prepared(path, mapper=map, data=None, **keys):
    keys = {"task": "ctr", "data": {"train": str(path), **(data or {"labels": ["y"]})}, **keys}
    inputs = open_inputs(load_job(keys | {"output_dir": f"{path}-run"}))
    found = prepare(inputs.job, inputs.sources, None, Place.of(f"{path}-cache"), "key", mapper)
    return found, load_sample(found.folder, every_source(inputs.sources))


def outcome(found):
    return found.identity, found.findings, found.account


def as_on_workers(function, items):
    return (function(pickle.loads(pickle.dumps(item))) for item in items)


@pytest.fixture
def parsed(monkeypatch):
    """The size of each block of CSV that has been parsed."""
    sizes, parse = [], DelimitedFile._parse
    monkeypatch.setattr(DelimitedFile, "_parse", lambda *given: sizes.append(len(given[2])) or parse(*given))
    return sizes


@pytest.fixture
def copying(monkeypatch):
    monkeypatch.setattr(rereading, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(rereading, "LARGE_FILE_BYTES", 0)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_many_small_files_give_the_rows_of_one_in_few_parts(tmp_path, suffix):
    frame().to_csv(tmp_path / "all.csv", index=False)
    many, _ = prepared(in_files(tmp_path / "many", frame(), suffix))
    assert outcome(many) == outcome(prepared(tmp_path / "all.csv")[0])
    assert len(many.splits["train"].parts) == len(many.splits["valid"].parts) == 1


def test_a_small_file_is_parsed_once_and_travels_without_its_rows(tmp_path, parsed):
    frame().to_csv(tmp_path / "all.csv", index=False)
    here, _ = prepared(tmp_path / "all.csv")
    assert len(parsed) == 1
    assert outcome(prepared(tmp_path / "all.csv", as_on_workers)[0]) == outcome(here)
    assert len(parsed) > 3


def test_files_that_write_numbers_otherwise_are_not_joined(tmp_path):
    rows = frame()[["user_id", "price", "y"]]
    folder = in_files(tmp_path / "many", rows)
    plain, _ = prepared(folder)
    rows[5 * ROWS : 6 * ROWS].to_csv(folder / "05.csv", index=False, sep=";", decimal=",")
    assert prepared(folder)[0].identity == plain.identity


@pytest.mark.parametrize(
    ("column", "rows", "cell", "message"),
    [
        ("price", [213], "cheap", r"21\.csv, row 4, column 'price': 'cheap' is not a number"),
        ("y", [213], "2", r"21\.csv, row 4"),
        ("price", range(210, 220), "cheap", r"holds numbers in \S+00\.csv and words in \S+21\.csv"),
    ],
)
def test_a_fault_among_joined_files_names_its_own(tmp_path, column, rows, cell, message):
    faulty = frame().astype({column: object})
    faulty.loc[list(rows), column] = cell
    with pytest.raises(InputError, match=message):
        prepared(in_files(tmp_path / "many", faulty))


def test_joined_chunks_are_bounded_by_their_decoded_size(tmp_path, monkeypatch):
    rows = frame()[["y"]].assign(long=pd.Categorical(["x" * 3000] * (FILES * ROWS)))
    monkeypatch.setattr(small_files, "_MOST_BYTES", 100_000)
    found, _ = prepared(in_files(tmp_path / "many", rows, "parquet"), data={"labels": ["y"], "valid_fraction": 0})
    assert max(part.rows for part in found.splits["train"].parts) == 4 * ROWS


def test_small_documents_keep_their_order_and_their_entry(tmp_path, monkeypatch, llama):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        for number in range(FILES):
            row = {"text": f"the {folder} {number} cat" if number > 2 else ""}
            (tmp_path / folder / f"{number:02d}.jsonl").write_text(json.dumps(row))
    data = {"train": [str(tmp_path / folder) for folder in "ab"], "mix": [1, 3], "valid_fraction": 0}
    keys = {"task": "pretrain", "data": data, "model": {"name": str(llama)}}
    together, _ = prepared(tmp_path / "a", **keys)
    monkeypatch.setattr(small_files, "FEWEST_FILES", 1000)
    assert outcome(together) == outcome(prepared(tmp_path / "a", **keys)[0])
    assert [part.entry for part in together.splits["train"].parts] == [0, 1]


def test_a_model_is_proved_on_the_start_of_a_long_document(tmp_path, llama):
    (tmp_path / "book.jsonl").write_text(json.dumps({"text": "the cat " * 20_000}))
    keys = {"task": "pretrain", "data": {"valid_fraction": 0}, "model": {"name": str(llama)}}
    found, sample = prepared(tmp_path / "book.jsonl", **keys)
    assert sample.raw.table.nbytes < 40_000
    assert sample.examples.to_pylist() == found.splits["train"].take(np.arange(2)).to_pylist()


@pytest.mark.parametrize(
    ("written", "data"),
    [
        ({}, {}),
        ({"sep": ";", "decimal": ","}, {"split_by": "born"}),
        ({}, {"keep_negatives": 0.5, "features": {"user_id": "integer", "city": "category", "price": "bucket"}}),
    ],
)
def test_a_large_file_is_parsed_once(tmp_path, request, monkeypatch, parsed, written, data):
    file, data = tmp_path / "all.csv", {"labels": ["y"], **data}
    lines = frame().to_csv(index=False, **written).splitlines(keepends=True)
    file.write_text("".join([*lines[:50], written.get("sep", ",") * 7 + "\n", *lines[50:]]))
    plain, plain_sample = prepared(file, data=data)
    request.getfixturevalue("copying")
    monkeypatch.setattr(text, "BLOCK_BYTES", 6000)
    monkeypatch.setattr("scarabs.data.event_time._ROWS_LOOKED_AT", 20)
    parsed.clear()
    copied, sample = prepared(file, as_on_workers, data)
    assert outcome(copied) == outcome(plain)
    assert len(parsed) > 2
    assert sum(parsed) < file.stat().st_size + 6100  # a first look for times reads one block
    assert sample.raw.table.schema == plain_sample.raw.table.schema
    assert not (copied.folder / "scratch").exists()


def test_a_copy_names_the_row_of_a_bad_value(tmp_path, copying):
    faulty = frame().astype({"price": object})
    faulty.loc[213, "price"] = "cheap"
    lines = faulty.to_csv(index=False).splitlines(keepends=True)
    (tmp_path / "all.csv").write_text("".join([*lines[:50], ",,,,,,,\n", *lines[50:]]))
    with pytest.raises(InputError, match="row 215, column 'price': 'cheap' is not a number"):
        prepared(tmp_path / "all.csv")


def test_no_copy_is_made_without_room(tmp_path, monkeypatch, copying, parsed):
    frame().to_csv(tmp_path / "all.csv", index=False)
    monkeypatch.setattr(rereading, "_ROOM_FOR_A_BYTE", 10**18)
    prepared(tmp_path / "all.csv")
    assert len(parsed) > 2


def test_a_sample_of_wide_rows_is_bounded_in_bytes(tmp_path, monkeypatch):
    table = pa.table({"ids": cache.matrix_column(np.zeros((5000, 100), np.int32))})
    split = cache.Split(Place.of(tmp_path), [cache.write_part(Place.of(tmp_path), "part", table)])
    assert len(split.bounded_sample(65_536)) == 5000
    monkeypatch.setattr(cache, "_MOST_SAMPLED_BYTES", 1_000_000)
    assert 800_000 < split.bounded_sample(65_536).nbytes <= 1_000_000
