"""JSON Lines files, and files that hold one JSON array of objects."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from scarabs.core.console import warn_once
from scarabs.core.errors import InputError, quoted
from scarabs.data.formats.json_outline import as_lines, between_objects, deepest
from scarabs.data.formats.memory import table_from_rows
from scarabs.data.formats.text import HEAD_BYTES, Text, TextFile
from scarabs.data.source import AS_WRITTEN, Span, with_columns
from scarabs.data.values import matches

MOST_NESTING = 64
_BARE_NULL = r"(?:\A|[\r\n}])[ \t]*null"  # which Arrow does not survive
_INNER_OBJECT = re.compile(rb'"\s*:[\s\[]*\{')
_COMMENT = re.compile(r"(#|//|```)[^\r\n]*")


class JsonFile(TextFile):
    """A key that a row leaves out is a gap, so `columns` holds only the keys of the first rows."""

    has_fixed_types = False

    def __init__(self, text: Text, objects_as_text: bool = False) -> None:
        """`objects_as_text` keeps nested objects exact, where Arrow would give them all the same keys and types."""
        super().__init__(text)
        self.objects_as_text = objects_as_text
        self.is_array = bool(re.match(rb"(\xef\xbb\xbf)?\s*\[", text.head))
        self.header = next((table.column_names for table in self._tables((0, None), HEAD_BYTES) if len(table)), [])
        self.check_names()

    def whole_records(self, block: bytes, at_end: bool) -> int:
        return super().whole_records(block, at_end) if at_end or not self.is_array else between_objects(block)[1]

    def keep_nested_cells(self) -> None:
        """That takes a second parse, which a table is spared unless its first rows hold objects."""
        self.adds_written_rows = self.objects_as_text or bool(_INNER_OBJECT.search(self.text.head))

    def is_empty(self) -> bool:
        return not self.header

    def lacks(self, columns: Sequence[str]) -> list[str]:
        if not (absent := super().lacks(columns)):
            return []
        for table in self._tables((0, None)):
            absent = [name for name in absent if name not in table.column_names]
            if not absent:
                break
        return absent

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        for table in self._tables(span):
            yield with_columns(table, columns or self.header)

    def _tables(self, span: Span, size: int | None = None) -> Iterator[pa.Table]:
        is_closed = True
        for offset, block in self.blocks(span, size):
            if self.is_array:
                is_closed, block = block.rstrip().endswith(b"]"), as_lines(block)
            if deepest(block) > MOST_NESTING:
                self._objects(offset, block)  # names the line
            table = self._table(offset, block)
            if self.adds_written_rows:
                rows = pa.array(map(json.dumps, self._objects(offset, block)), pa.large_string())
                table = table.append_column(AS_WRITTEN, rows)
            yield table
        if span[1] is None and not is_closed:
            raise InputError(f"{self.name} ends before its array does. Check that the file is whole.")

    def _table(self, offset: int, block: bytes) -> pa.Table:
        if _has_countless_keys(block):
            return self._exact(offset, block, objects_as_text=True)
        table = _read_with_arrow(block)
        if table is None or (self.objects_as_text and any(map(_has_inner_objects, table.schema.types))):
            return self._exact(offset, block, self.objects_as_text)
        return table

    def _exact(self, offset: int, block: bytes, objects_as_text: bool) -> pa.Table:
        rows = self._objects(offset, block)
        if objects_as_text:
            rows = [{key: _as_text(value) for key, value in row.items()} for row in rows]
        return table_from_rows(rows, self.name)

    def _objects(self, offset: int, block: bytes) -> list[Any]:
        """The exact reading: slower than Arrow's, but it takes mixed types and names a bad line."""
        text, decoder = self.decode(offset, block), json.JSONDecoder(object_pairs_hook=unique_keys)
        rows, position = list[Any](), 0
        while found := re.compile(r"[^\s,]").search(text, position):
            position = found.start()
            if comment := _COMMENT.match(text, position):
                warn_once(f"Passing over comments in {self.name}.")
                position = comment.end()
                continue
            try:
                value, end = decoder.raw_decode(text, position)
                if not isinstance(value, dict):
                    raise ValueError("expected an object")
                if end - position > 2 * MOST_NESTING and deepest(text[position:end].encode()) > MOST_NESTING:
                    raise RecursionError
            except (ValueError, RecursionError) as error:
                # Parsing a cut-off line fails on the next one, so a line is named by where it starts.
                position = getattr(error, "pos", position) if self.is_array else position
                where = self.line_at(offset + len(text[:position].encode()))
                is_deep = isinstance(error, RecursionError)
                problem = f"it has over {MOST_NESTING} levels" if is_deep else getattr(error, "msg", error)
                raise InputError(f"{where} is not a JSON row: {problem}. Write one object a line.") from None
            rows.append(value)
            position = end
        return rows


def _has_countless_keys(block: bytes) -> bool:
    """Arrow gives every row a cell for every key, which no memory holds where the keys are data."""
    keys = re.findall(rb'"([^"]{1,99})" *:', block[: 1 << 16])
    return len(set(keys)) > 500 and len(set(keys)) > len(keys) / 4


def _has_inner_objects(kind: pa.DataType) -> bool:
    return str(kind).count("struct<") > 1


def _as_text(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {quoted(max(found, key=keys.count))} stands twice")
    return found


def _read_with_arrow(block: bytes) -> pa.Table | None:
    """The fast reading, or `None` where it fails or would change a value."""

    def read(schema: pa.Schema | None) -> pa.Table:
        options = pa.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
        return pa.json.read_json(pa.BufferReader(block), options, pa.json.ParseOptions(explicit_schema=schema))

    if b"null" in block and matches(pa.array([block], pa.large_binary()), _BARE_NULL)[0]:
        return None
    try:
        table = read(None)
        as_written = pa.schema([field.with_type(_without_dates(field.type)) for field in table.schema])
        table = table if as_written == table.schema else read(as_written)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeDecodeError):
        return None
    return None if any(map(_may_be_rounded, table.columns)) else table


def _without_dates(kind: pa.DataType) -> pa.DataType:
    """Arrow turns text that looks like a date into a timestamp."""
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _may_be_rounded(column: pa.ChunkedArray) -> bool:
    """Arrow reads an integer beyond 64 bits, or one among floats, as a double, which merges long ids."""
    if pa.types.is_list(column.type):
        return _may_be_rounded(pc.list_flatten(column))
    return pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53
