"""The rows of each split, as units of work that any mapper can run."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import numpy as np

from scarabs.data import values
from scarabs.data.histogram import Histogram
from scarabs.data.inputs import Reads, cut_into_pieces, open_sources, require_columns
from scarabs.data.known import NOTHING, Known
from scarabs.data.source import BadValue, Chunk, Piece, Source, in_column
from scarabs.errors import InputError
from scarabs.hashing import seeded
from scarabs.job import SPLITS, Job
from scarabs.machine import cores
from scarabs.settings.features import QUANTITIES

TOO_FEW_ROWS = "data.train has too few rows to hold some out. Give data.valid, or data.valid_fraction=0."
MOST_SHARES_OF_A_PIECE = 64  # each reads the piece up to its own rows
T = TypeVar("T")
R = TypeVar("R")


class Mapper(Protocol):
    def __call__(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """The results in the order of the items, computed in parallel."""


def map_in_threads(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """The mapper of a run without Ray. Arrow and NumPy release the interpreter's lock."""
    pool = ThreadPoolExecutor(cores())
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class SeededHoldout:
    """Holds out one row, chosen by the seed, from each run of 1 / `fraction` rows."""

    fraction: float
    seed: int

    def __call__(self, chunk: Chunk, first_row: int) -> np.ndarray:
        rows = first_row + np.arange(len(chunk))
        share = max(round(self.fraction * 10**6), 1)
        group = rows * share // 10**6
        start, end = (-(-edge * 10**6 // share) for edge in (group, group + 1))
        return rows == start + (seeded(group, self.seed) % (end - start).astype(np.uint64)).astype(np.int64)


@dataclass(frozen=True)
class LatestHoldout:
    """Holds out the rows from a point in time on. Rows of one instant stay together."""

    column: str
    pattern: str | None
    since: float = np.inf
    day_first: bool | None = None

    def order(self, chunk: Chunk) -> np.ndarray:
        with chunk.blame(), in_column(self.column):
            found = values.instants(
                values.time_column(chunk.table, self.column), self.pattern, np.asarray, self.day_first
            )
            if (gaps := np.isnan(found)).any():
                raise BadValue(int(np.argmax(gaps)), "data.split_by needs a value in every row. Fill it in.")
        return found

    def __call__(self, chunk: Chunk, first_row: int) -> np.ndarray:
        return self.order(chunk) >= self.since


class Sampler(Protocol):
    """Chooses the training rows to keep, by a column and their numbers in the split."""

    @property
    def column(self) -> str: ...

    def __call__(self, chunk: Chunk, first_row: int) -> np.ndarray: ...


@dataclass(frozen=True)
class Share:
    """One piece of input, and the split or splits that its rows go to."""

    split: str
    piece: Piece
    holdout: SeededHoldout | LatestHoldout | None = None
    first_row: int = 0
    sampler: Sampler | None = None
    within: range | None = None  # where several shares divide a piece: this one's rows of it

    def chunks(self, columns: Sequence[str]) -> Iterator[tuple[str, Chunk]]:
        deciding = [rule.column for rule in (self.holdout, self.sampler) if rule and hasattr(rule, "column")]
        first_row = self.first_row
        for chunk in self.piece.chunks(list(dict.fromkeys([*columns, *deciding])), skip_blank_rows=True):
            held = self.holdout(chunk, first_row) if self.holdout else np.zeros(len(chunk), bool)
            kept = ~held & self.sampler(chunk, first_row) if self.sampler else ~held
            if self.within:
                places = first_row - self.first_row + np.arange(len(chunk))
                kept, held = (
                    rows & (places >= self.within.start) & (places < self.within.stop) for rows in (kept, held)
                )
            for split, rows in (self.split, kept), ("valid", held):
                if rows.any():
                    yield split, chunk.select(rows)
            first_row += len(chunk)
            if self.within and first_row - self.first_row >= self.within.stop:
                return


def open_splits(job: Job, reads: Reads = "tables", known: Known = NOTHING) -> dict[str, list[Source]]:
    """The training files' names, order and numbers settle what the others leave open."""
    data, sources = job.data, dict[str, list[Source]]()
    named = [*data.labels, *data.features, *data.ignore, *data.columns.values(), *data.user_features]
    named += filter(None, [*data.item_features, data.weight, data.group_by, data.split_by])
    words = [name for name, feature in data.features.items() if not isinstance(feature, QUANTITIES)]
    known = replace(known, names=[*named, *known.names], not_numeric=[*known.not_numeric, *words, *data.ignore])
    for split in SPLITS:
        if (rows := getattr(data, split)) is not None:
            sources[split] = open_sources(rows, f"data.{split}", data, reads, known)
            first = sources["train"][0]
            known = replace(known, names=[*known.names, *first.columns], decimal=first.decimal or known.decimal)
    if job.data.split_by:
        require_columns(sources["train"], [job.data.split_by], "which data.split_by names")
    return sources


def divide(
    job: Job,
    sources: dict[str, list[Source]],
    mapper: Mapper,
    sampler: Sampler | None = None,
    share_rows: int | None = None,
) -> list[Share]:
    shares = []
    for split, opened in sources.items():
        pieces = cut_into_pieces(opened)
        if split != "train":
            shares += [Share(split, piece) for piece in pieces]
            continue
        holdout: SeededHoldout | LatestHoldout | None = None
        if job.data.split_by:
            holdout = _latest_rows(job, job.data.split_by, pieces, mapper)
        elif job.data.holds_out:
            holdout = SeededHoldout(job.data.valid_fraction, job.seed)
        # A row's number in the whole split decides a seeded choice, so that it does not depend on the pieces.
        is_seeded = sampler or isinstance(holdout, SeededHoldout)
        starts = accumulate(mapper(_count_rows, pieces[:-1]), initial=0) if is_seeded else [0] * len(pieces)
        shares += [Share(split, piece, holdout, start, sampler) for piece, start in zip(pieces, starts, strict=True)]
    return _smaller(shares, share_rows, mapper) if share_rows else shares


def _smaller(shares: list[Share], most_rows: int, mapper: Mapper) -> list[Share]:
    smaller = []
    for share, rows in zip(shares, mapper(_count_rows, [share.piece for share in shares]), strict=True):
        size = max(most_rows, -(-rows // MOST_SHARES_OF_A_PIECE))
        smaller += [replace(share, within=range(start, start + size)) for start in range(0, rows, size)]
    return smaller


def _count_rows(piece: Piece) -> int:
    return sum(map(len, piece.chunks(piece.source.columns[:1], skip_blank_rows=True)))


def _histogram_of_order(holdout: LatestHoldout, piece: Piece) -> Histogram:
    chunks = Share("train", piece).chunks([holdout.column])
    return sum((Histogram.of(holdout.order(chunk)) for _, chunk in chunks), Histogram())


def _day_first(column: str, pieces: list[Piece]) -> bool | None:
    """Read only as far as a date that shows its order, or a chunk without such dates."""
    for chunk in (chunk for piece in pieces for chunk in piece.chunks([column])):
        with chunk.blame(), in_column(column):
            either, day, month = values.date_orders(values.keys(values.time_column(chunk.table, column)).texts)
        if day.any() or month.any() or not either.any():
            return bool(day.any()) if either.any() else None
    return None


def _latest_rows(job: Job, column: str, pieces: list[Piece], mapper: Mapper) -> LatestHoldout:
    pattern: Any = getattr(job.data.features.get(column), "format", None)
    holdout = LatestHoldout(column, pattern, day_first=None if pattern else _day_first(column, pieces))
    order = sum(mapper(partial(_histogram_of_order, holdout), pieces), Histogram())
    if len(order.bins) < 2:
        raise InputError(f"data.split_by: every row has the same {column!r}. Name a column that orders the rows.")
    earlier = np.cumsum(order.counts)[:-1]
    first_held = 1 + int(np.argmin(np.abs(earlier - (1 - job.data.valid_fraction) * order.total)))
    return replace(holdout, since=float(order.values[first_held]))
