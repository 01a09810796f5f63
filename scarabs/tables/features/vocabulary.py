"""Counting values, and the vocabularies that give each kept value an embedding row."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scarabs.core.hashing import hash_text
from scarabs.core.storage import Place
from scarabs.data.source import column_of
from scarabs.data.values import flags, keys

UNKNOWN = 0
_MOST_IN_A_DICT = 250_000
_COUNTS = pa.schema({"value": pa.large_string(), "count": pa.int64(), "positives": pa.int64()})
# `idle_runs` counts the runs in a row, up to this model, whose training rows lacked the value.
_STORED = pa.schema({"value": pa.large_string(), "count": pa.int64(), "idle_runs": pa.int32()})


@dataclass
class Counts:
    """How often each value occurs, and how often in a positive row. Sums of integers, so any order agrees."""

    parts: list[pa.Table] = field(default_factory=list)
    merged_rows: int = -1  # the size of the first part once merged

    @staticmethod
    def of(values: pa.Array, counts: np.ndarray, positives: np.ndarray) -> "Counts":
        return Counts([pa.table([values, counts.astype(np.int64), positives.astype(np.int64)], schema=_COUNTS)])

    def __add__(self, other: "Counts") -> "Counts":
        total = Counts(self.parts + other.parts, self.merged_rows)
        # Merging only when the backlog outgrows the result keeps time linear, and memory in step with the vocabulary.
        if sum(map(len, total.parts)) > 3 * max(total.merged_rows, 1 << 17):
            total.table()
        return total

    def table(self) -> pa.Table:
        if len(self.parts) != 1 or self.merged_rows < 0:
            parts = pa.concat_tables([_COUNTS.empty_table(), *self.parts])
            distinct = parts["value"].combine_chunks().dictionary_encode()
            codes, size = distinct.indices.to_numpy(), len(distinct.dictionary)
            sums = (np.bincount(codes, parts[name].to_numpy(), size) for name in ("count", "positives"))
            self.parts, self.merged_rows = Counts.of(distinct.dictionary, *sums).parts, size
        return self.parts[0]

    def __len__(self) -> int:
        return len(self.table())

    def values(self) -> pa.Array:
        return column_of(self.table(), "value")

    def counts(self) -> np.ndarray:
        return self.table()["count"].to_numpy()

    def positives(self) -> np.ndarray:
        return self.table()["positives"].to_numpy()

    def where(self, keep: np.ndarray) -> "Counts":
        return Counts([self.table().filter(keep)], int(keep.sum()))


def _most_frequent(counts: Counts, min_count: int, most: int | None) -> pa.Table:
    table = counts.where(counts.counts() >= min_count).table()
    table = table.sort_by([("count", "descending"), ("value", "ascending")])[:most]
    return pa.table([table["value"], table["count"], np.zeros(len(table), np.int32)], schema=_STORED)


class Vocabulary:
    """Value `i` has row `i + 1`, and row 0 takes every other value."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table.cast(_STORED).combine_chunks()
        self.values = self.table["value"].combine_chunks()
        # Arrow's own lookup would rebuild its hash table on every call; sorted hashes are built once.
        hashes = hash_text(self.values)
        self._order = np.argsort(hashes).astype(np.int32)
        self._hashes = hashes[self._order]

    @staticmethod
    def fit(counts: Counts, min_count: int, max_size: int | None) -> "Vocabulary":
        """The most frequent values first, and ties by their bytes, so that the order is the data's alone."""
        return Vocabulary(_most_frequent(counts, min_count, max_size))

    def grown(
        self, counts: Counts, min_count: int, max_size: int | None, retire_after: int | None
    ) -> tuple["Vocabulary", int]:
        """With the new values after the old ones, which keep their order; and how many old ones were retired."""
        rows = self.lookup(counts.values())
        seen = np.bincount(rows, counts.counts(), self.rows)[1:].astype(np.int64)
        idle = np.where(seen > 0, 0, self.table["idle_runs"].to_numpy() + 1)
        old = pa.table([self.values, self.counts() + seen, idle], schema=_STORED)
        kept = old.filter(idle < (retire_after or np.inf))
        room = max_size and max(max_size - len(kept), 0)
        new = _most_frequent(counts.where(rows == UNKNOWN), min_count, room)
        return Vocabulary(pa.concat_tables([kept, new])), len(self.values) - len(kept)

    @property
    def rows(self) -> int:
        return len(self.values) + 1

    def counts(self) -> np.ndarray:
        return self.table["count"].to_numpy()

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

    def count_known(self, texts: list[str]) -> int:
        found = keys(pa.array(texts, pa.large_string()))
        return int(np.count_nonzero(self.lookup(found.texts)))

    def digest(self) -> str:
        in_order = np.empty_like(self._hashes)
        in_order[self._order] = self._hashes
        numbers = (in_order, self.counts(), self.table["idle_runs"].to_numpy())
        return hashlib.sha256(b"".join(array.tobytes() for array in numbers)).hexdigest()

    def save(self, place: Place) -> None:
        with place.writing() as stream:
            pq.write_table(self.table, stream, use_dictionary=False, write_page_checksum=True)

    @staticmethod
    def load(place: Place) -> "Vocabulary":
        return Vocabulary(stored_table(place))


def stored_table(place: Place) -> pa.Table:
    with place.open() as stream:
        try:
            return pq.ParquetFile(stream, page_checksum_verification=True).read()
        except (OSError, pa.ArrowException):  # whose message does not name the file
            raise ValueError(f"{place} cannot be read") from None
