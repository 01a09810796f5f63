"""Encoded rows, in files that a worker reads by position.

A part holds an Arrow schema, small record batches, and then an index: the offset of each batch and of the index itself,
and the checksum of each batch. Arrow's own file reader would make two requests of an object store for every batch.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from scarabs.core.arrays import places_of, starts_of
from scarabs.core.errors import RecoverableError
from scarabs.core.hashing import mix, seeded
from scarabs.core.storage import Place

# The least that a worker can read. Small, so that workers seldom need the same batch.
BATCH_BYTES = 16 << 10
REQUESTS_AT_ONCE = 32
# Starts the name of a column that may come, go or change without making the rows other rows, as their file's name may.
NOTE = "_"
_MOST_SAMPLED_BYTES, _FEWEST_SAMPLED_ROWS = 64 << 20, 1024
_BATCHES_IN_A_WRITE = 64
_WORD = 1 << 64
_BASE = 0x2545F4914F6CDD1D


class DamagedCache(RecoverableError):
    def __init__(self, file: object) -> None:
        super().__init__(str(file))

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged. Run the same command again: it prepares the rows anew, and continues."


def matrix_column(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(np.ascontiguousarray(matrix).reshape(-1)), matrix.shape[1])


def list_column(lengths: np.ndarray, flat: np.ndarray | pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), flat)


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
    checksum: int  # of its schema and its index
    entry: int = 0  # its source's place in the split's list of paths

    @property
    def batches(self) -> int:
        return math.ceil(self.rows / self.batch_rows)


def write_part(folder: Place, file: str, table: pa.Table, entry: int = 0) -> Part:
    batch_rows = max(1, BATCH_BYTES * len(table) // table.nbytes)
    messages = [
        table.schema.serialize(),
        *(batch.serialize() for batch in table.combine_chunks().to_batches(batch_rows)),
    ]
    offsets = np.cumsum([message.size for message in messages], dtype="<i8")
    index = offsets.tobytes() + np.array(list(map(xxh3_64_intdigest, messages[1:])), "<u8").tobytes()
    with (folder / file).writing() as stream:
        for start in range(0, len(messages), _BATCHES_IN_A_WRITE):
            stream.write(b"".join(messages[start : start + _BATCHES_IN_A_WRITE]))
        stream.write(index)
    size, checksum = int(offsets[-1]) + len(index), xxh3_64_intdigest(messages[0].to_pybytes() + index)
    return Part(file, len(table), batch_rows, size, _digest(table), checksum, entry)


def _digest(table: pa.Table) -> int:
    """A polynomial in the rows' hashes, so that parts add up to the same digest however the rows were cut."""
    rows = np.zeros(len(table), np.uint64)
    for name in table.column_names:
        if name.startswith(NOTE):
            continue
        if isinstance(table[name].type, pa.LargeListType):
            rows = mix(rows + _list_hashes(table[name].combine_chunks()))
            continue
        if table[name].type in (pa.large_binary(), pa.large_string()):
            cells = table[name].cast(pa.large_binary()).fill_null(b"")
            digests = b"".join(hashlib.sha256(cell.as_buffer()).digest()[:8] for cell in cells)
            rows = mix(rows + np.frombuffer(digests, "<u8"))
            continue
        words = column_matrix(table, name).view(np.uint32)
        weights = seeded(np.arange(words.shape[1])) | np.uint64(1)
        rows = mix(rows + np.einsum("ij,j->i", words, weights, dtype=np.uint64))
    return int(np.dot(rows, np.cumprod(np.full(len(rows), _BASE, np.uint64))))


def _list_hashes(lists: pa.Array) -> np.ndarray:
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    starts, places = starts_of(lengths), places_of(lengths)
    sums = np.append(np.uint64(0), np.cumsum(mix(places << 32 | lists.flatten().to_numpy().view(np.uint32))))
    return sums[starts + lengths] - sums[starts]


class _Run(NamedTuple):
    """Neighbouring batches, which one request fetches."""

    place: Place
    schema: pa.Schema
    offsets: np.ndarray
    checksums: np.ndarray


