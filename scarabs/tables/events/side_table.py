"""A side table as a store keeps it, and how its columns are put beside a row's own."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import quoted
from scarabs.data import values
from scarabs.data.source import OWN_NOTES, column_of, python_values
from scarabs.tables.events.files import StoredFile
from scarabs.tables.events.index import Answers, Index, Questions, by_part

INDEX_COLUMNS = 2  # which come before the table's own


class SidePart:
    def __init__(self, file: StoredFile) -> None:
        self.file = file

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file}

    @cached_property
    def opened(self) -> tuple[Index, pa.Table]:
        table, places = self.file.read(), range(INDEX_COLUMNS)
        return Index(table.select(places)), table.select(range(INDEX_COLUMNS, table.num_columns))


@dataclass(frozen=True)
class SideTable:
    key_columns: Sequence[str]  # of the events
    columns: Sequence[str]
    is_timed: bool
    row_bytes: int
    parts: Sequence[SidePart]

    @property
    def part_count(self) -> int:
        return len(self.parts)

    def answer(self, questions: Questions) -> Answers:
        """Each key's row, or with times its last one up to the moment."""
        keys = questions.keys
        moments = questions.moments if self.is_timed else np.zeros(len(keys))
        tables, asked, unmatched = [], [], []
        for number, places in by_part(keys, len(self.parts)):
            index, table = self.parts[number].opened
            before, last = index.find(keys[places], moments[places, None], "right")
            rows = last[:, 0] * (last[:, 0] > before)  # row 0 is empty
            tables.append(table.take(rows))
            asked.append(places)
            unmatched.append(places[rows == 0])
        found = tables[0] if len(tables) == 1 else pa.concat_tables(tables).take(np.argsort(np.concatenate(asked)))
        return Answers(found, np.concatenate(unmatched))


def as_text(array: pa.Array) -> pa.Array:
    """Text that every kind of feature reads as it would read the values."""
    if values.is_text(array.type):
        return array.cast(pa.large_string())
    if pa.types.is_nested(array.type):
        cells = python_values(array)
        return pa.array([None if cell is None else json.dumps(cell, default=str) for cell in cells], pa.large_string())
    found = values.keys(array)
    return pc.if_else(array.is_valid(), found.by_row(), None)


def described_key(row: pa.Table, columns: Sequence[str]) -> str:
    cells = {name: as_text(column_of(row, name))[0].as_py() for name in columns}
    return " and ".join(f"{name} {quoted(cell)}" if cell else f"an empty {name}" for name, cell in cells.items())


def beside(table: pa.Table, found: Sequence[pa.Table]) -> pa.Table:
    """The rows with these columns too. A cell that a row has brought stays."""
    fields = {field.name: field for field in table.schema}
    arrays = dict(zip(fields, table.columns, strict=True))
    for other in found:
        for field, array in zip(other.schema, other.columns, strict=True):
            name = field.name
            if name not in arrays or arrays[name].null_count == len(table):
                fields[name], arrays[name] = field, array
            elif arrays[name].null_count:
                arrays[name] = _filled_in(table, other, name)
                fields[name] = pa.field(name, arrays[name].type, metadata={OWN_NOTES: b""})
    return pa.Table.from_arrays(list(arrays.values()), schema=pa.schema(fields.values(), table.schema.metadata))


def _filled_in(given: pa.Table, found: pa.Table, name: str) -> pa.Array:
    """The two may differ in their type, and in how their files write numbers and dates."""
    own, other = (plainly(table, name) for table in (given, found))
    if own.type != other.type:
        own, other = as_text(own), as_text(other)
    places = np.arange(len(own)) + len(own) * values.flags(own.is_null())
    return pa.concat_arrays([own, other]).take(places)


def plainly(table: pa.Table, name: str) -> pa.Array:
    """A column that no longer needs what its file says about decimal marks and dates."""
    if not values.is_text(table[name].type):
        return column_of(table, name)
    return values.plainly_written(values.time_column(table, name), values.decimal_mark(table, name))
