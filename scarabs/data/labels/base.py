"""What every kind of label provides, and what the scan learns about a label's column in a table."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from scarabs.core.metrics import Weights
from scarabs.data import values
from scarabs.data.histogram import Histogram
from scarabs.data.labels import METRIC_SIGNS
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


def class_places(labels: np.ndarray) -> np.ndarray:
    """Encoded classes as indices. A missing or unseen one becomes 0, so its row must count for nothing."""
    return np.nan_to_num(labels).clip(0).astype(np.intp)


def refuse_missing(is_missing: np.ndarray) -> None:
    if is_missing.any():
        raise BadValue(int(np.argmax(is_missing)), "the label is missing. Fill it in, or remove such rows.")


@dataclass(frozen=True)
class Label(ABC):
    """What a model learns, and what its logits say of it.

    The kinds that a table can have read a whole column: `profile` and `fit` it, and `encode` it as one float32 for each
    row, which is NaN where the label is missing. Those of a text or an image read a row at a time, in `encode_row`.
    """

    kind: ClassVar[str]
    stored: ClassVar[tuple[str, ...]]  # the fields that a table's preprocessing.json holds beside its name
    name: str  # of its column
    _: KW_ONLY
    roles: list[str] = field(default_factory=list)  # of the columns that hold it. A table's columns have none
    class_names: list[str] = field(default_factory=list)  # what the files call its numbers, from 0

    @property
    def in_table(self) -> bool:
        return not self.roles

    @property
    def head_kind(self) -> str:
        """The kind of its logits, which decides the loss."""
        return self.kind

    @property
    def signs(self) -> Mapping[str, int]:
        """The metrics that can choose a model: 1 where more is better, else -1. The first is the headline."""
        return METRIC_SIGNS[self.kind] | METRIC_SIGNS[self.head_kind]

    def head(self) -> dict[str, Any]:
        """The label as the config of a table's model lists it."""
        return {"kind": self.head_kind, "size": len(self.initial_logits())}

    def doubts(self) -> list[str]:
        """Warnings about what the training rows held."""
        return []

    def positives(self) -> dict[str, Any]:
        """The positive class of each yes-or-no prediction, by the prefix of its columns."""
        return {}

    def values_by_name(self) -> dict[str, Any]:
        """What a table's training rows hold for each class."""
        if self.class_names:
            return {name: number for number, name in enumerate(self.class_names)}
        return {name: int(name) if re.fullmatch(r"0|-?[1-9]\d*", name) else name for name in self.names()}

    def _with_names(self, predictions: dict[str, Any]) -> dict[str, Any]:
        """Adds the name of each predicted class, where the training rows held its number."""
        if not self.class_names:
            return predictions
        numbers, names = predictions["prediction"], pa.array(self.class_names)
        if pa.types.is_list(numbers.type):
            chosen = pa.ListArray.from_arrays(numbers.offsets, names.take(numbers.values))
        else:
            chosen = names.take(numbers)
        return predictions | {"prediction_name": chosen}

    @abstractmethod
    def names(self) -> list[str]:
        """The `id2label` of a model's config, in order."""

    @abstractmethod
    def initial_logits(self) -> list[float]:
        """What the training labels alone predict."""

    def observe(self, logits: np.ndarray, labels: np.ndarray | None) -> dict[str, np.ndarray]:
        """What is needed of each row's logits. The caller adds any `labels`, for `metrics` and `truths`."""
        return {"logits": logits[:, 0]}

    @abstractmethod
    def metrics(self, observed: Observed, weights: Weights = None, groups: np.ndarray | None = None) -> Metrics:
        """Over rows that have the label. Only a table's rows have weights and groups. Group 0 stands for none."""

    @abstractmethod
    def predictions(self, observed: Observed) -> dict[str, Any]: ...

    @abstractmethod
    def truths(self, observed: Observed) -> dict[str, Any]:
        """The labels as the user wrote them. One that is missing or unknown becomes NaN or `None`."""

    @abstractmethod
    def scores(self, logits: Any) -> dict[str, Any]:
        """From torch's tensor of logits, the numbers among the predictions, for an exported graph."""

    @abstractmethod
    def summary(self) -> str:
        """A few words for the table of columns."""
