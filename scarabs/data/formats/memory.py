"""Rows that are already in memory: DataFrames, Arrow tables, lists of dicts, and Datasets of Ray or `datasets`."""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, listed
from scarabs.data.sizes import CHUNK_BYTES, CHUNK_ROWS
from scarabs.data.source import AS_WRITTEN, MOST_COLUMNS, Source, Span, too_many_columns, with_columns

_LISTS = (list, tuple, np.ndarray)
_SPARSE_CELLS = 20_000_000  # a table has a cell for every key in every row
_DATASET_BATCH_ROWS = 1000  # as `datasets` stores them, so that rows in their stored order are not copied
_UNCONVERTIBLE = (pa.ArrowException, OverflowError, TypeError, ValueError)


def array_from_values(values: Sequence[Any]) -> pa.Array:
    """Values of mixed types, and integers too long for Arrow, become text, which every encoder reads."""
    types = set(map(type, values)) - {type(None)}
    if any(kind.__module__.startswith("PIL.") for kind in types):
        return pa.array([value and _image_bytes(value) for value in values], pa.large_binary())
    # Arrow would make 1.0 of True among floats, a date of a time among dates, and letters of text among lists.
    is_mixed = len(types) > 1 and bool(types & {bool, str, date})
    if not is_mixed:
        try:
            if types == {str} and (shared := _shared_texts(values)) is not None:
                return shared
            return pa.array(values, from_pandas=True)
        except _UNCONVERTIBLE:
            pass
    if not any(issubclass(kind, _LISTS) for kind in types):
        return pa.array([_text(value) for value in values], pa.string())
    lists = [value if isinstance(value, _LISTS) else None if _text(value) is None else [value] for value in values]
    return pa.array([None if items is None else list(map(_text, items)) for items in lists], pa.list_(pa.string()))


def _shared_texts(texts: Sequence[str | None]) -> pa.Array | None:
    """Many rows may refer to one long text, which Arrow would copy for each of them."""
    size = sum(map(len, filter(None, texts)))
    if size < CHUNK_BYTES:
        return None
    numbers: dict[Any, int] = {text: number for number, text in enumerate(dict.fromkeys(texts)) if text is not None}
    if sum(map(len, numbers)) > size / 4:
        return None
    distinct = pa.array([text or "" for text in dict.fromkeys(texts)], pa.large_string())
    return pa.DictionaryArray.from_arrays(pa.array([numbers.get(text) for text in texts], pa.int32()), distinct)


def _image_bytes(image: Any) -> bytes:
    """Of its tags only the orientation is kept, since Pillow cannot write one that has an unusual type."""
    from PIL import ExifTags, Image

    image.load()  # which turns a TIFF upright, and removes its tag
    tags, orientation = Image.Exif(), image.getexif().get(ExifTags.Base.Orientation)
    if orientation in range(2, 9):
        tags[ExifTags.Base.Orientation] = int(orientation)
    image.save(file := io.BytesIO(), "TIFF" if image.mode in ("CMYK", "F", "I", "LAB") else "PNG", exif=tags)
    return file.getvalue()


def _text(value: Any) -> str | None:
    if isinstance(value, Mapping | list | bool):
        return json.dumps(value, default=str)
    if value is None or type(value).__name__ in ("NAType", "NaTType") or value != value:
        return None
    return str(value).encode(errors="replace").decode()


def table_from_rows(rows: Sequence[Any], name: str) -> pa.Table:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"{name}, row {index + 1} is a {type(row).__name__}. Each row maps columns to values.")
    keys = dict.fromkeys(key for row in rows for key in row)
    if len(keys) > MOST_COLUMNS:
        raise too_many_columns(name)
    if len(keys) * len(rows) > max(_SPARSE_CELLS, 100 * sum(map(len, rows))):
        raise InputError(
            f"{name} has {len(keys):,} different keys, and each row only a few. Put them into one column of lists."
        )
    columns = [array_from_values([row.get(key) for row in rows]) for key in keys]
    return pa.table(columns, names=[str(key) for key in keys])


def array_from_series(series: Any) -> pa.Array:
    if series.dtype.name == "category" and series.cat.categories.dtype.name.startswith(("period", "interval")):
        series = series.cat.rename_categories(str)  # as from `pandas.cut`
    if series.dtype != object and not str(series.dtype).startswith(("period", "interval")):
        with suppress(*_UNCONVERTIBLE):
            return pa.array(series, from_pandas=True)
    return array_from_values(series.tolist())


def _table_from_frame(frame: Any) -> pa.Table:
    # A named index is a column, as it is in a file that pandas writes.
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    return pa.table([array_from_series(series) for _, series in frame.items()], names=list(map(str, frame.columns)))


def _written_rows(columns: Mapping[Any, Sequence[Any]]) -> pa.Array | None:
    """For `AS_WRITTEN`. Columns of text are exact as they are."""
    kept = {str(name): cells for name, cells in columns.items() if set(map(type, cells)) - {str, type(None)}}
    if not kept:
        return None
    rows = (dict(zip(kept, cells, strict=True)) for cells in zip(*kept.values(), strict=True))
    try:
        return pa.array([json.dumps(row, default=as_json_value) for row in rows], pa.large_string())
    except (TypeError, ValueError):  # keys that JSON does not have, such as tuples
        return None


