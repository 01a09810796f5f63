"""From the histogram of a quantity to its buckets, its rank and its magnitude."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from scarabs.data.histogram import Histogram

KNOTS = 64
LARGEST = float(np.finfo(np.float32).max)
# In deviations. Under a long tail they are widened to keep to this, or a few rows would sway the whole model.
_MOST_MAGNITUDE = 4.0
_DETACHED = 10.0  # how many times further from the median than the number before it an outlier lies


def single(numbers: np.ndarray) -> np.ndarray:
    """In single precision, so that a float32 column and its text in a CSV file fall on one side of every edge."""
    return np.clip(numbers, -LARGEST, LARGEST).astype(np.float32).astype(np.float64)


def needs_double(histogram: Histogram) -> bool:
    """Whether single precision would make one number of several, as of seconds since 1970 or of latitudes."""
    numbers = histogram.values
    merged = histogram.counts[1:][np.diff(single(numbers)) == 0].sum()
    return bool(merged > 0.01 * histogram.total or (np.abs(numbers) > 2**24).any())


def in_single(histogram: Histogram) -> Histogram:
    return Histogram.of(single(histogram.values), histogram.counts, histogram.positives)


def bucket_edges(histogram: Histogram, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The last number of each bucket and the first of the next. A value that fills a bucket gets one to itself."""
    starts = np.arange(1, len(histogram.bins))
    if len(histogram.bins) > bins:
        starts = histogram.quantiles(np.arange(1, bins) / bins)
        heavy = starts[histogram.counts[starts] >= histogram.total / bins]
        starts = np.union1d(starts, heavy + 1)
        starts = starts[(starts > 0) & (starts < len(histogram.bins))]
    return histogram.values[starts - 1], histogram.values[starts]


def fit_buckets(histogram: Histogram, bins: int) -> dict[str, Any]:
    if not needs_double(histogram):
        return {"edges": bucket_edges(in_single(histogram), bins)[1].tolist()}
    # Between the numbers, so that rounding one of them in a file moves it across no edge.
    below, above = bucket_edges(histogram, bins)
    return {"edges": (above if histogram.shift else below / 2 + above / 2).tolist(), "double": True}


def fit_ranks(histogram: Histogram) -> dict[str, Any]:
    """Ranks are scaled to unit variance."""
    if not histogram.total:
        return {"knots": [0.0], "ranks": [0.0]}
    knots = np.unique(histogram.quantiles(np.linspace(0, 1, KNOTS + 1)))
    shares = (np.cumsum(histogram.counts) - histogram.counts / 2) / histogram.total
    return {"knots": histogram.values[knots].tolist(), "ranks": ((shares[knots] - 0.5) * 12**0.5).tolist()}


def _reach(distances: np.ndarray, counts: np.ndarray) -> float:
    """How far a tail goes before its outliers, such as 999999 for "unknown". `distances` rise from the median."""
    if not len(distances):
        return 0.0
    within = np.cumsum(counts)
    is_last = (distances[1:] > _DETACHED * distances[:-1]) & (within[:-1] > 2 / 3 * within[-1])
    return float(distances[np.argmax(is_last) if is_last.any() else -1])


def fit_magnitude(histogram: Histogram) -> dict[str, float]:
    """A number is clipped to `low` and `high`, and then standardised."""
    if not histogram.total:
        return {"low": 0.0, "high": 0.0, "mean": 0.0, "deviation": 1.0}
    numbers, counts = histogram.values, histogram.counts
    first, middle, last = histogram.quantiles(np.array([0.01, 0.5, 0.99]))
    median = numbers[middle]
    low = median - _reach(median - numbers[:middle][::-1], counts[:middle][::-1])
    high = median + _reach(numbers[middle + 1 :] - median, counts[middle + 1 :])
    mean, deviation = moments(numbers.clip(low, high), counts)
    deviation = max(deviation, (high - mean) / _MOST_MAGNITUDE, (mean - low) / _MOST_MAGNITUDE)
    # A long tail goes on beyond the training rows: by as much as its last percent is wider than the rest of its half.
    low -= max((numbers[first] - low) - (median - numbers[first]), 0)
    high += max((high - numbers[last]) - (numbers[last] - median), 0)
    return {"low": float(low), "high": float(high), "mean": mean, "deviation": float(deviation) or 1.0}


def moments(numbers: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """The mean and the standard deviation."""
    if not len(numbers):
        return 0.0, 0.0
    mean = np.average(numbers, weights=counts)
    return float(mean), float(np.average((numbers - mean) ** 2, weights=counts) ** 0.5)


def fit_scale(histogram: Histogram, bins: int) -> dict[str, Any]:
    buckets = fit_buckets(histogram, bins)
    histogram = histogram if "double" in buckets else in_single(histogram)
    return buckets | fit_ranks(histogram) | {"magnitude": fit_magnitude(histogram)}


def rounded(numbers: np.ndarray, fitted: Mapping[str, Any]) -> np.ndarray:
    return numbers if "double" in fitted else single(numbers)


def buckets(numbers: np.ndarray, fitted: Mapping[str, Any]) -> np.ndarray:
    """Row 0 is for gaps. A number on an edge belongs to the bucket above it."""
    return np.where(np.isnan(numbers), 0, np.searchsorted(fitted["edges"], numbers, side="right") + 1)


def dense_values(numbers: np.ndarray, fitted: Mapping[str, Any]) -> np.ndarray:
    """(rows, 2) of ranks and magnitudes, with 0 for a gap. A model of version 0.2 has only the ranks."""
    dense = np.empty((len(numbers), 2 if "magnitude" in fitted else 1))
    dense[:, 0] = np.interp(numbers, fitted["knots"], fitted["ranks"])
    if scale := fitted.get("magnitude"):
        clipped = np.minimum(np.maximum(numbers, scale["low"]), scale["high"])
        dense[:, 1] = (clipped - scale["mean"]) / scale["deviation"]
    dense[np.isnan(numbers)] = 0
    return dense
