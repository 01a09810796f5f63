"""Negative rows for a log of positives: the same user, moment and context, with an item that was not chosen then.

They are only questions to the store, and never events in it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.arrays import first_of_group, owners_of, places_of, starts_of
from scarabs.core.hashing import mix, seeded
from scarabs.data.cache import list_column
from scarabs.data.source import Chunk, replace_column
from scarabs.tables.events.index import Answers, Questions
from scarabs.tables.events.log import CHOSEN, Log, label_sides
from scarabs.tables.events.timeline import HELD_OUT, Timeline, TimelinePart

_ATTEMPTS = 32  # after which a user who chose nearly everything at once gets fewer negatives
_NEXT_NEW_ITEMS = 64


@dataclass(frozen=True)
class Negatives:
    count: int
    seed: int
    label: str


class Debuts(NamedTuple):
    """When each item was first chosen, in the order of their hashes."""

    hashes: np.ndarray
    times: np.ndarray
    names: pa.Array

    @staticmethod
    def in_part(part: TimelinePart, hides_held_out: bool) -> "Debuts":
        rows = TimelinePart(part.content).rows()  # a part of its own, which does not stay mapped
        is_seen = (rows.counts[:, CHOSEN] > 0) & ~(hides_held_out & (rows.kind == HELD_OUT))
        rows = rows.take(np.flatnonzero(is_seen))
        return Debuts(rows.other, rows.time, rows.item).earliest()

    @staticmethod
    def merged(parts: Iterable["Debuts"]) -> "Debuts":
        held: list[Debuts] = []
        for part in parts:
            held.append(part)
            if sum(len(own.hashes) for own in held[1:]) > 2 * len(held[0].hashes):  # keeps the time linear
                held = [Debuts._joined(held)]
        return Debuts._joined(held)

    @staticmethod
    def _joined(parts: Sequence["Debuts"]) -> "Debuts":
        hashes, times, names = zip(*parts, strict=True)
        return Debuts(np.concatenate(hashes), np.concatenate(times), pa.concat_arrays(names)).earliest()

    def earliest(self) -> "Debuts":
        order = np.lexsort((self.times, self.hashes))
        kept = order[first_of_group(self.hashes[order])]
        return Debuts(self.hashes[kept], self.times[kept], self.names.take(kept))


@dataclass(frozen=True)
class NegativeLookup:
    """Draws evenly from the items that had been chosen before the row's moment.

    A row whose own item is new draws from the next new items instead. Otherwise an item without a past would always be
    the positive one. For the same reason, what the user chose at other moments can be drawn: otherwise an item of the
    user's history would always be the positive one.
    """

    negatives: Negatives
    key_columns: Sequence[str]
    users: Timeline
    debuts: Debuts
    columns: Sequence[str] = ("drawn",)

    @property
    def part_count(self) -> int:
        return self.users.part_count

    @property
    def row_bytes(self) -> int:
        return 128 * self.negatives.count

    @cached_property
    def _by_time(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.debuts.times, kind="stable")
        return order, self.debuts.times[order]

    def _choices(self, questions: Questions) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the first of the items to draw from, in the order of time, and their number."""
        hashes, times = self.debuts.hashes, self._by_time[1]
        assert questions.items is not None
        own = hashes.searchsorted(questions.items).clip(max=len(hashes) - 1)
        is_old = (hashes[own] == questions.items) & (self.debuts.times[own] < questions.moments)
        old = times.searchsorted(questions.moments)
        soon = times.searchsorted(times[(old + _NEXT_NEW_ITEMS).clip(max=len(times) - 1)], "right")
        return np.where(is_old, 0, old), np.where(is_old, old, soon - old)

    def answer(self, questions: Questions) -> Answers:
        assert questions.items is not None
        count, hashes = self.negatives.count, self.debuts.hashes
        drawn = np.full(len(questions.keys) * count, -1)
        if len(hashes):
            firsts, sizes = self._choices(questions)
            # A draw depends on the event alone, and not on its file or its place there.
            seeds = mix(mix(mix(questions.keys) + questions.items) + questions.moments.view(np.uint64))
            waiting = np.flatnonzero(np.repeat(sizes > 0, count))
            for attempt in range(_ATTEMPTS):
                rows, slots = np.divmod(waiting, count)
                words = seeded(seeds[rows] + slots.astype(np.uint64), self.negatives.seed, attempt)
                items = self._by_time[0][firsts[rows] + (words % sizes[rows].astype(np.uint64)).astype(np.int64)]
                is_chosen = self.users.has(questions.keys[rows], questions.moments[rows], hashes[items])
                is_chosen |= hashes[items] == questions.items[rows]
                drawn[waiting[~is_chosen]] = items[~is_chosen]
                if not len(waiting := waiting[is_chosen]):
                    break
        lists = list_column((drawn >= 0).reshape(-1, count).sum(1), self.debuts.names.take(drawn[drawn >= 0]))
        return Answers(pa.table([lists], names=self.columns))


def with_negatives(chunk: Chunk, drawn: pa.Array, log: Log, label: str) -> Chunk:
    """Each positive row is followed by its negatives, which an error names by that row."""
    with chunk.blame():
        classes, own_items = label_sides(chunk.table, label), log.item_names(chunk.table)
    lengths = drawn.value_lengths().to_numpy()
    sizes = 1 + lengths * (classes == 1)
    rows, slots = owners_of(sizes), places_of(sizes)
    places = np.where(slots > 0, len(chunk) + starts_of(lengths)[rows] + slots - 1, rows)
    items = pa.concat_arrays([own_items, drawn.flatten()]).take(places)
    labels = pa.array(np.where(slots > 0, 0, classes[rows]), from_pandas=True).cast(pa.int8())
    table = chunk.table.take(rows)
    for name, array in (str(log.item), items), (label, labels):
        table = replace_column(table, name, array)
    return replace(chunk, table=table, rows=chunk.rows[rows])
