"""Tables of a bounded size. What counts is their size once decoded, since a dictionary lets rows share a long text."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

CHUNK_ROWS = 1 << 17
CHUNK_BYTES = 64 << 20  # a row may hold an image or a book


def _shares_values(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind) or _is_view(kind):
        return True
    return any(_shares_values(kind.field(index).type) for index in range(kind.num_fields))


def _is_view(kind: pa.DataType) -> bool:
    return pa.types.is_string_view(kind) or pa.types.is_binary_view(kind)


def row_bytes(array: pa.Array) -> np.ndarray:
    """Roughly what each row takes once it is decoded."""
    kind = array.type
    if not len(array) or pa.types.is_null(kind):
        return np.zeros(len(array), np.int64)
    if pa.types.is_dictionary(kind):
        return np.append(row_bytes(array.dictionary), 0)[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if pa.types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + np.arange(len(array)), side="right")
        return row_bytes(array.values)[runs]
    if _is_view(kind):  # each view is four words, of which the first is the length
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return views[::4].clip(min=0).astype(np.int64) + 8
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64) + 4
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind):
        ends = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy(), dtype=np.int64)
        if pa.types.is_primitive(kind.value_type):
            return np.diff(ends, prepend=0) * max(kind.value_type.bit_width // 8, 1) + 4
        return np.diff(np.append(0, np.cumsum(row_bytes(array.flatten())))[ends], prepend=0) + 4
    if pa.types.is_struct(kind):
        return sum(map(row_bytes, array.flatten()), np.zeros(len(array), np.int64))
    return np.full(len(array), array.nbytes // len(array))


def decoded_bytes(table: pa.Table) -> int:
    if not any(map(_shares_values, table.schema.types)):
        return int(table.get_total_buffer_size())
    return sum(int(row_bytes(part).sum()) for column in table.columns for part in column.chunks)


def in_chunks(table: pa.Table) -> Iterator[pa.Table]:
    """Slices that hold about `CHUNK_BYTES` at most, or one row."""
    if len(table) < 2 or not (any(map(_shares_values, table.schema.types)) or _is_large(table)):
        yield table
        return
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        sizes += np.concatenate([row_bytes(part) for part in column.chunks])
    numbers = (np.cumsum(sizes) - sizes) // CHUNK_BYTES
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    for start, end in zip(starts, [*starts[1:], len(table)], strict=True):
        yield table.slice(start, end - start)


def _is_large(table: pa.Table) -> bool:
    return table.get_total_buffer_size() > 2 * CHUNK_BYTES and table.nbytes > 2 * CHUNK_BYTES  # the first is quick


def gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Small batches joined into chunks, since each chunk has a fixed cost and becomes a file of the cache."""
    held, rows, size = list[pa.RecordBatch](), 0, 0
    for batch in batches:
        held.append(batch)
        rows, size = rows + len(batch), size + batch.get_total_buffer_size()
        if rows >= CHUNK_ROWS or size >= CHUNK_BYTES:
            yield pa.Table.from_batches(held)
            held, rows, size = [], 0, 0
    if rows:
        yield pa.Table.from_batches(held)
