"""The vocabularies that give each kept value an embedding row."""

import hashlib
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scarabs.core.hashing import hash_text
from scarabs.core.storage import Place
from scarabs.data.values import flags
from scarabs.tables.features.counts import Counts

UNKNOWN = 0
_MOST_IN_A_DICT = 250_000
# `idle_runs` counts the runs in a row, up to this model, whose training rows lacked the value.
STORED = pa.schema({"value": pa.large_string(), "count": pa.int64(), "idle_runs": pa.int32()})


def most_frequent(counts: Counts, min_count: int, most: int | None) -> pa.Table:
    """The most frequent values first, and ties by their bytes, so that the order is the data's alone."""
    table = counts.where(counts.counts() >= min_count).table()
    table = table.sort_by([("count", "descending"), ("value", "ascending")])[:most]
    return pa.table([table["value"], table["count"], np.zeros(len(table), np.int32)], schema=STORED)


def aged(known: pa.Table, seen: np.ndarray, retire_after: int | None) -> pa.Table:
    """Known values after a run that has `seen` each so often, without those that it retires."""
    idle = np.where(seen > 0, 0, known["idle_runs"].to_numpy() + 1)
    table = pa.table([known["value"], known["count"].to_numpy() + seen, idle], schema=STORED)
    return table.filter(idle < (retire_after or np.inf))


class Vocabulary:
    """Value `i` has row `i + 1`, and row 0 takes every other value."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table.cast(STORED).combine_chunks()
        self.values = self.table["value"].combine_chunks()
        # Arrow's own lookup would rebuild its hash table on every call; sorted hashes are built once.
        hashes = hash_text(self.values)
        self._order = np.argsort(hashes).astype(np.int32)
        self._hashes = hashes[self._order]

    @staticmethod
    def fit(counts: Counts, min_count: int, max_size: int | None) -> "Vocabulary":
        return Vocabulary(most_frequent(counts, min_count, max_size))

    def grown(
        self, counts: Counts, min_count: int, max_size: int | None, retire_after: int | None
    ) -> tuple["Vocabulary", int]:
        """With the new values after the old ones, which keep their order; and how many old ones were retired."""
        rows = self.lookup(counts.values())
        seen = np.bincount(rows, counts.counts(), self.rows)[1:].astype(np.int64)
        kept = aged(self.table, seen, retire_after)
        room = max_size and max(max_size - len(kept), 0)
        new = most_frequent(counts.where(rows == UNKNOWN), min_count, room)
        return Vocabulary(pa.concat_tables([kept, new])), len(self.values) - len(kept)

    @property
    def rows(self) -> int:
        return len(self.values) + 1

    def counts(self) -> np.ndarray:
        return self.table["count"].to_numpy()

    def parts(self, column: str) -> Iterator[pa.Array]:
        """A column of `STORED` in the order of the rows, in pieces that fit in memory."""
        yield from self.table[column].chunks

    def lookup(self, texts: pa.Array) -> np.ndarray:
        rows = np.full(len(texts), UNKNOWN, np.int32)
        if not len(self.values):
            return rows
        hashes = hash_text(texts)
        order = np.argsort(hashes)  # searching in order stays in the processor's cache
        at = np.minimum(np.searchsorted(self._hashes, hashes[order]), len(self.values) - 1)
        hit = self._hashes[at] == hashes[order]
        rows[order[hit]] = self._order[at[hit]] + 1
        found = np.flatnonzero(rows)
        collided = found[~flags(pc.equal(self.values.take(rows[found] - 1), texts.take(found)))]
        if len(collided):
            rows[collided] = pc.index_in(texts.take(collided), self.values).fill_null(-1).to_numpy() + 1
        return rows

    def lookup_few(self, texts: list[str]) -> np.ndarray:
        if len(self.values) > _MOST_IN_A_DICT:
            return self.lookup(pa.array(texts, pa.large_string()))
        return np.array([self._rows.get(text, UNKNOWN) for text in texts], np.int32)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {text: row for row, text in enumerate(self.values.to_pylist(), 1)}

    def digest(self) -> str:
        in_order = np.empty_like(self._hashes)
        in_order[self._order] = self._hashes
        numbers = (in_order, self.counts(), self.table["idle_runs"].to_numpy())
        return hashlib.sha256(b"".join(array.tobytes() for array in numbers)).hexdigest()

    def save(self, place: Place) -> None:
        store_table(place, self.table)

    @staticmethod
    def load(place: Place) -> "Vocabulary":
        return Vocabulary(stored_table(place))


def store_table(place: Place, table: pa.Table) -> None:
    with place.writing() as stream:
        pq.write_table(table, stream, use_dictionary=False, write_page_checksum=True)


def stored_table(place: Place, columns: list[str] | None = None) -> pa.Table:
    with place.open() as stream:
        try:
            return pq.ParquetFile(stream, page_checksum_verification=True).read(columns, use_threads=False)
        except (OSError, pa.ArrowException):  # whose message does not name the file
            raise ValueError(f"{place} cannot be read") from None
