"""The training examples of next-item models: each user's sequence, cut into windows.

A window's steps are the model's input. An event is a target of the last step that is strictly earlier, so events of one
moment never see each other. The cuts move in each epoch, within the room that a user's last window has to spare, and
every target is in exactly one window. So an example holds all the events that its window can come to cover.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.arrays import owners_of, places_of, ranges, starts_of
from scarabs.core.hashing import seeded
from scarabs.data.cache import column_matrix, list_column, matrix_column
from scarabs.data.source import column_of


class Sequences(NamedTuple):
    """Users' items that lie end to end, each user's oldest first."""

    lengths: np.ndarray
    numbers: np.ndarray  # in the catalogue
    gaps: np.ndarray  # the time since the event before, or 0 for a user's first

    @staticmethod
    def of(lengths: np.ndarray, numbers: np.ndarray, times: np.ndarray) -> "Sequences":
        gaps = np.diff(times, prepend=0)
        gaps[starts_of(lengths)[lengths > 0]] = 0
        limits = np.finfo(np.float32)  # two moments must not become one
        return Sequences(lengths, numbers, np.where(gaps > 0, gaps.clip(limits.tiny, limits.max), 0).astype(np.float32))

    @staticmethod
    def in_table(table: pa.Table) -> "Sequences":
        items, gaps = column_of(table, "history"), column_of(table, "gaps")
        return Sequences(items.value_lengths().to_numpy(), items.flatten().to_numpy(), gaps.flatten().to_numpy())

    def columns(self) -> dict[str, pa.Array]:
        return {
            "history": list_column(self.lengths, self.numbers.astype(np.int32)),
            "gaps": list_column(self.lengths, self.gaps),
        }

    def spans(self, starts: np.ndarray, lengths: np.ndarray) -> "Sequences":
        """`starts` count over all users' events."""
        events = ranges(starts, lengths)
        return Sequences(lengths, self.numbers[events], self.gaps[events])

    def last(self, count: int) -> "Sequences":
        lengths = np.minimum(self.lengths, count)
        return self.spans(np.cumsum(self.lengths) - lengths, lengths)

    @property
    def owners(self) -> np.ndarray:
        return owners_of(self.lengths)

    def sources(self) -> np.ndarray:
        """For each event, the place in its sequence of the last strictly earlier one, or -1."""
        events, starts = np.arange(len(self.gaps)), starts_of(self.lengths)[self.owners]
        return np.maximum.accumulate(np.where(self.gaps > 0, events, starts)) - starts - 1


def windows_of(sequences: Sequences, users: np.ndarray, is_new: np.ndarray, size: int) -> tuple[pa.Table, int]:
    """The examples, and the number of their targets. Events that are not new were learnt by an earlier run."""
    sources, owners, starts = sequences.sources(), sequences.owners, starts_of(sequences.lengths)
    targets = np.flatnonzero((sources >= 0) & is_new)
    owners_of_targets, at, counts = np.unique(owners[targets], return_index=True, return_counts=True)
    first, last = sources[targets[at]], sources[targets[at + counts - 1]]
    windows = (last - first) // size + 1
    spare = windows * size - (last + 1 - first)
    lead = np.minimum(first, spare)  # the room goes first to the steps before the first source

    own = owners_of(windows)
    ends = (first - lead)[own] + (places_of(windows) + 1) * size
    play, offsets = (spare - lead)[own], starts[owners_of_targets][own]
    begins = np.maximum(ends - size - play, 0)
    # Sources rise through a sequence, so a search finds the last target that the window can reach.
    reached = np.searchsorted((starts[owners] + sources)[targets], offsets + np.minimum(ends, last[own] + 1))
    stops = np.maximum(targets[reached - 1] + 1, offsets + begins + 1)
    bounds = np.stack([ends - begins, play, targets[at][own] - offsets - begins], 1).astype(np.int32)
    columns = sequences.spans(offsets + begins, stops - offsets - begins).columns()
    keys = users[owners_of_targets][own, None].view(np.int32)
    return pa.table(columns | {"bounds": matrix_column(bounds), "user": matrix_column(keys)}), len(targets)


class Windows(NamedTuple):
    """Examples as one epoch cuts them."""

    inputs: Sequences
    targets: np.ndarray  # numbers in the catalogue
    sources: np.ndarray  # each target's step, counted over all inputs


def cut_windows(examples: pa.Table, size: int, seed: int, epoch: int) -> Windows:
    spans, (ends, play, first_target) = Sequences.in_table(examples), column_matrix(examples, "bounds").T
    draws = seeded(column_matrix(examples, "user").view(np.uint64)[:, 0], seed, epoch)
    ends = ends - (draws % (play + 1).astype(np.uint64)).astype(np.int64)
    begins, starts = np.maximum(ends - size, 0), starts_of(spans.lengths)
    sources, owners = spans.sources(), spans.owners
    is_target = (sources >= begins[owners]) & (sources < ends[owners])
    is_target &= np.arange(len(owners)) >= (starts + first_target)[owners]
    owners, steps = owners[is_target], (sources - begins[owners])[is_target]
    lengths = np.ones(len(examples), np.int64)  # a window in the midst of one moment's events has no target
    np.maximum.at(lengths, owners, steps + 1)
    inputs = spans.spans(starts + np.minimum(begins, spans.lengths - 1), lengths)
    return Windows(inputs, spans.numbers[is_target], starts_of(lengths)[owners] + steps)
