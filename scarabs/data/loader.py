"""One worker's batches, sliced from windows that are read ahead in a thread."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from scarabs.core.hashing import shuffled
from scarabs.data.cache import Split
from scarabs.data.order import Order, cut

Lengths = Callable[[pa.Table], np.ndarray]
# Rows are sorted within so many batches. With more, the same rows would meet in every epoch.
BATCHES_GROUPED = 32
_EVALUATION_WINDOW = 1 << 17


@dataclass(frozen=True)
class Examples:
    table: pa.Table
    rows: np.ndarray  # their numbers in the split
    # A worker with no share of a small batch must still join the step. It gets a dummy that counts for nothing.
    is_dummy: bool = False
    # For a loss that compares examples: the step's batch over all workers, and where these start in it.
    whole: "Examples | None" = None
    start: int = 0
    # In which they are trained on, for noise that must be the same on every worker.
    step: int = 0
    epoch: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def cut(self, size: int) -> list["Examples"]:
        """Nearly equal parts of at most `size` examples."""
        edges = cut(len(self), -(-len(self) // size))
        return [self.slice(start, end) for start, end in pairwise(edges)]

    def with_column(self, name: str, column: pa.Array) -> "Examples":
        return replace(self, table=self.table.append_column(name, column))

    def slice(self, start: int, end: int) -> "Examples":
        return replace(
            self, table=self.table.slice(start, end - start), rows=self.rows[start:end], start=self.start + start
        )


def training_batches(split: Split, order: Order, step: int, rank: int, workers: int) -> Generator[Examples, None, None]:
    """This worker's share of every batch from `step` on, without end."""

    def read_window(first: int) -> list[Examples]:
        batches = order.window(first)
        shares = [batch[len(batch) * rank // workers : len(batch) * (rank + 1) // workers] for batch in batches]
        taken = [share if len(share) else batch[:1] for share, batch in zip(shares, batches, strict=True)]
        table, starts = split.take(np.concatenate(taken)), np.cumsum([0, *map(len, taken)])
        return [
            Examples(table.slice(start, len(rows)), rows, is_dummy=not len(share))
            for start, rows, share in zip(starts, taken, shares, strict=False)
        ]

    return _read_ahead(read_window, order, step)


def _read_ahead(
    read_window: Callable[[int], list[Examples]], order: Order, step: int
) -> Generator[Examples, None, None]:
    with ThreadPoolExecutor(1) as pool:
        window = pool.submit(read_window, step)
        while True:
            batches, step = window.result(), order.window_end(step)
            window = pool.submit(read_window, step)
            yield from batches


def _grouped_window(split: Split, order: Order, lengths: Lengths, step: int) -> list[Examples]:
    """The window's rows are dealt again, so that each batch holds similar lengths. A short last batch stays last."""
    first = order.window_start(step)
    rows, size = np.concatenate(order.window(first)), order.batch_size
    table, full = split.take(rows), len(rows) // size * size
    dealt = np.lexsort((lengths(table)[:full], np.arange(full) // (BATCHES_GROUPED * size))).reshape(-1, size)
    places = np.append(dealt[shuffled(len(dealt), order.seed, first)], np.arange(full, len(rows)))
    window = Examples(table.take(places), rows[places])
    return [replace(window.slice(at, at + size), start=0) for at in range((step - first) * size, len(rows), size)]


def shares_of_whole_batches(
    split: Split, order: Order, step: int, rank: int, workers: int, lengths: Lengths | None = None
) -> Generator[Examples, None, None]:
    """The same shares, each with the whole of its batch. Reading the rest costs what receiving it would."""
    if lengths:
        batches = _read_ahead(partial(_grouped_window, split, order, lengths), order, step)
    else:
        batches = training_batches(split, order, step, 0, 1)
    with closing(batches):
        for batch in batches:
            start, end = cut(len(batch), workers)[rank : rank + 2].tolist()
            share = batch.slice(start, end) if end > start else batch.slice(0, 1)
            yield replace(share, is_dummy=end == start, whole=batch)


def evaluation_batches(
    split: Split, size: int, rank: int, workers: int, window: int = _EVALUATION_WINDOW
) -> Iterator[Examples]:
    """This worker's run of the rows, in order. Together the workers see each row once."""
    start, end = cut(len(split), workers)[rank : rank + 2]
    window = min(window, _EVALUATION_WINDOW)
    for first in range(start, end, window):
        rows = np.arange(first, min(first + window, end))
        yield from Examples(split.take(rows), rows).cut(size)
