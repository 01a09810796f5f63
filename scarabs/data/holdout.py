"""Which rows of `data.train` are held out for validation: the latest of a log, or seeded ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from scarabs.core.errors import InputError
from scarabs.core.hashing import seeded
from scarabs.core.job import Data, Job
from scarabs.data import values
from scarabs.data.event_time import LOG_TASKS, event_time_columns
from scarabs.data.histogram import Histogram
from scarabs.data.source import BadValue, Chunk, Piece, column_of, in_column

Map = Callable[[Any, Sequence[Any]], Iterator[Any]]
MOST_HELD_OUT = 0.55  # two days of about equal size can still be split
_FEWEST_HELD_OUT = 0.1  # of the rows that were asked for
_POSITIVE = ["1", "+1", "true", "yes"]


@dataclass(frozen=True)
class SeededHoldout:
    """Holds out one row, chosen by the seed, from each run of 1 / `fraction` rows."""

    fraction: float
    seed: int
    ratio: tuple[int, int] | None = None  # in place of `fraction`: so many of so many rows

    def limited(self, most: int | None, rows: int) -> "SeededHoldout":
        """One that holds out at most so many of so many rows."""
        return replace(self, ratio=(most, rows)) if most and rows * self.fraction > most else self

    def __call__(self, chunk: Chunk, first_row: int) -> np.ndarray:
        rows = first_row + np.arange(len(chunk))
        share, whole = self.ratio or (max(round(self.fraction * 10**6), 1), 10**6)
        group = rows * share // whole
        start, end = (-(-edge * whole // share) for edge in (group, group + 1))
        return rows == start + (seeded(group, self.seed) % (end - start).astype(np.uint64)).astype(np.int64)


@dataclass(frozen=True)
class LatestHoldout:
    """Holds out the rows from a point in time on. Rows of one instant stay together."""

    column: str
    pattern: str | None
    since: float = np.inf
    day_first: bool | None = None
    has_gaps: bool = False  # rows without a time, which are trained on

    def order(self, chunk: Chunk) -> np.ndarray:
        with chunk.blame(), in_column(self.column):
            found = values.instants(
                values.time_column(chunk.table, self.column), self.pattern, np.asarray, self.day_first
            )
            if not self.has_gaps and (gaps := np.isnan(found)).any():
                raise BadValue(int(np.argmax(gaps)), "data.split_by needs a value in every row. Fill it in.")
        return found

    def __call__(self, chunk: Chunk, first_row: int) -> np.ndarray:
        return self.order(chunk) >= self.since


def choose_holdout(job: Job, pieces: list[Piece], mapper: Map) -> SeededHoldout | LatestHoldout | None:
    data = job.data
    if not data.holds_out:
        return None
    if data.split_by:
        holdout = _unplaced(job, data.split_by, pieces)
        order, _ = _order_of_rows(holdout, None, pieces, mapper)
        if len(order.bins) < 2:
            raise InputError(
                f"data.split_by: every row has the same {data.split_by!r}. Name a column that orders the rows."
            )
        return replace(holdout, since=float(order.values[_first_held(order, data)]))
    candidates = event_time_columns(job, pieces) if data.split_by is None else []
    for column in candidates:
        with suppress(InputError):  # it holds something else than times further on
            if latest := _latest_events(job, column, pieces, mapper):
                return latest
    return SeededHoldout(data.valid_fraction, job.seed)


def _held_fraction(data: Data, rows: int) -> float:
    return min(data.valid_fraction, data.held_out_limit / max(rows, 1)) if data.held_out_limit else data.valid_fraction


def _latest_events(job: Job, column: str, pieces: list[Piece], mapper: Map) -> LatestHoldout | None:
    """`None` where the latest rows could not validate a model of the earlier ones."""
    holdout = replace(_unplaced(job, column, pieces), has_gaps=True)
    label = job.data.labels[0] if job.data.labels and job.task in LOG_TASKS else None
    order, rows = _order_of_rows(holdout, label, pieces, mapper)
    if len(order.bins) < 2 or order.total < rows / 2:
        return None
    first = _first_held(order, job.data)
    held = order.counts[first:].sum()
    if not _held_fraction(job.data, rows) * _FEWEST_HELD_OUT <= held / rows <= MOST_HELD_OUT:
        return None
    if label and order.positives.any():
        # A trained model needs no class of the earlier rows, and must be told apart from one that they have ruined.
        sides = [slice(first, None)] if job.starts_from_folder else [slice(first), slice(first, None)]
        for side in sides:
            positives = order.positives[side].sum()
            if not positives or (job.task == "ctr" and positives == order.counts[side].sum()):
                return None
    return replace(holdout, since=float(order.values[first]), has_gaps=order.total < rows)


def _unplaced(job: Job, column: str, pieces: list[Piece]) -> LatestHoldout:
    feature = job.data.features.get(column)
    pattern, day_first = getattr(feature, "format", None), getattr(feature, "day_first", None)
    if not pattern and day_first is None:
        day_first = _day_first(column, pieces)
    return LatestHoldout(column, pattern, day_first=day_first)


def _first_held(order: Histogram, data: Data) -> int:
    earlier, fraction = np.cumsum(order.counts)[:-1], _held_fraction(data, order.total)
    unlimited, limited = (
        1 + int(np.argmin(np.abs(earlier - (1 - own) * order.total))) for own in (data.valid_fraction, fraction)
    )
    # A few stray rows after the last whole day may be nearer to the limit than that day is.
    enough = int(np.count_nonzero(order.total - earlier >= _FEWEST_HELD_OUT * fraction * order.total))
    return max(unlimited, min(limited, enough))


def _order_of_rows(
    holdout: LatestHoldout, label: str | None, pieces: list[Piece], mapper: Map
) -> tuple[Histogram, int]:
    """How many rows, and how many positive ones, each stretch of time has; and the number of all rows."""
    order, rows = Histogram(), 0
    for part, count in mapper(partial(_order_of_piece, holdout, label), pieces):
        order, rows = order + part, rows + count
    return order, rows


def _order_of_piece(holdout: LatestHoldout, label: str | None, piece: Piece) -> tuple[Histogram, int]:
    order, rows = Histogram(), 0
    for chunk in piece.chunks([holdout.column, label] if label else [holdout.column], skip_blank_rows=True):
        positives = None
        if label:
            with chunk.blame(), in_column(label):
                found = values.keys(column_of(chunk.table, label))
            positives = np.isin(pc.ascii_lower(found.texts).to_numpy(zero_copy_only=False), _POSITIVE)[found.codes]
        order, rows = order + Histogram.of(holdout.order(chunk), positives=positives), rows + len(chunk)
    return order, rows


def _day_first(column: str, pieces: list[Piece]) -> bool | None:
    """Read only as far as a date that shows its order, or a chunk without such dates."""
    for chunk in (chunk for piece in pieces for chunk in piece.chunks([column])):
        with chunk.blame(), in_column(column):
            either, day, month = values.date_orders(values.keys(values.time_column(chunk.table, column)).texts)
        if day.any() or month.any() or not either.any():
            return bool(day.any()) if either.any() else None
    return None
