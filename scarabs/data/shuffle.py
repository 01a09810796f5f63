"""Bringing together rows with the same key, where there are too many for one process.

Each task spills its rows to a file, sorted by the column `key`. Later tasks each read one range of keys from all the
files. The driver only holds an index of them. The files work the same with Ray and without it, and last for several
passes, which the output of a streaming shuffle does not.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import not_shared
from scarabs.core.storage import Place
from scarabs.data.splits import Mapper

TASK_ROWS = 1 << 20  # about what a task holds at once
BATCH_ROWS = 1 << 11  # the least that it can read of a file
MOST_OVERLAPPING = 256  # with more files than this for each range, a task would read many more rows than it needs


@dataclass(frozen=True)
class Spill:
    """A file of record batches, sorted by key."""

    place: Place
    schema: pa.Schema
    rows: int
    bounds: np.ndarray  # the first key of each batch, and then the last key of all
    offsets: np.ndarray  # where each batch starts, and the last one ends


def spill(folder: Place, table: pa.Table) -> list[Spill]:
    """A list of one, or of none for an empty table. Every call makes a new file, so a task can be tried again."""
    if not len(table):
        return []
    keys = table["key"].to_numpy() if pa.types.is_integer(table["key"].type) else None
    table = table.sort_by("key") if keys is None else table.take(np.argsort(keys))  # NumPy's sort is the faster
    place, sizes = folder / f"{uuid.uuid4().hex}.spill", [0]
    with place.writing() as stream:
        for batch in table.combine_chunks().to_batches(BATCH_ROWS):
            sizes.append(stream.write(batch.serialize()))
    bounds = table["key"].take(np.append(np.arange(0, len(table), BATCH_ROWS), len(table) - 1))
    return [Spill(place, table.schema, len(table), bounds.to_numpy(), np.cumsum(sizes))]


def flushed(folder: Place, tables: list[pa.Table]) -> list[Spill]:
    """Spills them together, and empties the list."""
    spills = spill(folder, pa.concat_tables(tables)) if tables else []
    tables.clear()
    return spills


class _Stretch(NamedTuple):
    place: Place
    schema: pa.Schema
    start: int
    end: int

    def read(self) -> pa.Table:
        try:
            with self.place.open() as file:
                file.seek(self.start)
                messages = pa.ipc.MessageReader.open_stream(file.read_buffer(self.end - self.start))
        except FileNotFoundError:
            raise not_shared(self.place.parent, "A node that joined the cluster") from None
        return pa.Table.from_batches([pa.ipc.read_record_batch(one, self.schema) for one in messages], self.schema)


class Range(NamedTuple):
    """The rows with keys from `low` up to but not including `high`. `None` is no limit."""

    low: Any
    high: Any
    stretches: list[_Stretch]

    def tables(self) -> Iterator[pa.Table]:
        """One from each file that may have such rows."""
        for stretch in self.stretches:
            table = stretch.read()
            start = 0 if self.low is None else _rows_below(table, self.low)
            yield table[start : None if self.high is None else _rows_below(table, self.high)]

    def table(self) -> pa.Table:
        return pa.concat_tables(self.tables())


def _rows_below(table: pa.Table, key: Any) -> int:
    return int(pc.sum(pc.less(table["key"], pa.scalar(key, table["key"].type))).as_py())


def count_rows(spills: Sequence[Spill]) -> int:
    return sum(one.rows for one in spills)


def even_edges(spills: Sequence[Spill], task_rows: int | None = None) -> np.ndarray:
    """Keys that divide the rows into tasks. There must be a file."""
    firsts = np.concatenate([one.bounds[:-1] for one in spills])
    sizes = np.concatenate([np.diff(np.arange(0, one.rows, BATCH_ROWS), append=one.rows) for one in spills])
    order, rows = np.argsort(firsts), count_rows(spills)
    tasks = -(-rows // (task_rows or TASK_ROWS))
    places = np.searchsorted(np.cumsum(sizes[order]), np.arange(1, tasks) * (rows // tasks), side="right")
    return np.unique(firsts[order[places]])


@lru_cache(maxsize=64)
def hash_edges(parts: int) -> np.ndarray:
    """The lowest 64-bit hash of each of so many equal parts but the first. Stored files are divided by these."""
    return np.array([(part << 64) // parts for part in range(1, parts)], np.uint64)


def ranges_between(spills: Sequence[Spill], edges: np.ndarray) -> list[Range]:
    """The range below the first edge, those between two edges, and the one from the last edge on."""
    ranges = [Range(low, high, []) for low, high in pairwise([None, *edges.tolist(), None])]
    for one in spills:
        first, last = np.searchsorted(edges, one.bounds[[0, -1]], side="right")
        within = edges[first:last]
        # The batch that an edge falls into is read from both sides.
        ends = np.searchsorted(one.bounds[:-1], within)
        starts = np.append(0, ends - 1)
        for target, start, end in zip(ranges[first : last + 1], starts, [*ends, -1], strict=True):
            target.stretches.append(_Stretch(one.place, one.schema, int(one.offsets[start]), int(one.offsets[end])))
    return ranges


def even_ranges(spills: Sequence[Spill], task_rows: int | None = None) -> list[Range]:
    """In the order of their keys, with about `TASK_ROWS` rows in each."""
    ranges = ranges_between(spills, even_edges(spills, task_rows)) if spills else []
    return [one for one in ranges if one.stretches]


def consolidated(
    spills: Sequence[Spill],
    mapper: Mapper,
    combine: Callable[[pa.Table], pa.Table] | None = None,
    task_rows: int | None = None,
) -> list[Spill]:
    """The same rows, in files of which few overlap. `combine` may join rows with the same key on the way."""
    sequences = [[one] for one in spills]  # the files of a sequence do not overlap
    while len(sequences) > MOST_OVERLAPPING:
        count = -(-len(sequences) // MOST_OVERLAPPING)
        groups = [[one for sequence in sequences[at::count] for one in sequence] for at in range(count)]
        tasks = [(at, part) for at, group in enumerate(groups) for part in even_ranges(group, task_rows)]
        merged = mapper(partial(_merged, spills[0].place.parent, combine), [part for _, part in tasks])
        sequences = [[] for _ in groups]
        for (at, _), written in zip(tasks, merged, strict=True):
            sequences[at] += written
        for group in groups:
            discard(group)
    return [one for sequence in sequences for one in sequence]


def in_order(spills: Sequence[Spill], mapper: Mapper, task_rows: int) -> list[Spill]:
    """The same rows, in files that do not overlap."""
    spills = consolidated(spills, mapper, task_rows=task_rows)
    ranges = even_ranges(spills, task_rows)
    merged = [one for written in mapper(partial(_merged, spills[0].place.parent, None), ranges) for one in written]
    discard(spills)
    return merged


def _merged(folder: Place, combine: Callable[[pa.Table], pa.Table] | None, part: Range) -> list[Spill]:
    return spill(folder, combine(part.table()) if combine else part.table())


def discard(spills: Sequence[Spill]) -> None:
    for one in spills:
        one.place.remove()
