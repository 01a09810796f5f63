"""What every kind of label provides, and what the scan learns about a label's column."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from scarabs.core.metrics import Weights
from scarabs.data import values
from scarabs.data.histogram import Histogram
from scarabs.data.source import BadValue, Chunk, Piece

Observed = Mapping[str, np.ndarray]
Metrics = dict[str, float | None]


@dataclass
class LabelProfile:
    """Each spelling in each file, with how often it occurs and where first; or for numbers, their spread."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    first: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)  # a piece's number and a row in it
    histogram: Histogram = field(default_factory=Histogram)
    is_text: bool = False  # whether a file with types held it as text

    def count(self, found: values.Keys, chunk: Chunk, piece_number: int) -> None:
        codes, first_rows, counts = np.unique(found.codes, return_index=True, return_counts=True)
        for text, row, count in zip(found.texts.take(codes).to_pylist(), first_rows, counts, strict=True):
            key, place = (chunk.piece.source.name, text), (piece_number, int(chunk.rows[row]))
            self.counts[key] += int(count)
            self.first[key] = min(self.first.get(key, place), place)

    def spellings(self) -> Counter[str]:
        spellings: Counter[str] = Counter()
        for (_, text), count in self.counts.items():
            spellings[text] += count
        return spellings

    def locate(self, text: str, pieces: Sequence[Piece]) -> str:
        number, row = min(place for (_, other), place in self.first.items() if other == text)
        return pieces[number].locate(row)

    def __add__(self, other: "LabelProfile") -> "LabelProfile":
        counts, histogram = self.counts + other.counts, self.histogram + other.histogram
        return LabelProfile(counts, other.first | self.first, histogram, self.is_text or other.is_text)


def chosen_of(names: pa.Array, labels: np.ndarray) -> np.ndarray:
    places = pa.array(np.nan_to_num(labels).astype(np.int32), mask=~(labels >= 0))
    return names.take(places).to_numpy(zero_copy_only=False)


def named_predictions(predictions: dict[str, Any], class_names: Sequence[str]) -> dict[str, Any]:
    """Adds the name of each predicted class, where the training rows held its number."""
    if not class_names:
        return predictions
    numbers, names = predictions["prediction"], pa.array(class_names)
    if pa.types.is_list(numbers.type):
        return predictions | {"prediction_name": pa.ListArray.from_arrays(numbers.offsets, names.take(numbers.values))}
    return predictions | {"prediction_name": names.take(numbers)}


def refuse_missing(is_missing: np.ndarray) -> None:
    if is_missing.any():
        raise BadValue(int(np.argmax(is_missing)), "the label is missing. Fill it in, or remove such rows.")


@dataclass(frozen=True)
class Label(ABC):
    """Encoded, a label is one float32, which is NaN where it is missing."""

    kind: ClassVar[str]
    name: str
    class_names: list[str] = field(default_factory=list, kw_only=True)  # what the files call its numbers, from 0

    @staticmethod
    @abstractmethod
    def profile(array: pa.Array, chunk: Chunk, piece_number: int) -> tuple[LabelProfile, np.ndarray]:
        """Also gives each row a 0, a 1 or NaN for missing: two groups, which a leaking feature would tell apart."""

    @classmethod
    @abstractmethod
    def fit(cls, name: str, profile: LabelProfile, pieces: Sequence[Piece]) -> Self: ...

    @abstractmethod
    def encode(self, array: pa.Array) -> np.ndarray: ...

    @abstractmethod
    def decode(self, labels: np.ndarray) -> np.ndarray:
        """As the user wrote them. One that is missing or unknown becomes NaN or `None`."""

    @abstractmethod
    def initial_logits(self) -> list[float]:
        """What the training labels alone predict."""

    def head(self) -> dict[str, Any]:
        """The label as a model's config lists it."""
        return {"kind": self.kind, "size": len(self.initial_logits())}

    def doubts(self) -> list[str]:
        """Warnings about what the training rows held."""
        return []

    def names(self) -> list[str]:
        """Of its classes, in order."""
        return []

    def values_by_name(self) -> dict[str, Any]:
        """What the training rows hold for each class."""
        if self.class_names:
            return {name: number for number, name in enumerate(self.class_names)}
        return {name: int(name) if re.fullmatch(r"0|-?[1-9]\d*", name) else name for name in self.names()}

    def observe(self, logits: np.ndarray, labels: np.ndarray | None) -> dict[str, np.ndarray]:
        """What `metrics` and `predictions` need of each row's logits."""
        return {"logits": logits[:, 0]}

    @abstractmethod
    def metrics(self, observed: Observed, labels: np.ndarray, weights: Weights, groups: np.ndarray | None) -> Metrics:
        """Over rows that have the label. Group 0 stands for none."""

    @abstractmethod
    def predictions(self, observed: Observed) -> dict[str, Any]: ...

    @abstractmethod
    def summary(self) -> str:
        """A few words for the table of columns."""
