"""One type for each input column in the output, though chunks and files may disagree."""

import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data import values
from scarabs.data.source import Piece, Source, column_of
from scarabs.data.splits import Mapper

_WHOLE = r"^(0|-?[1-9]\d{0,17})$"
# No leading or trailing zeros, so that ids and versions written as text stay text.
_REAL = r"^-?((0|[1-9]\d{0,14})(\.0|\.\d{0,21}[1-9])?|[1-9](\.\d+)?[eE][+-]\d\d?)$"


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
    except ValueError:
        return as_json(_finite(value))


def briefly(value: Any) -> str:
    """For a cell of a table that people read."""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return "" if value is None else value if isinstance(value, str) else as_json(value)


def _plain(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_text(array: pa.Array) -> pa.Array:
    write = as_json if pa.types.is_nested(array.type) else _plain
    if not isinstance(array, pa.ExtensionArray):
        try:
            return array.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
    return pa.array([None if value is None else write(value) for value in array.to_pylist()], pa.string())


def _type_of_cells(texts: pa.Array) -> pa.DataType:
    distinct = pc.unique(texts).drop_null()
    if not len(distinct):
        return pa.null()
    if values.matches(distinct, _WHOLE).all():
        return pa.int64()
    return pa.float64() if values.matches(distinct, _REAL).all() else pa.string()


def _common(kinds: set[pa.DataType], largest: float) -> pa.DataType:
    kinds = kinds - {pa.null()} or kinds
    # Wide integers and decimals do not all fit the type that Arrow would choose, and Parquet has no empty struct.
    is_delicate = largest > 2**53 or any(map(pa.types.is_decimal, kinds))
    if (is_delicate and len(kinds) > 1) or any("struct<>" in str(kind) for kind in kinds):
        return pa.string()
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


def _types_in(typed: bool, piece: Piece) -> list[tuple[str, pa.DataType, float]]:
    """Each column's type in each chunk, with its largest whole number."""
    found, is_text = [], typed and piece.source.is_delimited
    for table in (chunk.table for chunk in piece.chunks()):
        for name in table.column_names:
            array = column_of(table, name)
            kind = _type_of_cells(array) if is_text else array.type
            size = pc.max(pc.abs(array.cast(pa.float64(), safe=False))).as_py() if pa.types.is_integer(kind) else 0
            found.append((name, kind, size or 0))
    return found


def output_schema(sources: Sequence[Source], pieces: Sequence[Piece], typed: bool, mapper: Mapper) -> pa.Schema:
    """With `typed`, a CSV column of plain numbers becomes numbers. Where types may differ, the input is read first."""
    if len(sources) == 1 and sources[0].has_fixed_types and not (typed and sources[0].is_delimited):
        first = next(Piece(sources[0]).chunks()).table
        return pa.schema({name: _common({column_of(first, name).type}, 0) for name in first.column_names})
    kinds: dict[str, set[pa.DataType]] = {}
    largest: dict[str, float] = {}
    for found in mapper(partial(_types_in, typed), pieces):
        for name, kind, size in found:
            kinds.setdefault(name, set()).add(kind)
            largest[name] = max(largest.get(name, 0), size)
    return pa.schema({name: _common(found, largest[name]) for name, found in kinds.items()})


def conform(table: pa.Table, schema: pa.Schema) -> list[pa.Array]:
    columns = []
    for field in schema:
        array = column_of(table, field.name) if field.name in table.column_names else None
        if array is None or array.null_count == len(array):
            columns.append(pa.nulls(len(table), field.type))
        else:
            columns.append(as_text(array) if field.type == pa.string() else array.cast(field.type))
    return columns
