"""A bounded summary of numbers that comes out the same however they were divided and merged."""

from dataclasses import dataclass, field

import numpy as np

MOST_BINS = 4096
_SIGN = np.uint64(1 << 63)


def _sortable(numbers: np.ndarray) -> np.ndarray:
    """Doubles as unsigned integers in the same order."""
    bits = (numbers.astype(np.float64) + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


@dataclass(frozen=True)
class Histogram:
    """Exact counts of numbers with their last `shift` bits dropped.

    `shift` is the least that leaves at most `MOST_BINS` bins. A part never needs a larger one than the whole,
    and coarser bins hold finer ones whole, so the order of merging cannot matter.
    """

    bins: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0))
    positives: np.ndarray = field(default_factory=lambda: np.zeros(0))
    shift: int = 0

    @staticmethod
    def of(numbers: np.ndarray, counts: np.ndarray | None = None, positives: np.ndarray | None = None) -> "Histogram":
        present = ~np.isnan(numbers)
        counts = np.ones(len(numbers)) if counts is None else counts
        positives = np.zeros(len(numbers)) if positives is None else positives
        return _coarsened(_sortable(numbers[present]), counts[present], positives[present], 0)

    def __add__(self, other: "Histogram") -> "Histogram":
        shift = max(self.shift, other.shift)
        bins = np.concatenate([part.bins >> np.uint64(shift - part.shift) for part in (self, other)])
        counts = np.concatenate([self.counts, other.counts])
        return _coarsened(bins, counts, np.concatenate([self.positives, other.positives]), shift)

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    @property
    def values(self) -> np.ndarray:
        """The least number that each bin can hold."""
        keys = self.bins << np.uint64(self.shift)
        return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """For each share, the bin that holds the number with that share of all numbers below it."""
        found = np.searchsorted(np.cumsum(self.counts), shares * self.total, side="right")
        return np.minimum(found, len(self.bins) - 1)


def _coarsened(bins: np.ndarray, counts: np.ndarray, positives: np.ndarray, shift: int) -> Histogram:
    if not len(bins):
        return Histogram()
    order = np.argsort(bins)
    bins = bins[order]
    # Two neighbours share a bin once every bit in which they differ is dropped.
    differences = bins[1:] ^ bins[:-1]
    more = 0
    if np.count_nonzero(differences) >= MOST_BINS:
        more = int(np.partition(differences, -MOST_BINS)[-MOST_BINS]).bit_length()
    starts = np.flatnonzero(np.concatenate([[True], differences >> np.uint64(more) != 0]))
    counts, positives = (np.add.reduceat(part[order].astype(np.float64), starts) for part in (counts, positives))
    return Histogram(bins[starts] >> np.uint64(more), counts, positives, shift + more)