def as_json_value(value: Any) -> Any:
    """For a value of a type that JSON lacks."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else str(value)


def _digest(table: pa.Table) -> str:
    digest = hashlib.sha256()
    for batch in table.to_batches():
        digest.update(batch.serialize())
    # A serialised batch holds a dictionary's indices, but not its values.
    for column in table.columns:
        if pa.types.is_dictionary(column.type):
            for chunk in column.chunks:
                digest.update(pa.record_batch([chunk.dictionary], ["values"]).serialize())
    digest.update(str(table.schema.remove_metadata()).encode())
    return digest.hexdigest()


class MemoryTable(Source):
    def __init__(self, table: pa.Table, name: str, written_rows: pa.Array | None = None) -> None:
        self.table, self.name, self.header, self.written_rows = table, name, table.column_names, written_rows
        self.schema, self.folder = table.schema, os.getcwd()
        self.check_names()

    def stamp(self) -> Any:
        return _digest(self.table)

    def size(self) -> int:
        return self.table.nbytes

    def row_count(self, span: Span) -> int | None:
        return len(self.table[slice(*span)])

    def spans(self) -> list[Span]:
        return [(start, start + CHUNK_ROWS) for start in range(0, len(self.table), CHUNK_ROWS)]

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        table = self.table[slice(*span)].select(columns or self.header)
        if self.adds_written_rows and self.written_rows is not None:
            table = table.append_column(AS_WRITTEN, self.written_rows[slice(*span)])
        yield table


class RayBlocks(Source):
    """A Ray Dataset, executed once: a second run of it might give other rows. Its blocks stay in the cluster."""

    def __init__(self, dataset: Any, name: str) -> None:
        dataset = dataset.copy(dataset, _deep_copy=True)
        dataset.context.execution_options.preserve_order = True
        dataset = dataset.materialize()
        self.name, self.rows, self.folder = name, dataset.count(), os.getcwd()
        self.header = dataset.columns() or []
        self.blocks = dataset.to_arrow_refs()

    def is_empty(self) -> bool:
        return not self.rows

    def stamp(self) -> Any:
        import ray

        digest = ray.remote(_digest)
        return ray.get([digest.remote(block) for block in self.blocks])

    def spans(self) -> list[Span]:
        return [(index, index + 1) for index in range(len(self.blocks))]

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        import ray

        for block in self.blocks[slice(*span)]:
            if len(table := ray.get(block)):
                yield with_columns(table, self.header).select(columns or self.header)


def _is_of_datasets(rows: Any, *classes: str) -> bool:
    """Told by name, since `datasets` need not be installed."""
    return any(kind.__module__.startswith("datasets.") and kind.__name__ in classes for kind in type(rows).__mro__)


def is_dataset(rows: Any) -> bool:
    return _is_of_datasets(rows, "Dataset")


def is_dataset_dict(rows: Any) -> bool:
    return _is_of_datasets(rows, "DatasetDict", "IterableDatasetDict")


def _table_from_dataset(dataset: Any, name: str) -> pa.Table:
    """In the order and selection that `shuffle`, `select` and `filter` left, with images still encoded."""
    if dataset.format["type"] == "custom":
        raise InputError(
            f"{name} is a Dataset with a transform, which is not part of its rows. Apply it with map(), or drop it "
            "with with_format(None)."
        )
    # Once shuffled, a batch comes as one chunk for each row.
    batches = [batch.combine_chunks() for batch in dataset.with_format("arrow").iter(_DATASET_BATCH_ROWS)]
    schema = dataset.features.arrow_schema
    return pa.concat_tables(batches).replace_schema_metadata(schema.metadata) if batches else schema.empty_table()


def open_memory(rows: Any, name: str, exact_objects: bool = False) -> Source:
    """With `exact_objects`, Python's own values are also kept as they are."""
    if isinstance(rows, Source):
        return rows
    if is_dataset(rows):
        return MemoryTable(_table_from_dataset(rows, name), f"{name} (a Dataset)")
    if _is_of_datasets(rows, "IterableDataset", "IterableDatasetDict"):
        raise InputError(
            f"{name} is an {type(rows).__name__}, which may never end, and its rows are needed more than once. Load "
            "it without streaming=True, or give some rows, as in list(rows.take(100_000))."
        )
    # `predict` takes any mapping for one row.
    if is_dataset_dict(splits := rows[0] if isinstance(rows, list) and rows else rows):
        raise InputError(f"{name} has the splits {listed(splits)}. Give one, as in rows['test'].")
    library = type(rows).__module__.partition(".")[0]
    if library == "ray":
        return RayBlocks(rows, f"{name} (a Ray Dataset)")
    if isinstance(rows, list | tuple):
        table = table_from_rows(rows, name)
        columns = {key: [row.get(key) for row in rows] for key in table.column_names} if exact_objects else {}
        return MemoryTable(table, name, _written_rows(columns))
    if library == "pandas" and hasattr(rows, "columns"):
        columns = {key: cells.tolist() for key, cells in rows.items() if exact_objects and cells.dtype == object}
        return MemoryTable(_table_from_frame(rows), f"{name} (a DataFrame)", _written_rows(columns))
    if hasattr(rows, "__arrow_c_stream__") and hasattr(rows, "schema"):
        return MemoryTable(pa.table(rows), f"{name} (a table)")
    raise InputError(
        f"{name} is a {type(rows).__name__}. Give paths, a list of dicts, a DataFrame, an Arrow table or a Dataset."
    )
