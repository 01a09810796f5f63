"""Finding rows by key and time. Keys are hashes, which are divided evenly among parts and sorted within each."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.arrays import first_of_group
from scarabs.core.hashing import mix
from scarabs.data import shuffle, values
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.labels.targets import hashed_keys
from scarabs.data.source import column_of, replace_column
from scarabs.data.splits import Mapper

PART_ROWS = 1 << 19  # about what a task holds at once
TASK_BYTES = 256 << 20  # of the answers that it works out at once, by `Lookup.row_bytes`
NO_KEY = 0  # the hash of a missing value, which matches nothing


class Questions(NamedTuple):
    keys: np.ndarray
    moments: np.ndarray
    items: np.ndarray | None = None  # the hash of each row's item, where the answer depends on it


class Answers(NamedTuple):
    table: pa.Table  # a row for each question
    unmatched: np.ndarray = np.zeros(0, np.int64)  # the places of those whose key a side table lacks


class Lookup(Protocol):
    """Columns that follow from a row's key and moment. Training, scoring and serving all get them from `answer`."""

    @property
    def key_columns(self) -> Sequence[str]: ...

    @property
    def columns(self) -> Sequence[str]: ...

    @property
    def part_count(self) -> int: ...

    @property
    def row_bytes(self) -> int:
        """Roughly, of an answer."""

    def answer(self, questions: Questions) -> Answers: ...


def plain_ids(table: pa.Table, name: str) -> pa.Array:
    """Where a file has decimal commas, its `7,0` is another file's `7.0`."""
    ids = column_of(table, name)
    if values.decimal_mark(table, name) != "," or not values.is_text(ids.type):
        return ids
    return pc.replace_substring_regex(ids, r"^\s*(-?\d+),0+\s*$", r"\1")


def with_plain_ids(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    for name in columns:
        if name in table.column_names and values.decimal_mark(table, name) == ",":
            table = replace_column(table, name, plain_ids(table, name))
    return table


def keys_of(table: pa.Table, columns: Sequence[str]) -> np.ndarray:
    """Values match as categories do. A key of several columns is missing if one of them is."""
    table = with_plain_ids(table, columns)
    keys = hashed_keys(table, columns[0], normalize=True)
    for column in columns[1:]:
        more = hashed_keys(table, column, normalize=True)
        keys = np.where((keys == NO_KEY) | (more == NO_KEY), np.uint64(NO_KEY), mix(keys) + more)
    return keys


def by_part(keys: np.ndarray, parts: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each part that some of the keys belong to, and the places of those."""
    if parts == 1 or not len(keys):
        yield 0, np.arange(len(keys))
        return
    numbers = np.searchsorted(shuffle.hash_edges(parts), keys, side="right")
    order = np.argsort(numbers, kind="stable")
    ends = np.cumsum(np.bincount(numbers, minlength=parts)).tolist()
    for part, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > start:
            yield part, order[start:end]


def ranges_of(spills: Sequence[shuffle.Spill], parts: int, mapper: Mapper) -> list[shuffle.Range]:
    """The spilled rows of each part."""
    return shuffle.ranges_between(shuffle.consolidated(spills, mapper), shuffle.hash_edges(parts))


def gathered(part: shuffle.Range, schema: pa.Schema) -> pa.Table:
    return pa.concat_tables([schema.empty_table(), *part.tables()])


def order_by(keys: np.ndarray, times: np.ndarray, *tie_breakers: np.ndarray) -> np.ndarray:
    """Several times as fast as `np.lexsort`, which is left to order the ties."""
    key_ranks, time_ranks = (np.unique(column, return_inverse=True)[1] for column in (keys, times))
    ranks = key_ranks * len(keys) + time_ranks
    order = np.argsort(ranks)
    if tie_breakers:
        is_repeat = ~first_of_group(ranks[order])
        is_tied = is_repeat | np.roll(is_repeat, -1)
        tied = order[is_tied]
        order[is_tied] = tied[np.lexsort([column[tied] for column in (*reversed(tie_breakers), ranks)])]
    return order


def index_columns(keys: np.ndarray, times: np.ndarray) -> dict[str, pa.Array]:
    """For rows that are sorted by key and time. An empty row comes before them, so that every key has a row before."""
    before = np.maximum.accumulate(np.where(first_of_group(keys), np.arange(len(keys)), 0))
    order = np.stack([np.append(0.0, before), np.append(-np.inf, times)], axis=1)
    return {"key": pa.array(np.append(np.uint64(NO_KEY), keys)), "order": matrix_column(order)}


class Index:
    """NumPy orders complex numbers by their real part first, so one binary search finds a key's place and a time."""

    def __init__(self, table: pa.Table) -> None:
        self.keys = table["key"].to_numpy()
        self.order = column_matrix(table, "order").view(np.complex128)[:, 0]
        self.times = self.order.imag

    def find(
        self, keys: np.ndarray, moments: np.ndarray, side: Literal["left", "right"] = "left"
    ) -> tuple[np.ndarray, np.ndarray]:
        """The row before each key's first; and its last row before each of its moments, or else the former again.

        `moments` has a row for each key. With the side `right`, a row at the moment counts as before it.
        """
        last = self.keys.searchsorted(keys, "right") - 1
        is_known = (self.keys[last] == keys) & (last > 0)
        before = np.where(is_known, self.order.real[last], 0.0)
        wanted = np.empty(moments.shape, np.complex128)
        wanted.real, wanted.imag = before[:, None], moments
        return before.astype(np.int64), (self.order.searchsorted(wanted, side) - 1) * is_known[:, None]
