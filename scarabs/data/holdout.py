"""Which rows of `data.train` are held out for validation: the latest of a log or of each user, or seeded ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from scarabs.core.errors import InputError
from scarabs.core.hashing import seeded
from scarabs.core.job import Data, Job
from scarabs.data import values
from scarabs.data.event_time import LOG_TASKS, are_of_our_time, event_time_columns
from scarabs.data.histogram import Histogram
from scarabs.data.labels.binary import POSITIVE_WORDS
from scarabs.data.labels.targets import hashed_keys
from scarabs.data.source import BadValue, Chunk, Piece, column_of, in_column

Map = Callable[[Any, Sequence[Any]], Iterator[Any]]
MOST_HELD_OUT = 0.55  # two days of about equal size can still be split
_FEWEST_HELD_OUT = 0.1  # of the rows that were asked for


@dataclass(frozen=True)
class SeededHoldout:
    """Holds out one row, chosen by the seed, from each run of 1 / `fraction` rows."""

    fraction: float
    seed: int
    ratio: tuple[int, int] | None = None  # in place of `fraction`: so many of so many rows
    columns = ()  # that it reads

    def limited(self, most: int | None, rows: int) -> "SeededHoldout":
        """One that holds out at most so many of so many rows."""
        return replace(self, ratio=(most, rows)) if most and rows * self.fraction > most else self

    def __call__(self, chunk: Chunk, first_row: int) -> np.ndarray:
        return self.holds(first_row + np.arange(len(chunk)))

    def holds(self, rows: np.ndarray) -> np.ndarray:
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
    ticks: float | None = None  # in a second, if the first rows are dates

    @property
    def columns(self) -> Sequence[str]:
        return [self.column]

    def order(self, chunk: Chunk) -> np.ndarray:
        with chunk.blame(), in_column(self.column):
            cells = values.time_column(chunk.table, self.column, self.pattern)
            found = values.instants(cells, self.pattern, np.asarray, self.day_first)
            if not self.has_gaps and (gaps := np.isnan(found)).any():
                raise BadValue(int(np.argmax(gaps)), "data.split_by needs a value in every row. Fill it in.")
        return _in_ticks(found, self.ticks) if self.ticks else found

    def __call__(self, chunk: Chunk, first_row: int) -> np.ndarray:
        return self.order(chunk) >= self.since


def _in_ticks(moments: np.ndarray, ticks: float) -> np.ndarray:
    """Another file may count in another unit, or a spreadsheet may have saved its dates as day numbers."""
    for seconds in values.epoch_seconds(moments), values.serial_seconds(moments):
        is_other = are_of_our_time(seconds) & ~are_of_our_time(moments / ticks)
        moments = np.where(is_other, seconds * ticks, moments)
    return moments


class _Spans(NamedTuple):
    """The first and the last moment of each user, in the order of their hashes."""

    users: np.ndarray = np.zeros(0, np.uint64)
    firsts: np.ndarray = np.zeros(0)
    lasts: np.ndarray = np.zeros(0)

    def merged(self, other: "_Spans", most: int | None) -> "_Spans":
        """Of the `most` users with the lowest hashes, which are the same however the rows are cut."""
        users, firsts, lasts = map(np.concatenate, zip(self, other, strict=True))
        order = np.argsort(users, kind="stable")
        distinct, starts = np.unique(users[order], return_index=True)
        firsts, lasts = np.minimum.reduceat(firsts[order], starts), np.maximum.reduceat(lasts[order], starts)
        return _Spans(distinct[:most], firsts[:most], lasts[:most])


@dataclass(frozen=True)
class LastOfEachUser(LatestHoldout):
    """Holds out the rows of each user's last moment, if the user has an earlier one."""

    user: str = ""
    spans: _Spans = field(default=_Spans(), compare=False)

    @property
    def columns(self) -> Sequence[str]:
        return [self.column, self.user]

    def users_of(self, chunk: Chunk) -> np.ndarray:
        with chunk.blame():
            return hashed_keys(chunk.table, self.user, normalize=True)

    def __call__(self, chunk: Chunk, first_row: int) -> np.ndarray:
        users, spans = self.users_of(chunk), self.spans
        places = spans.users.searchsorted(users).clip(max=len(spans.users) - 1)
        return (spans.users[places] == users) & (self.order(chunk) >= spans.lasts[places])


