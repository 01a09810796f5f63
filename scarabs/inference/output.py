"""Writing predictions beside their input. The output appears whole or not at all.

Whoever scores a chunk also puts it into the output's format, and writes it if the output is a folder of parts.
"""

import gzip
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from scarabs.core.errors import InputError, disk_errors
from scarabs.core.storage import Place, is_partial, partial_name, refuse_file_as_folder
from scarabs.data import values
from scarabs.data.formats.file import File
from scarabs.data.own_files import PREDICTIONS_SIGNATURE
from scarabs.data.source import AS_WRITTEN, Piece, Source, column_of, rows_as_written
from scarabs.data.splits import Mapper
from scarabs.inference.predictor import input_name
from scarabs.inference.protected import refuse_replacing
from scarabs.inference.schema import as_json, as_text, conform, output_schema

_SUFFIX = re.compile(r"\.(parquet|csv|tsv|jsonl)(\.gz)?$", re.IGNORECASE)
_PART = re.compile(r"part-\d+\.parquet|_SUCCESS")
_OPEN = "open"  # in an inbox, for as long as it takes parts
_JSON_ROWS_AT_ONCE = 8192
_MOVES_AT_ONCE = 16  # in an object store, each is a copy
# What a spreadsheet would run as a formula.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


@dataclass(frozen=True)
class Encoded:
    """A chunk of the output."""

    rows: int
    content: Any = None  # bytes, or for one Parquet file a table
    header: bytes = b""  # what the file starts with, if this chunk is its first
    name: str | None = None  # in the inbox, in place of `content`


Add = Callable[[Encoded], None]


@dataclass(frozen=True)
class PartWriter:
    format: str
    is_gzipped: bool
    schema: pa.Schema  # of the input's columns
    names: Sequence[str]  # those columns as the input spells them
    inbox: Place | None = None  # where parts wait until all are there

    def write(self, inputs: pa.Table, added: pa.Table) -> Encoded:
        names = [input_name(name, self.names, added.column_names) for name in self.names]
        columns = conform(inputs, self.schema)
        if self.format == "jsonl":
            given = pa.table(columns, names=list(self.names))
            if AS_WRITTEN in inputs.column_names:
                given = given.append_column(AS_WRITTEN, inputs[AS_WRITTEN])
            return Encoded(len(added), self._packed(b"".join(_json_lines(given, names, added))))
        table = pa.table(columns + added.columns, names=names + added.column_names)
        if self.format == "parquet":
            return Encoded(len(table), table)
        if self.inbox:
            pq.write_table(table, buffer := pa.BufferOutputStream())
            # Otherwise the driver writes it: its disk need not be mounted on the other nodes.
            if (self.inbox / _OPEN).exists() and (not self.inbox.is_local or os.access(self.inbox.path, os.W_OK)):
                return Encoded(len(table), name=_put(buffer.getvalue(), self.inbox))
            return Encoded(len(table), buffer.getvalue())
        cells, delimiter = _as_cells(table), "\t" if self.format == "tsv" else ","
        header, body = _delimited(cells.slice(0, 0), delimiter, True), _delimited(cells, delimiter, False)
        return Encoded(len(table), self._packed(body), self._packed(header))

    def _packed(self, text: bytes) -> bytes:
        """Gzip files can be joined end to end."""
        return gzip.compress(text, compresslevel=6, mtime=0) if self.is_gzipped else text


class Output:
    def __init__(self, location: str, sources: Sequence[Source], model: Place) -> None:
        self.place, self.sources = Place.of(location), sources
        suffix = _SUFFIX.search(self.place.name)
        self.format, self.is_gzipped = (suffix[1].lower(), bool(suffix[2])) if suffix else ("parts", False)
        if self.place.is_folder() and self.format == "parquet":
            self.format = "parts"
        is_folder = location.endswith("/") or self.place.is_folder()
        if (self.format == "parquet" and self.is_gzipped) or (not suffix and "." in self.place.name and not is_folder):
            raise InputError(f"--output {location} must end in .parquet, .csv, .tsv or .jsonl, or be a folder.")
        refuse_replacing(self.place, [source.place for source in sources if isinstance(source, File)], model)
        refuse_file_as_folder(self.place.parent, "--output")
        is_replaceable = self.format == "parts" and self.place.is_folder() and self._holds_only_parts()
        if self.place.exists() and not is_replaceable and (self.format == "parts" or self.place.is_folder()):
            raise InputError(f"--output {location} holds other files. Name a new or empty folder, or a file.")

    def _holds_only_parts(self) -> bool:
        """Those of an earlier command, which may have been killed and left its inbox."""
        everything = self.place.sizes()
        names = [name for name in everything if not _is_inbox(name.partition("/")[0])]
        is_signed = "_SUCCESS" in names and (self.place / "_SUCCESS").read_bytes() == PREDICTIONS_SIGNATURE
        is_unfinished = "_SUCCESS" not in names and len(names) < len(everything)
        return not names or ((is_signed or is_unfinished) and all(map(_PART.fullmatch, names)))

    @contextmanager
    def writing(self, pieces: Sequence[Piece], mapper: Mapper) -> Iterator[tuple[PartWriter, Add]]:
        """Any process may use the writer. What that returns is to be added here, in the order of the rows."""
        with disk_errors(self.place), ExitStack() as stack:
            schema = output_schema(self.sources, pieces, self.format not in ("csv", "tsv"), mapper)
            if self.format == "jsonl":
                for source in self.sources:
                    source.keep_nested_cells()
            inbox = None
            if self.format == "parts":
                inbox, add = stack.enter_context(_writing_parts(self.place))
            elif self.format == "parquet":
                add = stack.enter_context(_writing_parquet(self.place))
            else:
                add = stack.enter_context(_writing_text(self.place))
            names = list(map(self.sources[0].own_name, schema.names))
            yield PartWriter(self.format, self.is_gzipped, schema, names, inbox), add