class Split:
    """The encoded rows of one split, numbered in the order of the input."""

    def __init__(self, folder: Place, parts: Sequence[Part]) -> None:
        self.folder, self.parts = folder, list(parts)
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self._batch_rows = np.array([part.batch_rows for part in parts])
        self._first_batches = np.cumsum([0, *(part.batches for part in parts)])
        self._layouts: dict[int, _Run] = {}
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
        batch, within = self._locate(rows)
        needed, which = np.unique(batch, return_inverse=True)
        table, starts = self._read(needed)
        return table.take(starts[which] + within)

    def sample(self, most: int) -> pa.Table:
        """At most so many rows, in runs that are spread evenly, so that few batches are read."""
        if len(self) <= most:
            return self.take(np.arange(len(self)))
        runs = min(most, 256)
        starts = np.arange(runs) * len(self) // runs
        return self.take((starts[:, None] + np.arange(most // runs)).ravel())

    def bounded_sample(self, most: int) -> pa.Table:
        """A `sample` with fewer rows where they are wide."""
        row_bytes = sum(part.size for part in self.parts) / len(self)
        return self.sample(min(most, max(int(_MOST_SAMPLED_BYTES / row_bytes), _FEWEST_SAMPLED_ROWS)))

    def verify(self) -> None:
        """Raises `DamagedCache` now, where reading would raise it later."""
        for index in range(len(self.parts)):
            for _ in _checked_batches(self._whole(index)):
                pass

    def take_runs(self, starts: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
        """The only column's matrix for each run of rows."""
        (first, within), last = self._locate(starts), self._locate(ends - 1)[0]
        needed = np.unique(np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None]))
        table, edges = self._read(needed)
        matrix, offsets = column_matrix(table, table.column_names[0]), edges[np.searchsorted(needed, first)] + within
        return [matrix[offset : offset + size] for offset, size in zip(offsets, ends - starts, strict=True)]

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's batch, counted over all parts, and its place there."""
        part = np.searchsorted(self._starts, rows, side="right") - 1
        batch, within = np.divmod(rows - self._starts[part], self._batch_rows[part])
        return self._first_batches[part] + batch, within

    def _read(self, needed: np.ndarray) -> tuple[pa.Table, np.ndarray]:
        """Batches in rising order as one table, and where each starts in it."""
        by_part = np.split(needed, np.searchsorted(needed, self._first_batches[1:-1]))
        wanted = [
            (index, numbers - self._first_batches[index]) for index, numbers in enumerate(by_part) if len(numbers)
        ]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            each: Any = map if self.folder.is_local else pool.map  # an allocator keeps memory for every new thread
            runs = [run for found in each(lambda pair: self._runs(*pair), wanted) for run in found]
            batches = [batch for found in each(_read_run, runs) for batch in found]
        self.bytes_read += sum(int(run.offsets[-1] - run.offsets[0]) for run in runs)
        return pa.Table.from_batches(batches).combine_chunks(), np.cumsum([0, *map(len, batches)])

    def _whole(self, index: int) -> _Run:
        if index not in self._layouts:
            self._layouts[index] = _read_index(self.folder / self.parts[index].file, self.parts[index])
        return self._layouts[index]

    def _runs(self, index: int, numbers: np.ndarray) -> list[_Run]:
        place, schema, offsets, checksums = self._whole(index)
        runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
        return [_Run(place, schema, offsets[run[0] : run[-1] + 2], checksums[run[0] : run[-1] + 1]) for run in runs]


@contextmanager
def _opened(place: Place) -> Iterator[pa.NativeFile]:
    try:
        with place.open() as file:
            yield file
    except FileNotFoundError:
        raise DamagedCache(place) from None


def _read_index(place: Place, part: Part) -> _Run:
    size = 8 * (2 * part.batches + 1)
    with _opened(place) as file:
        if file.size() != part.size:
            raise DamagedCache(place)
        index = file.read_at(size, part.size - size)
        offsets = np.frombuffer(index, "<i8", part.batches + 1)
        schema = file.read_at(int(offsets[0].clip(0, part.size)), 0)
    if xxh3_64_intdigest(schema + index) != part.checksum:
        raise DamagedCache(place)
    checksums = np.frombuffer(index, "<u8", offset=offsets.nbytes)
    return _Run(place, pa.ipc.read_schema(pa.py_buffer(schema)), offsets, checksums)


def _checked_batches(run: _Run) -> Iterator[pa.Buffer]:
    with _opened(run.place) as file:
        if file.size() < run.offsets[-1]:
            raise DamagedCache(run.place)
        file.seek(int(run.offsets[0]))
        content = file.read_buffer(int(run.offsets[-1] - run.offsets[0]))
    edges = pairwise((run.offsets - run.offsets[0]).tolist())
    for (start, end), expected in zip(edges, run.checksums.tolist(), strict=True):
        batch = content.slice(start, end - start)
        if xxh3_64_intdigest(batch) != expected:
            raise DamagedCache(run.place)
        yield batch


def _read_run(run: _Run) -> list[pa.RecordBatch]:
    return [pa.ipc.read_record_batch(batch, run.schema) for batch in _checked_batches(run)]