def choose_holdout(job: Job, pieces: list[Piece], mapper: Map) -> SeededHoldout | LatestHoldout | None:
    data = job.data
    if not data.holds_out:
        return None
    if data.leave_one_out:
        return _last_of_each_user(job, pieces, mapper)
    if data.split_by:
        holdout = _unplaced(job, data.split_by, pieces)
        order, _ = _order_of_rows(holdout, None, pieces, mapper)
        if len(order.bins) < 2:
            raise InputError(
                f"data.split_by: every row has the same {data.split_by!r}. Name a column that orders the rows."
            )
        return replace(holdout, since=float(order.values[_first_held(order, data)]))
    if data.split_by is None and "time" in data.columns:
        latest = _latest_events(job, data.columns["time"], pieces, mapper)
        return latest or SeededHoldout(data.valid_fraction, job.seed)
    candidates = event_time_columns(job, pieces) if data.split_by is None else []
    for column in candidates:
        with suppress(InputError):  # it holds something else than times further on
            if latest := _latest_events(job, column, pieces, mapper):
                return latest
    return SeededHoldout(data.valid_fraction, job.seed)


def _last_of_each_user(job: Job, pieces: list[Piece], mapper: Map) -> LastOfEachUser:
    data, time = job.data, _unplaced(job, job.data.columns["time"], pieces)
    holdout = LastOfEachUser(
        time.column, time.pattern, day_first=time.day_first, has_gaps=True, ticks=time.ticks, user=data.columns["user"]
    )
    # Retrieval scores only positive rows, so the last one of those is held out.
    marker = data.labels[0] if data.labels and job.task == "retrieval" else None
    spans = _Spans()
    for part in mapper(partial(_spans_in, holdout, marker, data.held_out_limit), pieces):
        spans = spans.merged(part, data.held_out_limit)
    if not (have_two := spans.firsts < spans.lasts).any():
        raise InputError(
            "data.leave_one_out needs users with events at two different times, and finds none. Remove it."
        )
    return replace(holdout, spans=_Spans(*(column[have_two] for column in spans)))


def _spans_in(holdout: LastOfEachUser, marker: str | None, most: int | None, piece: Piece) -> _Spans:
    spans = _Spans()
    for chunk in piece.chunks([*holdout.columns, *filter(None, [marker])], skip_blank_rows=True):
        users, times = holdout.users_of(chunk), holdout.order(chunk)
        counts = (users != 0) & ~np.isnan(times) & (_positives(chunk, marker) if marker else True)
        spans = spans.merged(_Spans(users[counts], times[counts], times[counts]), most)
    return spans


def _positives(chunk: Chunk, label: str) -> np.ndarray:
    with chunk.blame(), in_column(label):
        found = values.keys(column_of(chunk.table, label))
    return np.isin(pc.ascii_lower(found.texts).to_numpy(zero_copy_only=False), POSITIVE_WORDS)[found.codes]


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
            if not positives or (
                job.task == "ctr" and not job.data.negatives and positives == order.counts[side].sum()
            ):
                return None
    return replace(holdout, since=float(order.values[first]), has_gaps=order.total < rows)


def _unplaced(job: Job, column: str, pieces: list[Piece]) -> LatestHoldout:
    feature = job.data.features.get(column)
    pattern, day_first = getattr(feature, "format", None), getattr(feature, "day_first", None)
    for_the_order, for_the_unit = tee(_chunks_of(column, pieces))  # so that the first rows are parsed once
    if not pattern and day_first is None:
        day_first = _day_first_of(column, for_the_order)
    holdout = LatestHoldout(column, pattern, day_first=day_first)
    return replace(holdout, ticks=_ticks_of(replace(holdout, has_gaps=True), for_the_unit))


def _chunks_of(column: str, pieces: list[Piece]) -> Iterator[Chunk]:
    return (chunk for piece in pieces for chunk in piece.chunks([column]))


def _ticks_of(holdout: LatestHoldout, chunks: Iterable[Chunk]) -> float | None:
    """How many of the first times' unit make a second. `None` if they are no dates, such as a count of steps."""
    for chunk in chunks:
        moments = holdout.order(chunk)
        if len(moments := moments[~np.isnan(moments)]):
            middle = np.median(moments, keepdims=True)
            seconds = values.epoch_seconds(middle)
            return float(np.round(middle / seconds)[0]) if are_of_our_time(seconds)[0] else None
    return None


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
        positives = _positives(chunk, label) if label else None
        order, rows = order + Histogram.of(holdout.order(chunk), positives=positives), rows + len(chunk)
    return order, rows


def day_first_in(column: str, pieces: list[Piece]) -> bool | None:
    return _day_first_of(column, _chunks_of(column, pieces))


def _day_first_of(column: str, chunks: Iterable[Chunk]) -> bool | None:
    """Read only as far as a date that shows its order, or a chunk without such dates."""
    for chunk in chunks:
        with chunk.blame(), in_column(column):
            either, day, month = values.date_orders(values.keys(values.time_column(chunk.table, column)).texts)
        if day.any() or month.any() or not either.any():
            return bool(day.any()) if either.any() else None
    return None
