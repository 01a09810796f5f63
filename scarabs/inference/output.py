"""Writing predictions beside their input. The output appears whole or not at all."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from scarabs.core.errors import InputError, disk_errors
from scarabs.core.storage import Place, refuse_file_as_folder
from scarabs.data import values
from scarabs.data.formats.file import File
from scarabs.data.own_files import PREDICTIONS_SIGNATURE
from scarabs.data.source import Source, column_of
from scarabs.data.splits import Mapper, map_in_threads
from scarabs.inference.predictor import input_name
from scarabs.inference.protected import refuse_replacing
from scarabs.inference.schema import as_json, as_text, conform, output_schema

_SUFFIX = re.compile(r"\.(parquet|csv|tsv|jsonl)(\.gz)?$", re.IGNORECASE)
_PART = re.compile(r"part-\d+\.parquet|_SUCCESS")
# What a spreadsheet would run as a formula.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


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
        names = self.place.sizes() if self.format == "parts" and self.place.is_folder() else None
        is_ours = names and "_SUCCESS" in names and (self.place / "_SUCCESS").read_bytes() == PREDICTIONS_SIGNATURE
        is_replaceable = names == {} or (names and is_ours and all(map(_PART.fullmatch, names)))
        if self.place.exists() and not is_replaceable and (self.format == "parts" or self.place.is_folder()):
            raise InputError(f"--output {location} holds other files. Name a new or empty folder, or a file.")

    def write(self, scored: Iterable[tuple[pa.Table, pa.Table]], mapper: Mapper = map_in_threads) -> int:
        """Returns the number of rows."""
        self._rows = 0
        tables = self._joined(scored, mapper)
        with disk_errors(self.place):
            if self.format == "parts":
                self._write_parts(tables)
            else:
                with self.place.writing() as file:
                    self._write_file(tables, file)
        return self._rows

    def _write_parts(self, tables: Iterator[pa.Table]) -> None:
        with self.place.publishing(last="_SUCCESS") as folder:
            for number, table in enumerate(tables):
                pq.write_table(table, folder / f"part-{number:05d}.parquet")
            (folder / "_SUCCESS").write_bytes(PREDICTIONS_SIGNATURE)

    def _write_file(self, tables: Iterator[pa.Table], file: pa.NativeFile) -> None:
        with pa.CompressedOutputStream(file, "gzip") if self.is_gzipped else nullcontext(file) as stream:
            if self.format == "parquet":
                _write_parquet(tables, stream)
            elif self.format == "jsonl":
                _write_json_lines(tables, stream)
            else:
                write_delimited(tables, stream, "\t" if self.format == "tsv" else ",")

    def _joined(self, scored: Iterable[tuple[pa.Table, pa.Table]], mapper: Mapper) -> Iterator[pa.Table]:
        schema = output_schema(self.sources, self.format not in ("csv", "tsv"), mapper)
        own = list(map(self.sources[0].own_name, schema.names))
        for inputs, added in scored:
            self._rows += len(inputs)
            names = [input_name(name, own, added.column_names) for name in own]
            yield pa.table(conform(inputs, schema) + added.columns, names=names + added.column_names)


def _write_parquet(tables: Iterator[pa.Table], stream: pa.NativeFile) -> None:
    first = next(tables)
    with pq.ParquetWriter(stream, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_json_lines(tables: Iterator[pa.Table], stream: pa.NativeFile) -> None:
    for table in tables:
        for batch in table.to_batches(8192):
            stream.write("".join(f"{as_json(row)}\n" for row in batch.to_pylist()).encode())


def write_delimited(tables: Iterable[pa.Table], stream: pa.NativeFile, delimiter: str) -> None:
    for number, table in enumerate(tables):
        names = _inert(pa.array(table.column_names)).to_pylist()
        cells = pa.table([_cells(column_of(table, name)) for name in table.column_names], names=names)
        csv.write_csv(cells, stream, csv.WriteOptions(include_header=number == 0, delimiter=delimiter))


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
