"""The events of users, or of items, in the order of key and time and with running totals.

What happened to a key before a moment is then the difference of two totals, and a binary search finds them. The totals
are whole numbers, so no later event can change that difference even by rounding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.arrays import first_of_group, owners_of, ranges
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.source import column_of
from scarabs.tables.events.files import StoredFile
from scarabs.tables.events.index import NO_KEY, Index, by_part, index_columns, order_by
from scarabs.tables.events.log import CHOSEN, Records
from scarabs.tables.events.slices import Slices, by_slice

# The kinds of rows. A folded one stands for all of a key's events that a daily run no longer keeps apart.
FOLDED, TRAINED, HELD_OUT = 0, 1, 2


class Rows(NamedTuple):
    """The rows of a timeline, each with its own counts."""

    key: np.ndarray
    time: np.ndarray
    other: np.ndarray  # the hash of the item in a user's timeline, and of the user in an item's
    kind: np.ndarray
    counts: np.ndarray
    item: pa.Array  # its name, which only a user's timeline has

    @staticmethod
    def of(records: Records, side: str, kind: int) -> "Rows":
        kinds = np.full(len(records.times), kind, np.int8)
        if side == "user":
            rows = Rows(records.users, records.times, records.items, kinds, records.counts, records.names)
        else:
            rows = Rows(records.items, records.times, records.users, kinds, records.counts, no_names(len(kinds)))
        return rows.take(np.flatnonzero(rows.key != NO_KEY))

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        key, time, other, kind, counts, item = zip(*parts, strict=True)
        flat = np.concatenate
        return Rows(flat(key), flat(time), flat(other), flat(kind), flat(counts), pa.concat_arrays(item))

    def take(self, places: np.ndarray) -> "Rows":
        key, time, other, kind, counts = (column.take(places, axis=0) for column in self[:-1])
        return Rows(key, time, other, kind, counts, self.item.take(places))

    def order(self) -> np.ndarray:
        """It depends on the rows alone, and not on how the input was cut."""
        outcome = self.counts @ (1 << np.arange(self.counts.shape[1]) % 56) << 2 | self.kind
        return order_by(self.key, self.time, self.other, outcome)

    def as_timeline(self) -> pa.Table:
        """They must be in order."""
        chosen = np.zeros(len(self.key) + 1, np.int32)
        places = np.flatnonzero(self.counts[:, CHOSEN])
        chosen[: len(places)] = places + 1
        totals = np.cumsum(np.vstack([np.zeros((1, self.counts.shape[1]), np.int64), self.counts]), axis=0)
        columns = {
            "other": np.append(np.uint64(NO_KEY), self.other),
            "kind": np.append(np.int8(TRAINED), self.kind),
            "totals": matrix_column(totals),
            "chosen": chosen,  # the rows of the chosen events, and then zeros
            "item": pa.concat_arrays([no_names(1), self.item]),
        }
        return pa.table(index_columns(self.key, self.time) | columns)


def no_names(count: int) -> pa.Array:
    return pa.repeat(pa.scalar("", pa.large_string()), count)


class Histories(NamedTuple):
    """Row `i` has the items from `offsets[i]` up to `offsets[i + 1]`, the oldest first."""

    offsets: np.ndarray
    items: pa.Array
    times: np.ndarray


class _Chosen(NamedTuple):
    rows: np.ndarray  # the question that each belongs to
    times: np.ndarray
    hashes: np.ndarray
    items: pa.Array


class _Opened(Index):
    def __init__(self, table: pa.Table) -> None:
        super().__init__(table)
        self.other, self.kind, self.chosen = (table[name].to_numpy() for name in ("other", "kind", "chosen"))
        self.totals, self.items = column_matrix(table, "totals"), column_of(table, "item")


class TimelinePart:
    """All the events of some keys, or those of a very busy key in one slice of time."""

    def __init__(self, content: StoredFile | pa.Table) -> None:
        self.content = content

    def __getstate__(self) -> dict[str, Any]:
        return {"content": self.content}

    @staticmethod
    def of(rows: Rows) -> "TimelinePart":
        return TimelinePart(rows.take(rows.order()).as_timeline())

    @cached_property
    def opened(self) -> _Opened:
        return _Opened(self.content.read() if isinstance(self.content, StoredFile) else self.content)

    def rows(self) -> Rows:
        own = self.opened
        return Rows(
            own.keys[1:], own.times[1:], own.other[1:], own.kind[1:], np.diff(own.totals, axis=0), own.items[1:]
        )

    def trained(self) -> "TimelinePart":
        """Without the validation and test events."""
        return self._trained or self

    @cached_property
    def _trained(self) -> "TimelinePart | None":
        if not (is_held_out := self.opened.kind[1:] == HELD_OUT).any():
            return None
        return TimelinePart(self.rows().take(np.flatnonzero(~is_held_out)).as_timeline())

    def sequences(self) -> tuple[np.ndarray, Histories]:
        """The keys that have chosen events, and all of those."""
        own = self.opened
        places = own.chosen[: own.totals[-1, CHOSEN]]
        starts = np.flatnonzero(first_of_group(own.keys[places]))
        offsets = np.append(starts, len(places))
        return own.keys[places[starts]], Histories(offsets, own.items.take(places), own.times[places])

    def chosen_before(self, keys: np.ndarray, moments: np.ndarray, length: int | None) -> _Chosen:
        own = self.opened
        before, last = own.find(keys, moments[:, None])
        ends = own.totals[last[:, 0], CHOSEN]
        lengths = (ends - own.totals[before, CHOSEN]).clip(max=length) if length else ends - own.totals[before, CHOSEN]
        rows, places = owners_of(lengths), own.chosen[ranges(ends - lengths, lengths)]
        return _Chosen(rows, own.times[places], own.other[places], own.items.take(places))

    def has(self, keys: np.ndarray, times: np.ndarray, others: np.ndarray) -> np.ndarray:
        own = self.opened
        low, end = (own.find(keys, times[:, None], side)[1][:, 0] + 1 for side in ("left", "right"))
        high, last = end, len(own.other) - 1
        while (is_open := low < high).any():  # the events of one moment are in the order of `other`
            middle = (low + high) // 2
            is_below = own.other[middle.clip(max=last)] < others
            low, high = np.where(is_open & is_below, middle + 1, low), np.where(is_open & ~is_below, middle, high)
        return (low < end) & (own.other[low.clip(max=last)] == others)

    @cached_property
    def folded_keys(self) -> np.ndarray:
        return self.opened.keys[self.opened.kind == FOLDED]


def _is_among(wanted: np.ndarray, in_order: np.ndarray) -> np.ndarray:
    return in_order.searchsorted(wanted, "right") > in_order.searchsorted(wanted)


@dataclass(frozen=True)
class Timeline:
    parts: Sequence[TimelinePart]  # those that keys are divided among, and then one for each slice
    slices: Slices | None = None
    recent: TimelinePart | None = None  # events that were added in memory, of any key
    hides_held_out: bool = False

    @property
    def part_count(self) -> int:
        """Without the slices."""
        return len(self.parts) - (len(self.slices.keys) if self.slices else 0)

    def _part(self, number: int) -> TimelinePart:
        return self.parts[number].trained() if self.hides_held_out else self.parts[number]

    def _slice(self, number: int) -> TimelinePart:
        return self._part(self.part_count + number)

    def _holders(self, keys: np.ndarray) -> Iterator[tuple[TimelinePart, np.ndarray]]:
        """Each part but the slices that may have events of some of the keys, and the places of those keys."""
        for number, places in by_part(keys, self.part_count):
            yield self._part(number), places
        if self.recent:
            yield self.recent, np.arange(len(keys))

    def _all_holders(self, keys: np.ndarray) -> Iterator[tuple[TimelinePart, np.ndarray]]:
        yield from self._holders(keys)
        for number, key in enumerate(self.slices.keys if self.slices else ()):
            if len(places := np.flatnonzero(keys == key)):
                yield self._slice(number), places

    def slice_numbers(self, keys: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """With -1 for a key that has no slices."""
        return self.slices.numbers(keys, moments[:, None])[:, 0] if self.slices else np.full(len(keys), -1)

    def totals(self, keys: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The counts of each key's events before each of its moments; and the time of its last before the first."""
        totals, latest = None, np.full(len(keys), -np.inf)
        for part, places in self._holders(keys):
            own = part.opened
            before, last = own.find(keys[places], moments.take(places, axis=0))
            found = own.totals.take(last, axis=0)
            found -= own.totals.take(before, axis=0)[:, None]
            if totals is None:
                totals = np.zeros((*moments.shape, own.totals.shape[1]), np.int64)
            totals[places if len(places) < len(keys) else slice(None)] += found  # which spares two copies
            latest[places] = np.maximum(latest[places], own.times[last[:, 0] * (last[:, 0] > before)])
        assert totals is not None
        if self.slices:
            earlier = self.slices.earlier(self.hides_held_out)
            for number, places in by_slice(self.slices.numbers(keys, moments).ravel()):
                (rows, spans), own = np.divmod(places, moments.shape[1]), self._slice(number).opened
                last = own.find(keys[rows], moments[rows, spans, None])[1][:, 0]
                totals[rows, spans] += earlier.totals[number] + own.totals.take(last, axis=0)
                rows, last = rows[spans == 0], last[spans == 0]
                latest[rows] = np.maximum(latest[rows], own.times[last].clip(min=earlier.latest[number]))
        return totals, latest

    def _chosen_in_slices(self, keys: np.ndarray, moments: np.ndarray, length: int | None) -> Iterator[_Chosen]:
        """From each moment's slice backwards, until there are enough."""
        if not self.slices:
            return
        previous = self.slices.earlier(self.hides_held_out).previous
        numbers, lacking = self.slice_numbers(keys, moments), np.full(len(keys), length or np.inf, float)
        while (numbers >= 0).any():
            for number, places in by_slice(numbers):
                own = self._slice(number).chosen_before(keys[places], moments[places], length)
                lacking[places] -= np.bincount(own.rows, minlength=len(places))
                yield own._replace(rows=places[own.rows])
            numbers = np.where((numbers >= 0) & (lacking > 0), previous[numbers], -1)

    def histories(self, keys: np.ndarray, moments: np.ndarray, length: int | None) -> Histories:
        """Each key's last chosen events before its moment."""
        found = []
        for part, places in self._holders(keys):
            own = part.chosen_before(keys[places], moments[places], length)
            found.append(own._replace(rows=places[own.rows]))
        in_slices = list(self._chosen_in_slices(keys, moments, length))
        found += in_slices
        rows, times, hashes, items = found[0]
        if len(found) > 1:
            rows, times, hashes = (np.concatenate([own[field] for own in found]) for field in range(3))
            order = np.lexsort((hashes, times, rows)) if self.recent or in_slices else np.argsort(rows, kind="stable")
            if length:
                ends = np.cumsum(np.bincount(rows, minlength=len(keys)))
                order = order[ends[rows[order]] - np.arange(len(order)) <= length]
            rows, times, items = rows[order], times[order], pa.concat_arrays([own.items for own in found]).take(order)
        return Histories(np.append(0, np.cumsum(np.bincount(rows, minlength=len(keys)))), items, times)

    def has(self, keys: np.ndarray, times: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether each of these is an event."""
        found = np.zeros(len(keys), bool)
        in_slices = by_slice(self.slice_numbers(keys, times))
        for part, places in (*self._holders(keys), *((self._slice(number), own) for number, own in in_slices)):
            found[places] |= part.has(keys[places], times[places], others[places])
        return found

    def has_folded(self, keys: np.ndarray) -> np.ndarray:
        found = np.zeros(len(keys), bool)
        for part, places in self._all_holders(keys):
            found[places] |= _is_among(keys[places], part.folded_keys)
        return found

    def lacking(self, rows: Rows) -> Rows:
        """Those of the events that it does not have yet."""
        return rows.take(np.flatnonzero(~self.has(rows.key, rows.time, rows.other)))

    def with_rows(self, rows: Rows) -> "Timeline":
        if not len(rows.key):
            return self
        return replace(self, recent=TimelinePart.of(Rows.joined([self.recent.rows(), rows]) if self.recent else rows))
