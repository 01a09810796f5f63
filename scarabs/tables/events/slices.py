"""A key with too many events for one part has parts of its own, one for each slice of time.

A small table says when each slice starts, and what the key's earlier slices add up to. So a question opens only the
slice that its moment falls into.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.arrays import first_of_group
from scarabs.core.storage import Place
from scarabs.data import shuffle
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.histogram import Histogram
from scarabs.data.splits import Mapper
from scarabs.tables.events import index
from scarabs.tables.events.files import StoredFile
from scarabs.tables.events.log import CHOSEN

OWN_KEY = "own_key"  # of spilled rows whose `key` only says where they go
_FILES_AT_ONCE = 16  # that a task divides into slices
_VIEWS = ("all", "trained")


class Summary(NamedTuple):
    """Of some events of one key."""

    counts: np.ndarray
    latest: float


class Earlier(NamedTuple):
    """For each slice, what the earlier ones of its key hold."""

    totals: np.ndarray
    latest: np.ndarray
    previous: np.ndarray  # the last of them that has a chosen event, or -1


class Slices:
    def __init__(self, file: StoredFile) -> None:
        self.file = file

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file}

    @staticmethod
    def write(folder: Place, starts: "Starts", summaries: Sequence[Sequence[Summary]]) -> "Slices":
        """Each slice has a summary of all its events, and one of those that are trained on."""
        columns, is_first = index.index_columns(starts.keys, starts.times), first_of_group(starts.keys)
        for view, own in zip(_VIEWS, zip(*summaries, strict=True), strict=True):
            empty = np.zeros_like(own[0].counts), -np.inf, -1
            rows = [empty]  # as in the index
            for number in range(len(own)):
                (totals, latest, previous), last = rows[-1], own[number - 1]
                previous = number - 1 if last.counts[CHOSEN] else previous
                rows.append(empty if is_first[number] else (totals + last.counts, max(latest, last.latest), previous))
            found = Earlier(*map(np.array, zip(*rows, strict=True)))
            columns[f"{view}_totals"] = matrix_column(found.totals)
            columns |= {f"{view}_latest": pa.array(found.latest), f"{view}_previous": pa.array(found.previous)}
        return Slices(StoredFile.write(folder, pa.table(columns)))

    @cached_property
    def opened(self) -> tuple[index.Index, list[Earlier]]:
        table, views = self.file.read(), []
        for view in _VIEWS:
            latest, previous = (table[f"{view}_{name}"].to_numpy()[1:] for name in ("latest", "previous"))
            views.append(Earlier(column_matrix(table, f"{view}_totals")[1:], latest, previous))
        return index.Index(table), views

    @property
    def keys(self) -> np.ndarray:
        return self.opened[0].keys[1:]

    def earlier(self, hides_held_out: bool) -> Earlier:
        return self.opened[1][hides_held_out]

    def numbers(self, keys: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """The slice of each of a key's moments, or -1 if the key has none."""
        return self.opened[0].find(keys, moments, "right")[1] - 1


def by_slice(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each slice among the numbers, and its places there."""
    for number in np.unique(numbers[numbers >= 0]).tolist():
        yield number, np.flatnonzero(numbers == number)


class Starts(NamedTuple):
    """Of slices, in the order of key and time."""

    keys: np.ndarray
    times: np.ndarray


def sliced(ranges: Sequence[shuffle.Range], scratch: Place, mapper: Mapper) -> tuple[list[shuffle.Range], Starts]:
    """The ranges of spilled events without their busiest keys, and after them a range for each slice of those."""
    kept, slices, starts = list(ranges), [], [Starts(np.zeros(0, np.uint64), np.zeros(0))]
    found = list(mapper(_starts_in, ranges)) if len(ranges) > 1 else []
    for number, (part, own) in enumerate(zip(ranges, found, strict=False)):
        if len(own.keys):
            steps = range(0, len(part.stretches), _FILES_AT_ONCE)
            tasks = [part._replace(stretches=part.stretches[at : at + _FILES_AT_ONCE]) for at in steps]
            spills = [one for written in mapper(partial(_spill_slices, own, scratch), tasks) for one in written]
            edges = np.arange(1, len(own.keys) + 1, dtype=np.uint64)
            kept[number], *more = shuffle.ranges_between(shuffle.consolidated(spills, mapper), edges)
            slices += more
            starts.append(own)
    return kept + slices, Starts(*map(np.concatenate, zip(*starts, strict=True)))


def _starts_in(part: shuffle.Range) -> Starts:
    size, counted = index.PART_ROWS // 2, [(np.zeros(0, np.uint64), np.zeros(0, np.int64))]
    counted += [np.unique(table["key"].to_numpy(), return_counts=True) for table in part.tables()]
    keys, counts = map(np.concatenate, zip(*counted, strict=True))
    keys, places = np.unique(keys, return_inverse=True)
    busy, times = keys[np.bincount(places, counts) > size], defaultdict[int, Histogram](Histogram)
    if len(busy):
        for table in part.tables():
            own_keys, own_times = table["key"].to_numpy(), table["time"].to_numpy()
            for key in busy:
                times[key] += Histogram.of(own_times[own_keys == key])
    starts = []
    for key in busy:
        own = times[key]
        later = np.unique(own.quantiles(np.arange(size, own.total, size) / own.total))
        starts.append(np.append(-np.inf, own.values[later[later > 0]]))
    return Starts(np.repeat(busy, [len(own) for own in starts]), np.concatenate([np.zeros(0), *starts]))


def _spill_slices(starts: Starts, scratch: Place, part: shuffle.Range) -> list[shuffle.Spill]:
    """Under the number of each row's slice from 1 on, or 0."""
    slices, held, spills = index.Index(pa.table(index.index_columns(*starts))), [], []
    for table in part.tables():
        keys = table["key"].to_numpy()
        numbers = slices.find(keys, table["time"].to_numpy()[:, None], "right")[1][:, 0]
        held.append(table.set_column(0, "key", pa.array(numbers, pa.uint64())).append_column(OWN_KEY, pa.array(keys)))
        if sum(map(len, held)) >= index.PART_ROWS // 2:
            spills += shuffle.flushed(scratch, held)
    return spills + shuffle.flushed(scratch, held)


def with_own_keys(table: pa.Table) -> pa.Table:
    return table.set_column(0, "key", table[OWN_KEY]).drop_columns(OWN_KEY) if OWN_KEY in table.column_names else table
