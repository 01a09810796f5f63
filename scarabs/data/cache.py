"""Encoded rows on disk: Arrow files of small batches, which a worker reads by position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from scarabs.hashing import mix, seeded
from scarabs.storage import Place

# The least that a worker can read. Small, so that workers seldom need the same batch.
BATCH_BYTES = 16 << 10
_WORD = 1 << 64
_BASE = 0x2545F4914F6CDD1D


def matrix_column(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(np.ascontiguousarray(matrix).reshape(-1)), matrix.shape[1])


def column_matrix(table: pa.Table, name: str) -> np.ndarray:
    column = table[name]
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return array.flatten().to_numpy().reshape(len(array), array.type.list_size)


@dataclass(frozen=True)
class Part:
    file: str
    rows: int
    batch_rows: int
    size: int
    digest: int


def write_part(folder: Place, file: str, table: pa.Table) -> Part:
    batch_rows = max(1, BATCH_BYTES * len(table) // table.nbytes)
    with (folder / file).writing() as stream:
        with pa.ipc.new_file(buffered := pa.BufferedOutputStream(stream, 4 << 20), table.schema) as writer:
            writer.write_table(table.combine_chunks(), max_chunksize=batch_rows)
        buffered.detach()
        size = stream.tell()
    return Part(file, len(table), batch_rows, size, _digest(table))


def _digest(table: pa.Table) -> int:
    """A polynomial in the rows' hashes, so that parts add up to the same digest however the rows were cut."""
    rows = np.zeros(len(table), np.uint64)
    for name in table.column_names:
        words = column_matrix(table, name).view(np.uint32)
        weights = seeded(np.arange(words.shape[1])) | np.uint64(1)
        rows = mix(rows + np.einsum("ij,j->i", words, weights, dtype=np.uint64))
    return int(np.dot(rows, np.cumprod(np.full(len(rows), _BASE, np.uint64))))


class Split:
    """The encoded rows of one split, numbered in the order of the input."""

    def __init__(self, folder: Place, parts: Sequence[Part]) -> None:
        self.folder, self.parts = folder, list(parts)
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self._batch_rows = np.array([part.batch_rows for part in parts])
        self._first_batches = np.cumsum([0, *(math.ceil(part.rows / part.batch_rows) for part in parts)])
        self.bytes_read = 0

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def digest(self) -> str:
        terms = (
            part.digest * pow(_BASE, int(start), _WORD) for part, start in zip(self.parts, self._starts, strict=False)
        )
        return f"{len(self)}-{sum(terms) % _WORD:016x}"

    def take(self, rows: np.ndarray) -> pa.Table:
        """These rows in this order, reading only the batches that hold them."""
        part = np.searchsorted(self._starts, rows, side="right") - 1
        batch, within = np.divmod(rows - self._starts[part], self._batch_rows[part])
        needed, which = np.unique(self._first_batches[part] + batch, return_inverse=True)
        batches = []
        for index, numbers in enumerate(np.split(needed, np.searchsorted(needed, self._first_batches[1:-1]))):
            if len(numbers):
                batches += self._read(self.parts[index], numbers - self._first_batches[index])
        starts = np.cumsum([0, *map(len, batches)])
        table = pa.Table.from_batches(batches).combine_chunks()
        self.bytes_read += table.nbytes
        return table.take(starts[which] + within)

    def _read(self, part: Part, numbers: np.ndarray) -> list[pa.RecordBatch]:
        with (self.folder / part.file).map() as file:
            reader = pa.ipc.open_file(file)
            return [reader.get_batch(number) for number in numbers.tolist()]
