"""The rows of each split, as units of work that any mapper can run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, groupby
from typing import Any, Protocol, TypeVar

import numpy as np

from scarabs.core.job import SPLITS, Data, Job
from scarabs.core.machine import cores
from scarabs.core.settings.features import QUANTITIES
from scarabs.core.storage import Place
from scarabs.data.holdout import LatestHoldout, SeededHoldout, choose_holdout
from scarabs.data.inputs import Reads, cut_into_pieces, open_sources, require_columns
from scarabs.data.known import NO_KNOWN_COLUMNS, KnownColumns
from scarabs.data.rereading import parsed_once
from scarabs.data.small_files import runs_of
from scarabs.data.source import Chunk, Piece, Source

TOO_FEW_ROWS = "data.train has too few rows to hold some out. Give data.valid, or data.valid_fraction=0."
MOST_SHARES_OF_A_PIECE = 64  # each reads the piece up to its own rows
T = TypeVar("T")
R = TypeVar("R")


class Mapper(Protocol):
    def __call__(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """The results in the order of the items, computed in parallel."""


def map_in_threads(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """The mapper of a run without Ray. Arrow and NumPy release the interpreter's lock."""
    with ThreadPoolExecutor(cores()) as pool:
        yield from pool.map(function, items)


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
    learns_held_out: bool = False  # whether the held-out rows are training rows as well
    scratch: Place | None = None  # a folder that all workers see, for what is too large to hand to the driver
    events: Any = None  # the store that its rows are looked up in, if the job has one

    def chunks(self, columns: Sequence[str], counted: Counter[str] | None = None) -> Iterator[tuple[str, Chunk]]:
        """`counted` gains the rows that were `read`, and those that the sampler has `left out`."""
        deciding = [*(self.holdout.columns if self.holdout else ()), *([self.sampler.column] if self.sampler else ())]
        first_row = self.first_row
        for chunk in self.piece.chunks(list(dict.fromkeys([*columns, *deciding])), skip_blank_rows=True):
            own = np.ones(len(chunk), bool)
            if self.within:
                places = first_row - self.first_row + np.arange(len(chunk))
                own = (places >= self.within.start) & (places < self.within.stop)
            held = own & self.holdout(chunk, first_row) if self.holdout else np.zeros(len(chunk), bool)
            offered = own if self.learns_held_out else own & ~held
            kept = offered & self.sampler(chunk, first_row) if self.sampler else offered
            if counted is not None:
                counted.update({"read": int(own.sum()), "left out": int((offered & ~kept).sum())})
            for split, rows in (self.split, kept), ("valid", held):
                if rows.any():
                    yield split, chunk.select(rows)
            first_row += len(chunk)
            if self.within and first_row - self.first_row >= self.within.stop:
                return


Numbered = tuple[int, Share]


def numbered_runs(shares: Sequence[Share]) -> list[list[Numbered]]:
    """The shares in their order, with many small files of one split together."""
    runs = []
    for _, group in groupby(enumerate(shares), lambda numbered: numbered[1].split):
        own = list(group)
        runs += [own[run.start : run.stop] for run in runs_of([share.piece for _, share in own])]
    return runs


def _map_in_runs(mapper: Mapper, function: Callable[[Piece], R], pieces: Sequence[Piece]) -> Iterator[R]:
    runs = [pieces[run.start : run.stop] for run in runs_of(pieces)]
    return chain.from_iterable(mapper(partial(_map_here, function), runs))


def _map_here(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return list(map(function, items))


def open_split(job: Job, split: str, reads: Reads, known: KnownColumns, first: Source | None) -> list[Source]:
    """The names, order and numbers of the `first` training file settle what the other splits leave open."""
    data = job.data
    named = [*data.labels, *data.features, *data.ignore, *data.columns.values(), *data.user_features]
    named += filter(None, [*data.item_features, data.weight, data.group_by, data.split_by or None])
    named += [key for join in data.join for key in join.keys]
    words = [name for name, feature in data.features.items() if not isinstance(feature, QUANTITIES)]
    known = replace(known, names=[*named, *known.names], not_numeric=[*known.not_numeric, *words, *data.ignore])
    if first:
        known = replace(known, names=[*known.names, *first.columns], decimal=first.decimal or known.decimal)
    return open_sources(getattr(data, split), f"data.{split}", data, reads, known)


def open_splits(job: Job, reads: Reads = "tables", known: KnownColumns = NO_KNOWN_COLUMNS) -> dict[str, list[Source]]:
    sources = {"train": open_split(job, "train", reads, known, None)}
    for split in SPLITS[1:]:
        if getattr(job.data, split) is not None:
            sources[split] = open_split(job, split, reads, known, sources["train"][0])
    if job.data.split_by:
        require_columns(sources["train"], [job.data.split_by], "which data.split_by names")
    return sources


def divide(
    job: Job,
    sources: dict[str, list[Source]],
    mapper: Mapper,
    sampler: Sampler | None = None,
    share_rows: int | None = None,
    learns_held_out: bool = False,
    scratch: Place | None = None,
    parses_once: bool = False,
) -> list[Share]:
    shares, each = [], partial(_map_in_runs, mapper)
    for split, opened in sources.items():
        pieces = cut_into_pieces(opened)
        if split != "train":
            shares += [Share(split, piece, scratch=scratch) for piece in pieces]
            continue
        pieces = parsed_once(pieces, scratch / "parsed") if scratch and parses_once else pieces
        holdout = choose_holdout(job, pieces, each)
        # A row's number in the whole split decides a seeded choice, so that it does not depend on the pieces.
        starts = [0] * len(pieces)
        if isinstance(holdout, SeededHoldout) and _may_reach_the_limit(job.data, opened):
            counts = each(Piece.count_rows, pieces) if pieces[1:] else [pieces[0].count_rows()]
            *starts, rows = accumulate(counts, initial=0)
            holdout = holdout.limited(job.data.held_out_limit, rows)
        elif sampler or isinstance(holdout, SeededHoldout):
            starts = list(accumulate(each(Piece.count_rows, pieces[:-1]), initial=0))
        shares += [
            Share(split, piece, holdout, start, sampler, learns_held_out=learns_held_out, scratch=scratch)
            for piece, start in zip(pieces, starts, strict=True)
        ]
    return _smaller(shares, share_rows, mapper) if share_rows else shares


def _may_reach_the_limit(data: Data, sources: Sequence[Source]) -> bool:
    """A small job is spared the pass that counts all of its rows."""
    if data.max_valid_rows or not data.held_out_limit:
        return bool(data.max_valid_rows)
    return sum(source.most_rows() for source in sources) * data.valid_fraction > data.held_out_limit


def _smaller(shares: list[Share], most_rows: int, mapper: Mapper) -> list[Share]:
    smaller = []
    for share, rows in zip(shares, mapper(Piece.count_rows, [share.piece for share in shares]), strict=True):
        size = max(most_rows, -(-rows // MOST_SHARES_OF_A_PIECE))
        smaller += [replace(share, within=range(start, start + size)) for start in range(0, rows, size)]
    return smaller
