"""Workbooks and columnar files are read in bounded memory, and other formats are refused by name."""

import base64
import gzip
import io
import pickle
import sqlite3
import zipfile
from datetime import date, datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc
from pyarrow.parquet import encryption

from scarabs import InputError
from scarabs.core.job import Reading
from scarabs.data import sizes
from scarabs.data.formats import memory, workbook
from scarabs.data.inputs import open_sources
from scarabs.data.source import Piece, column_of
from tests.helpers import fit, read

HEADER = ["user", "code", "price", "seen", "new", "y"]
ROWS = [
    [10**12 + row % 5, f"00{row % 3}", row * 1.125, datetime(2024, 1, 1 + row, row), row < 9, row % 2]
    for row in range(20)
]


def save_workbook(path, hidden=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_gives_the_table_that_was_saved_in_it(tmp_path):
    total = ["Total", None, "=SUM(D5:D24)"]
    rows = [["Sales in 2024"], [], HEADER, [None, None, "EUR", "UTC"], *ROWS, total, [], ["Source: the till"]]
    path = save_workbook(
        tmp_path / "a.xlsx", ["lists"], sales=[[None, *row] for row in rows], lists=[HEADER], notes=[["Ask Jo"]]
    )
    assert fit(path)[0].identity() == fit(pd.DataFrame(ROWS, columns=HEADER))[0].identity()
    assert read(path.rename(tmp_path / "export"), sheet="sales")[1] == dict(
        zip(HEADER, ["1000000000001", "001", "1.125", "2024-01-02 01:00:00", "True", "1"], strict=True)
    )


def test_cells_of_a_workbook_keep_their_meaning(tmp_path):
    rows = [["a", "b", "c", "y"], [1.125, "2,5", date(2024, 3, 4), 0], ["#DIV/0!", "1.000,5", '"x\ny', 1]]
    (source,) = open_sources(save_workbook(tmp_path / "a.xlsx", rows=rows), "rows", Reading())
    (chunk,) = Piece(source).chunks()
    assert source.decimal == ","
    assert chunk.table.to_pydict() == {
        "a": ["1,125", None],
        "b": ["2,5", "1.000,5"],
        "c": ["2024-03-04", '"x\ny'],
        "y": ["0", "1"],
    }


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", first=[["a"], [1]], **{"2024": [["a"], [2]]})
    with pytest.raises(InputError, match=r"several sheets: 'first', '2024'.*data\.sheet"):
        read(path)
    assert [read(path, sheet=sheet)[0]["a"] for sheet in ("first", 2, 2024)] == ["1", "1", "2"]
    with pytest.raises(InputError, match=r"no sheet 'frist'\. Did you mean 'first'"):
        read(path, sheet="frist")
    with pytest.raises(InputError, match="is empty"):
        read(save_workbook(path))
    with pytest.raises(InputError, match="3 formulas without a result in column B"):
        read(save_workbook(path, rows=[["a", "b"], *([row, f"=A{row}*2"] for row in (2, 3, 4))]))


def test_a_workbook_that_would_not_fit_in_memory_is_refused(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "a", 1
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="reaches to XFD1048576"):
        read(path)
    monkeypatch.setattr(workbook, "MOST_BYTES", 1 << 20)
    with zipfile.ZipFile(save_workbook(path, rows=[["a"], [1]]), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings2.xml", b" " * (3 << 20))
    with pytest.raises(InputError, match="unpacks to 3 MB"):
        read(path)


def test_an_opendocument_sheet_is_read(tmp_path):
    rows = '<table:table-row><table:table-cell office:value-type="float" office:value="7"/></table:table-row>' * 2
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest></manifest:manifest>")
        archive.writestr("content.xml", f'<table:table table:name="rows">{rows}</table:table>')
    assert read(path, column_names=["id"]) == [{"id": "7"}, {"id": "7"}]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


@pytest.mark.parametrize("write", [feather.write_feather, write_stream, orc.write_table])
def test_other_columnar_files_are_read(write, tmp_path):
    table = pa.table({"a": ["007", None], "b": [[1], [2, 3]], "c": [0.5, 2.0]})
    write(table, str(path := tmp_path / "rows"))
    assert read(path) == table.to_pylist()
    assert next(Piece(open_sources(path, "rows", Reading())[0]).chunks(["c"])).table.column_names == ["c"]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="Cannot read"):
        read(path)


def saved_by(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("rows.csv", "a\n1\n")


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table rows (a)")
    return connection.serialize()


FOREIGN = {
    "libsvm": lambda: "+1 3:1 11:0.5\n-1 5:1 7:1e-3 9:1\n0\n1 2:1\n",
    "SVMlight": lambda: gzip.compress(b"2 qid:1 1:0.5 2:1 # doc, one\n0 qid:1 1:0.1 2:0 # doc, two\n"),
    "libffm": lambda: "1 0:12:1 1:40:0.5\n0 0:13:1 1:41:1\n",
    "Vowpal Wabbit": lambda: (
        "1 |user age:25 de |item i7\n-1 2.0 'tag|user age:31 |item i9\n0 | price:.2 size:3\n1 | a:1\n"
    ),
    "fastText": lambda: "__label__good a fine film\n",
    "ARFF": lambda: "% Iris\n\n@RELATION iris\n@ATTRIBUTE a NUMERIC\n@DATA\n1\n",
    "HTML": lambda: "<html><table><tr><td>a</td></tr></table></html>",
    "TFRecord": lambda: gzip.compress((300).to_bytes(8, "little") + b"crc!\n" + b"x" * 303),
    "Avro": lambda: b"Obj\x01\x04\x14avro.codec",
    "HDF5": lambda: b"\x89HDF\r\n\x1a\n\0\0",
    "SQLite": database,
    "pickle": lambda: pickle.dumps([1], protocol=2),
    r"NumPy array": lambda: saved_by(lambda file: np.save(file, np.zeros(3))),
    r"NumPy archive": lambda: saved_by(lambda file: np.savez(file, np.zeros(3))),
    "Stata": lambda: saved_by(pd.DataFrame({"a": [1]}).to_stata),
    "zip archive": lambda: saved_by(zipped),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_another_format_is_refused_by_name(name, save):
    with pytest.raises(InputError, match=rf"rows\.dat is .*{name}.*\. [A-Z]"):
        read(save(FOREIGN[name](), "rows.dat"))


class KeysInThePlain(encryption.KmsClient):
    def wrap_key(self, key, name):
        return base64.b64encode(key)


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encrypted_parquet_is_refused_by_name(plaintext_footer, tmp_path):
    settings = encryption.EncryptionConfiguration("a", column_keys={"b": ["x"]}, plaintext_footer=plaintext_footer)
    factory = encryption.CryptoFactory(lambda _: KeysInThePlain())
    keys = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    pq.write_table(pa.table({"x": ["p", "q"], "y": [0, 1]}), tmp_path / "a.parquet", encryption_properties=keys)
    with pytest.raises(InputError, match=r"a\.parquet is encrypted Parquet"):
        read(tmp_path / "a.parquet")


COUNT, LIMIT = 4000, 1 << 18
TEXTS = pa.array([letter * 2000 for letter in "abcde"])
REPEATED = pa.DictionaryArray.from_arrays(np.arange(COUNT, dtype=np.int32) // 800, TEXTS)
PLAIN = {"store_schema": False}
LARGE_ONCE_DECODED = {
    "a dictionary": (lambda: REPEATED, PLAIN),
    "a stored dictionary": (lambda: REPEATED, {}),
    "long texts after gaps": (lambda: pa.array([None] * 1000 + ["a"] * 1000 + ["b" * 4000] * 2000), PLAIN),
    "lists of texts": (lambda: pa.ListArray.from_arrays(np.arange(COUNT + 1), REPEATED), PLAIN),
    "objects": (lambda: pa.StructArray.from_arrays([REPEATED], ["text"]), PLAIN),
    "lists of zeros": (lambda: pa.FixedSizeListArray.from_arrays(np.zeros(COUNT * 250), 250), PLAIN),
    "common prefixes": (REPEATED.dictionary_decode, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
}


def assert_small_chunks(rows, expected):
    (source,) = open_sources(rows, "rows", Reading())
    parts = [column_of(chunk.table, "x") for chunk in Piece(source).chunks()]
    assert max(part.nbytes for part in parts) < 2 * LIMIT
    assert len(parts) < 80
    assert pa.concat_arrays(parts).equals(expected.cast(parts[0].type))


@pytest.mark.parametrize("case", LARGE_ONCE_DECODED)
def test_parquet_is_read_in_chunks_of_a_bounded_decoded_size(case, tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "CHUNK_BYTES", LIMIT)
    column, options = LARGE_ONCE_DECODED[case]
    pq.write_table(pa.table({"x": column()}), path := tmp_path / "a.parquet", **options)
    assert_small_chunks(path, column())
    (source,) = open_sources(path, "rows", Reading())
    assert max(table.nbytes for table in source.read((0, None), None)) < 2 * LIMIT  # not only cut afterwards


def test_shared_texts_in_memory_are_decoded_a_chunk_at_a_time(monkeypatch):
    for module in sizes, memory:
        monkeypatch.setattr(module, "CHUNK_BYTES", LIMIT)
    rows = [{"x": text} for text in TEXTS.to_pylist() for _ in range(800)]
    assert open_sources(rows, "rows", Reading())[0].size() < LIMIT
    runs = pa.RunEndEncodedArray.from_arrays(np.arange(1, 6) * 800, TEXTS)
    for given in (
        rows,
        pa.table({"x": REPEATED}),
        pa.table({"x": runs}),
        pa.table({"x": REPEATED.cast("string").cast("string_view")}),
    ):
        assert_small_chunks(given, REPEATED)
