import codecs
import gzip
import pickle
import random
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scarabs.core.errors import InputError
from scarabs.core.job import Reading
from scarabs.data.formats import plain, text
from scarabs.data.inputs import cut_into_pieces, open_sources, require_columns
from tests.helpers import read


def opened(path, **options):
    return open_sources(path, "data.train", Reading(**options), "documents")


def rows(path, **options):
    pieces = cut_into_pieces(opened(path, **options))
    return [row for piece in pieces for chunk in piece.chunks() for row in chunk.table["text"].to_pylist()]


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture
def short_rows(monkeypatch):
    monkeypatch.setattr(plain, "ROW_BYTES", 10)


def test_a_long_file_is_cut_between_paragraphs(tmp_path):
    content = "".join(f"Paragraph {number}\nhas two lines.\n\n" for number in range(3000))
    found = rows(written(tmp_path / "a.txt", content))
    assert "".join(found) == content
    assert len(found) == 6
    assert all(row.endswith("lines.\n\n") and 0 < len(row) - plain.ROW_BYTES < 40 for row in found[:-1])


@pytest.mark.parametrize(
    "expected",
    [
        ["early\n\none\nab\n \n\n", "the rest"],
        ["0123456789\r\nab\r\n\r\n", "the rest"],
        ["0123456789\rab\r\r", "the rest"],
        ["0123456789 a\r\n", "b\r\nand the rest"],
        ["0123456789012345678\r\n", "the rest"],
        ["0123456789ab ", "and the rest"],
        ["一二三四", "五六七八九"],
        ["0123456789\nthe rest"],
    ],
)
def test_a_row_ends_at_the_best_break(tmp_path, short_rows, expected):
    assert rows(written(tmp_path / "a.txt", "".join(expected))) == expected


@pytest.mark.parametrize("seed", range(60))
def test_rows_hold_every_character_however_the_file_is_divided(tmp_path, monkeypatch, short_rows, seed):
    draw = random.Random(seed)
    parts = ["word", "é", "汉", "🙂", "\ufeff", *draw.sample([" ", "\t", "\n", "\r", "\r\n", "\n\n"], seed % 5)]
    content = "a" + "".join(draw.choices(parts, k=400))
    path = written(tmp_path / "a.txt", codecs.BOM_UTF8 * (seed % 2) + content.encode())
    whole = rows(path)
    assert "".join(whole) == content
    assert all(len(row.encode()) <= 21 for row in whole)
    assert not any(row.endswith("\r") and after.startswith("\n") for row, after in pairwise(whole))
    monkeypatch.setattr(text, "BLOCK_BYTES", draw.randrange(4, 90))
    assert len(cut_into_pieces(opened(path))) > 3
    assert rows(path) == whole
    assert rows(written(tmp_path / "b.txt.gz", gzip.compress(content.encode("utf-16")))) == whole


def test_another_encoding_is_detected_or_named(tmp_path):
    path = written(tmp_path / "a.txt", "one\ntwo\ncafé\n".encode("cp1252"))
    assert rows(path, encoding="cp1252") == rows(path) == ["one\ntwo\ncafé\n"]
    written(path, "one\ntwo\nЮлий\n".encode("cp1251"))
    assert rows(path) == ["one\ntwo\nЮлий\n"]
    with pytest.raises(InputError, match=r"a\.txt, line 3 is not UTF-8.*data\.encoding"):
        rows(path, encoding="utf-8")


def test_the_name_decides_the_format_only_where_text_is_preferred(tmp_path):
    for name in "a.txt", "a", "a.csv":
        written(tmp_path / name, "text,y\none,1\n")
    assert rows(tmp_path / "a.txt") == rows(tmp_path / "a") == ["text,y\none,1\n"]
    assert rows(tmp_path / "a.csv") == rows(tmp_path / "a.txt", format="csv") == ["one"]
    assert read(tmp_path / "a.txt") == [{"text": "one", "y": "1"}]
    assert read(tmp_path / "a.csv", format="text") == [{"text": "text,y\none,1\n"}]
    assert rows(written(tmp_path / "b.JSONL.gz", gzip.compress(b'{"text": "one"}\n'))) == ["one"]
    pq.write_table(pa.table({"text": ["one"]}), tmp_path / "part-0")
    assert rows(tmp_path / "part-0") == ["one"]


def test_text_that_looks_like_json_is_text_with_a_warning(tmp_path, capsys):
    assert rows(written(tmp_path / "a.txt", "[Enter HAMLET]\n")) == ["[Enter HAMLET]\n"]
    assert not capsys.readouterr().err
    lines = '{"text": "one"}\n{"text": "two"}\n'
    assert rows(written(tmp_path / "b.txt", lines)) == [lines]
    assert "data.format=jsonl" in capsys.readouterr().err


def test_a_folder_gives_its_documents_and_not_its_notes(tmp_path, capsys):
    for name in "a.txt", "b.md", "c/d.py", "README.md", "readme.txt", "LICENSE", ".hidden":
        written(tmp_path / name, name)
    written(tmp_path / "blank.txt", "\ufeff \r\n")
    assert rows(tmp_path) == ["a.txt", "b.md", "c/d.py"]
    assert "Skipping files without rows" in capsys.readouterr().err
    assert rows(tmp_path / "*.md") == ["b.md"]
    written(tmp_path / "cover.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    with pytest.raises(InputError, match=r"cover\.png is not text"):
        rows(tmp_path)


def test_a_missing_column_says_that_the_file_is_plain_text(tmp_path):
    with pytest.raises(InputError, match=r"read as plain text.*data\.format"):
        require_columns(opened(written(tmp_path / "a.txt", "body,y\n")), ["body"], "which the job names")


def test_a_source_does_not_carry_its_text_to_the_workers(tmp_path):
    assert len(pickle.dumps(opened(written(tmp_path / "a.txt", "word " * 20_000)))) < 2000
