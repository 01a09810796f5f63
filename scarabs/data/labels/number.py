"""A numeric label. The model learns it in standard deviations from its mean, so that one learning rate suits any."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.core.errors import InputError, quoted
from scarabs.core.metrics import Weights
from scarabs.data import values
from scarabs.data.histogram import Histogram
from scarabs.data.labels import METRIC_SIGNS
from scarabs.data.labels.base import Label, LabelProfile, Metrics, Observed
from scarabs.data.source import BadValue, Chunk, Piece


def plain_numbers(array: pa.Array, what: str) -> np.ndarray:
    """Doubles, with NaN for a gap."""
    try:
        return values.numbers(array)
    except BadValue as bad:
        found = array[bad.row].as_py()
        comma = ", and set data.decimal=, if its comma is a decimal mark" * (isinstance(found, str) and "," in found)
        raise BadValue(bad.row, f"the {what} {quoted(found)} is not a number. Write it plainly{comma}.") from None


@dataclass(frozen=True)
class NumberLabel(Label):
    kind = "number"
    mean: float
    deviation: float

    @staticmethod
    def profile(array: pa.Array, chunk: Chunk, piece_number: int) -> tuple[LabelProfile, np.ndarray]:
        numbers = plain_numbers(array, "label")
        present = numbers[~np.isnan(numbers)]
        is_high = np.where(np.isnan(numbers), np.nan, numbers > (present.mean() if len(present) else 0))
        return LabelProfile(histogram=Histogram.of(present)), is_high

    @classmethod
    def fit(cls, name: str, profile: LabelProfile, pieces: Sequence[Piece]) -> Self:
        histogram = profile.histogram
        if len(histogram.bins) < 2:
            only = f"{histogram.values[0]:g}" if histogram.total else "missing"
            raise InputError(f"The label {quoted(name)} is {only} in every training row, so there is nothing to learn.")
        mean = float(np.average(histogram.values, weights=histogram.counts))
        return cls(name, mean, float(np.average((histogram.values - mean) ** 2, weights=histogram.counts) ** 0.5))

    def encode(self, array: pa.Array) -> np.ndarray:
        return ((plain_numbers(array, "label") - self.mean) / self.deviation).clip(-1e30, 1e30).astype(np.float32)

    def decode(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(np.float64) * self.deviation + self.mean

    def initial_logits(self) -> list[float]:
        return [0.0]

    def metrics(self, observed: Observed, labels: np.ndarray, weights: Weights, groups: np.ndarray | None) -> Metrics:
        labels = labels.astype(np.float64)
        errors = (observed["logits"] - labels) * self.deviation
        squared, absolute = metrics.mean(errors**2, weights), metrics.mean(np.abs(errors), weights)
        if squared is None:
            return dict.fromkeys(METRIC_SIGNS[self.kind])
        variance = metrics.mean(((labels - metrics.mean(labels, weights)) * self.deviation) ** 2, weights)
        is_varied = labels.min() < labels.max()
        return {"rmse": squared**0.5, "mae": absolute, "r2": 1 - squared / variance if variance and is_varied else None}

    def predictions(self, observed: Observed) -> dict[str, Any]:
        return {"prediction": observed["logits"].astype(np.float64) * self.deviation + self.mean}

    def summary(self) -> str:
        return f"mean {self.mean:.4g}, deviation {self.deviation:.4g}"
