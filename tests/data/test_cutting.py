"""Large compressed files and many small ones both spread over the cores."""

import gzip
import json
import lzma
import pickle

import pytest

from scarabs import InputError
from scarabs.core.job import Reading
from scarabs.core.storage import Place
from scarabs.data.cutting import cut_ahead
from scarabs.data.formats import text
from scarabs.data.inputs import cut_into_pieces, open_sources
from scarabs.data.known import KnownColumns
from scarabs.data.splits import map_in_threads
from tests.helpers import assert_same_weights, train

ROWS = [{"name": f"café {row * 7919}\nof two lines", "y": str(row % 2)} for row in range(2000)]
CSV = "name,y\r\n" + "".join(f'"{row["name"]}",{row["y"]}\r\n' for row in ROWS)
FILES = {
    "rows.csv.gz": lambda: gzip.compress(CSV.encode()),
    "marked.csv.xz": lambda: lzma.compress(CSV.encode("utf-8-sig")),
    "wide.csv.gz": lambda: gzip.compress(CSV.encode("utf-16")),
    "footer.csv.gz": lambda: gzip.compress(f"{CSV}\r\n(2000 rows)\r\n".encode()),
    "rows.jsonl.gz": lambda: gzip.compress("\n".join(map(json.dumps, ROWS)).encode()),
    "array.json.gz": lambda: gzip.compress(json.dumps(ROWS).encode()),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 5000)


def rows_of(pieces):
    return [row for piece in pieces for chunk in piece.chunks(skip_blank_rows=True) for row in chunk.table.to_pylist()]


@pytest.mark.parametrize("name", FILES)
def test_a_compressed_file_is_read_in_pieces(name, save, tmp_path):
    sources = open_sources(save(FILES[name](), name), "rows", Reading())
    with cut_ahead(sources, Place.of(tmp_path / "scratch"), map_in_threads):
        pieces = pickle.loads(pickle.dumps(cut_into_pieces(sources)))
        assert len(pieces) > 5
        assert rows_of(pieces) == ROWS
    Place.of(tmp_path / "scratch").remove()
    assert rows_of(cut_into_pieces(sources)) == ROWS


def test_it_trains_as_the_plain_file_does_and_leaves_no_copy(save, tmp_path):
    for name, content in {"rows.csv": CSV, "rows.csv.gz": FILES["rows.csv.gz"]()}.items():
        train(tmp_path / f"{name}-run", {"train": str(save(content, name)), "labels": ["y"]}, max_steps=2)
    assert_same_weights(tmp_path / "rows.csv-run", tmp_path / "rows.csv.gz-run")
    assert len(list(tmp_path.glob("rows.csv.gz-run/cache/*/train-*"))) > 5
    assert not list(tmp_path.glob("*/cache/*/scratch"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(f"{CSV}a,1,2\r\n{CSV[8:]}".encode()), r"rows\.csv\.gz, line 4002 has 3 cells"),
        (gzip.compress((CSV + CSV[8:] * 20).encode())[:-2000], r"Cannot read .*rows\.csv\.gz"),
    ],
)
def test_an_error_names_the_file_and_not_its_copy(content, message, save, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", {"train": str(save(content, "rows.csv.gz")), "labels": ["y"]})


def test_a_large_file_of_questions_is_read_once(save):
    questions = [{"id": str(row), "question": "Who?", "answers": []} for row in range(200)]
    path = save(json.dumps({"data": [{"paragraphs": [{"context": "A", "qas": questions}]}]}, indent=1), "squad.json")
    sources = open_sources(path, "rows", Reading(), "records", KnownColumns(["question"]))
    assert [row["id"] for row in rows_of(cut_into_pieces(sources))] == list(map(str, range(200)))


def test_a_small_file_does_not_travel_with_its_source(save):
    path = save("a,y\n" + "some words,1\nother words,0\n" * 5000)
    (source,) = open_sources(path, "rows", Reading())
    assert len(pickle.dumps(source)) < path.stat().st_size / 10