@contextmanager
def _writing_text(file: Place) -> Iterator[Add]:
    def add(part: Encoded) -> None:
        if not stream.tell():
            stream.write(part.header)
        stream.write(part.content)

    with file.writing() as stream:
        yield add


@contextmanager
def _writing_parquet(file: Place) -> Iterator[Add]:
    writer = None

    def add(part: Encoded) -> None:
        nonlocal writer
        writer = writer or stack.enter_context(pq.ParquetWriter(stream, part.content.schema))
        writer.write_table(part.content)

    with file.writing() as stream, ExitStack() as stack:
        yield add
        if not writer:
            raise InputError("The input has no rows, apart from those whose cells are all empty.")


@contextmanager
def _writing_parts(output: Place) -> Iterator[tuple[Place, Add]]:
    """An object store cannot rename a folder. There the inbox lies in the output, whose old parts stay to the end."""
    names: list[str] = []

    def add(part: Encoded) -> None:
        names.append(part.name or _put(part.content, inbox))

    with ExitStack() as stack:
        folder = Place.of(stack.enter_context(output.publishing(last="_SUCCESS"))) if output.is_local else output
        inbox = folder / partial_name("parts")
        (inbox / _OPEN).write_bytes(b"")
        try:
            yield inbox, add
        except BaseException:
            with suppress(OSError):
                (inbox / _OPEN).remove()
                inbox.remove()
            raise
        _publish_parts(folder, inbox, names)


def _publish_parts(folder: Place, inbox: Place, names: Collection[str]) -> None:
    digits = max(len(str(len(names) - 1)), 5)  # so that the names sort as the rows do
    targets = [(folder / f"part-{number:0{digits}d}.parquet").path for number in range(len(names))]
    (folder / "_SUCCESS").remove()
    old = [child for child in folder.children() if _PART.fullmatch(child.name) or _is_inbox(child.name)]
    with ThreadPoolExecutor(_MOVES_AT_ONCE) as pool:
        list(pool.map(Place.remove, [child for child in old if child.name != inbox.name]))
        list(pool.map(folder.system.move, [(inbox / name).path for name in names], targets))
    (folder / "_SUCCESS").write_bytes(PREDICTIONS_SIGNATURE)
    inbox.remove()


def _is_inbox(name: str) -> bool:
    return name.startswith(".parts.") and is_partial(name)


def _put(content: pa.Buffer, inbox: Place) -> str:
    """Under a new name, since Ray repeats the work of a lost worker."""
    name = uuid.uuid4().hex
    (inbox / name).write_bytes(content)
    return name


def _json_lines(given: pa.Table, names: Sequence[str], added: pa.Table) -> Iterator[bytes]:
    """`names` are those of the given columns in the output."""
    for start in range(0, len(added), _JSON_ROWS_AT_ONCE):
        rows = rows_as_written(given.slice(start, _JSON_ROWS_AT_ONCE))
        predictions = added.slice(start, _JSON_ROWS_AT_ONCE).to_pylist()
        for row, new in zip(rows, predictions, strict=True):
            line = as_json(dict(zip(names, row.values(), strict=True)) | new)
            yield f"{line}\n".encode(errors="backslashreplace")  # half of a surrogate pair stays an escape


def write_delimited(tables: Iterable[pa.Table], stream: pa.NativeFile, delimiter: str) -> None:
    for number, table in enumerate(tables):
        stream.write(_delimited(_as_cells(table), delimiter, has_header=number == 0))


def _delimited(cells: pa.Table, delimiter: str, has_header: bool) -> bytes:
    options = csv.WriteOptions(include_header=has_header, delimiter=delimiter)
    csv.write_csv(cells, buffer := pa.BufferOutputStream(), options)
    return buffer.getvalue().to_pybytes()


def _as_cells(table: pa.Table) -> pa.Table:
    names = _inert(pa.array(table.column_names)).to_pylist()
    return pa.table([_cells(column_of(table, name)) for name in table.column_names], names=names)


def _cells(array: pa.Array) -> pa.Array:
    if pa.types.is_nested(array.type):
        return as_text(array)
    if values.is_numeric(array.type) or values.is_time(array.type) or pa.types.is_boolean(array.type):
        return array
    return _inert(as_text(array))


def _inert(texts: pa.Array) -> pa.Array:
    """An apostrophe keeps text from running as a formula. Numbers, and a lone sign, need none."""
    risky = values.matches(texts, _FORMULA)
    if not risky.any():
        return texts
    risky[risky] = values.parse_numbers(pc.utf8_trim_whitespace(texts.filter(risky)))[1]
    return pc.if_else(risky, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)
