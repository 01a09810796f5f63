"""How often each of a column's values occurs."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from scarabs.data.source import column_of

COUNTS = pa.schema({"value": pa.large_string(), "count": pa.int64(), "positives": pa.int64()})


@dataclass
class Counts:
    """How often each value occurs, and how often in a positive row. Sums of integers, so any order agrees.

    The counts of a sample have a further column, `weight`: how many distinct values each one stands for.
    """

    parts: list[pa.Table] = field(default_factory=list)
    merged_rows: int = -1  # the size of the first part once merged

    @staticmethod
    def of(values: pa.Array, counts: np.ndarray, positives: np.ndarray) -> "Counts":
        return Counts([pa.table([values, counts.astype(np.int64), positives.astype(np.int64)], schema=COUNTS)])

    def __add__(self, other: "Counts") -> "Counts":
        total = Counts(self.parts + other.parts, self.merged_rows)
        # Merging only when the backlog outgrows the result keeps time linear, and memory in step with the vocabulary.
        if total.held_rows > 3 * max(total.merged_rows, 1 << 17):
            total.table()
        return total

    @property
    def held_rows(self) -> int:
        """At least its length, and known without merging."""
        return sum(map(len, self.parts))

    def table(self) -> pa.Table:
        if len(self.parts) != 1 or self.merged_rows < 0:
            parts = pa.concat_tables([COUNTS.empty_table(), *self.parts])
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

    def weights(self) -> np.ndarray:
        table = self.table()
        return table["weight"].to_numpy() if "weight" in table.column_names else np.ones(len(table), np.int64)

    def distinct(self) -> int:
        """The number of values, with those that a sample leaves out."""
        return round(self.weights().sum())

    def occurrences(self) -> np.ndarray:
        """Each value's count, with those of the values that it stands for."""
        return self.counts() * self.weights()

    def where(self, keep: np.ndarray) -> "Counts":
        return Counts([self.table().filter(keep)], int(keep.sum()))
