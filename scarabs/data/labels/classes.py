"""A label that names one of several classes."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core import metrics
from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.metrics import Weights
from scarabs.data import values
from scarabs.data.cells import Cells
from scarabs.data.labels.base import Label, LabelProfile, Metrics, Observed, chosen_of, class_places
from scarabs.data.labels.binary import binary_metrics
from scarabs.data.labels.reading import key_of, single
from scarabs.data.source import BadValue, Chunk, Piece

MOST_CLASSES = 10_000
MOST_FRACTIONAL_CLASSES = 50  # half stars are classes, and prices are not
UNSEEN = -1
_OTHER_TASKS = "Use the task tabular_regression for a quantity, or retrieval for an item."


def ordered_classes(spellings: Iterable[str]) -> list[str]:
    """Numbers by their size, and else by the alphabet. Among numbers, `NA` is a gap and no class."""
    texts = pa.array(sorted(spellings, key=lambda text: (text.casefold(), text)), pa.large_string())
    numbers, is_word = values.parse_numbers(texts)
    count = np.count_nonzero(~np.isnan(numbers))
    if count and not is_word.any():
        texts = texts.take(np.argsort(numbers, kind="stable")[:count])
    return texts.to_pylist()


@dataclass(frozen=True)
class Classes(Label):
    """What one class and a set of classes share."""

    classes: list[str]  # as text, in order
    counts: list[int]
    values: list[Any] = field(default_factory=list)  # of a text or an image: each class as the user wrote it
    rows: int = 0  # of a text or an image: how many were counted

    def names(self) -> list[str]:
        return self.classes

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: at for names in (self.classes, map(key_of, self.values)) for at, name in enumerate(names)}

    def _number_of(self, cells: Cells, value: Any) -> int:
        if (number := self._numbers.get(key_of(value))) is None:
            known = self.classes if self.class_names and isinstance(value, str) else map(key_of, self.values)
            hint = suggestion(key_of(value), known, "labels")
            raise cells.bad(self.roles[0], f"the training rows do not have the label {quoted(value)}. {hint}")
        return number


@dataclass(frozen=True)
class ClassLabel(Classes):
    """Of two classes, the second is the positive. In a table they share one logit, and transformers gives each one."""

    kind = "class"
    stored = ("classes", "counts", "is_text")
    problem_type = "single_label_classification"
    is_text: bool = False  # whether a table's file held the classes as text, though they may look like numbers

    @staticmethod
    def profile(array: pa.Array, chunk: Chunk, piece_number: int) -> tuple[LabelProfile, np.ndarray]:
        profile, found = LabelProfile(is_text=chunk.is_text(array)), values.keys(array)
        if len(found.texts) > 2 * MOST_CLASSES:
            raise BadValue(0, f"the label has more than {MOST_CLASSES:,} classes from here on. {_OTHER_TASKS}")
        profile.count(found, chunk, piece_number)
        is_gap = values.gaps(found.texts)[found.codes]
        return profile, np.where(is_gap, np.nan, found.codes == np.bincount(found.codes).argmax())

    @classmethod
    def fit(cls, name: str, profile: LabelProfile, pieces: Sequence[Piece]) -> Self:
        spellings = _without_lookalikes(profile.spellings())
        classes = ordered_classes(spellings.keys() - {values.GAP})
        numbers, is_word = values.parse_numbers(pa.array(classes, pa.large_string()))
        has_fractions = (numbers % 1 > 0).any() and not is_word.any()
        if len(classes) > (MOST_FRACTIONAL_CLASSES if has_fractions else MOST_CLASSES):
            raise InputError(
                f"The label {quoted(name)} has {len(classes):,} classes, which is too many. {_OTHER_TASKS}"
            )
        if len(classes) < 2:
            only = quoted(classes[0]) if classes else "missing"
            raise InputError(f"The label {quoted(name)} is {only} in every training row. Training needs two classes.")
        return cls(name, classes, [spellings[text] for text in classes], is_text=profile.is_text)

    def numbers_of(self, texts: pa.Array) -> np.ndarray:
        known = pa.array(self.classes, texts.type)
        alike = pc.index_in(values.normalized(texts), values.normalized(known))
        numbers = pc.coalesce(pc.index_in(texts, known), alike).fill_null(UNSEEN).to_numpy().astype(np.float32)
        has_words = values.parse_numbers(known)[1].any()
        is_gap = values.gaps(texts) if has_words else values.gap_words(texts)
        return np.where(is_gap & (numbers == UNSEEN), np.float32(np.nan), numbers)

    def refuse_new_classes(self, profile: LabelProfile, pieces: Sequence[Piece]) -> None:
        texts = pa.array(sorted(profile.spellings()), pa.large_string())
        if new := texts.filter(self.numbers_of(texts) == UNSEEN).to_pylist():
            raise InputError(
                f"{profile.locate(new[0], pieces)}, column {quoted(self.name)}: the earlier model has no class "
                f"{quoted(new[0])}, and cannot gain one. Remove such rows, or train a new model."
            )

    def encode(self, array: pa.Array) -> np.ndarray:
        found = values.keys(array)
        return self.numbers_of(found.texts)[found.codes]

    def encode_row(self, cells: Cells) -> list[float]:
        return [self._number_of(cells, single(cells, self.roles[0]))]

    def _as_written(self) -> pa.Array:
        if not self.in_table:
            return pa.array(self.values)
        return pa.array(self.classes) if self.is_text else values.typed(pa.array(self.classes))

    @property
    def _has_two(self) -> bool:
        return len(self.classes) == 2

    @property
    def head_kind(self) -> str:
        return "binary" if self._has_two and self.in_table else "class"

    @property
    def signs(self) -> Mapping[str, int]:
        return {**super().signs, "roc_auc": 1} if self._has_two else super().signs

    def doubts(self) -> list[str]:
        return _doubts_in_a_table(self) if self.in_table else _doubts_in_rows(self)

    def positives(self) -> dict[str, Any]:
        return {"": self._as_written()[1].as_py()} if self._has_two else {}

    def class_weights(self, stated: Mapping[int, float] | None) -> np.ndarray:
        """Without stated ones, they balance the classes."""
        counts = np.maximum(self.counts, 1)
        weights = 1 / counts if stated is None else np.array([stated.get(at, 1.0) for at in range(len(counts))])
        return weights / max(np.average(weights, weights=self.counts), 1e-30)

    def initial_logits(self) -> list[float]:
        if not self.in_table:  # a class that no training row has counts as half a row, so that the log loss is finite
            return np.log(np.maximum(self.counts, 0.5)).tolist()
        total = sum(self.counts)
        logits = [math.log(count / total) for count in self.counts]
        return [logits[1] - logits[0]] if self._has_two else logits

    def observe(self, logits: np.ndarray, labels: np.ndarray | None) -> dict[str, np.ndarray]:
        """The probability is that of the best class or, of two, that of the positive."""
        if self.head_kind == "binary":
            return {"logits": logits[:, 0], "best": (logits[:, 0] >= 0).astype(np.int32)}
        highest = logits.max(1)
        if self.in_table:  # in single precision, since it may have thousands of classes for millions of rows
            spread = np.log(np.exp(logits - highest[:, None]).sum(1))
            log_sum, log_probability = spread + highest, -spread
        else:
            log_sum = np.logaddexp.reduce(logits.astype(np.float64), 1)
            log_probability = (logits[:, 1] if self._has_two else highest) - log_sum
        observed = {"best": logits.argmax(1).astype(np.int32), "log_probability": log_probability}
        if labels is not None:
            truth = class_places(labels)
            observed["loss"] = log_sum - logits[np.arange(len(logits)), truth]
        return observed

    def _probability(self, observed: Observed) -> np.ndarray:
        if self.head_kind == "binary":
            return metrics.sigmoid(observed["logits"])
        return np.exp(observed["log_probability"], dtype=float)

    def metrics(self, observed: Observed, weights: Weights = None, groups: np.ndarray | None = None) -> Metrics:
        """A class that training never saw counts as wrong, and has no probability to take a loss from."""
        best, labels = observed["best"], observed["labels"]
        truth, seen = labels.astype(np.intp), labels != UNSEEN
        found = {
            "accuracy": metrics.mean(best == truth, weights),
            "macro_f1": metrics.macro_f1(best + 1, truth + 1, weights),
        }
        weights, groups = (None if rows is None else rows[seen] for rows in (weights, groups))
        if self.head_kind == "binary":
            return found | binary_metrics(observed["logits"][seen], labels[seen], weights, groups)
        found["log_loss"] = metrics.mean(observed["loss"][seen], weights)
        if self._has_two:
            found["roc_auc"] = metrics.roc_auc(self._probability(observed), truth, 1 - truth)
        return found

    def predictions(self, observed: Observed) -> dict[str, Any]:
        chosen = self._as_written().take(observed["best"])
        return self._with_names({"prediction": chosen, "probability": self._probability(observed)})

    def truths(self, observed: Observed) -> dict[str, Any]:
        return {"label": chosen_of(self._as_written(), observed["labels"])}

    def scores(self, logits: Any) -> dict[str, Any]:
        if self.head_kind == "binary":
            return {"probability": logits[:, 0].sigmoid()}
        return {"probability": logits.softmax(1)[:, 1] if self._has_two else logits.softmax(1).amax(1)}

    def summary(self) -> str:
        if self._has_two:
            return f"2 classes, {quoted(self.classes[1])} the positive"
        return f"{len(self.classes):,} classes"


def _plain_spelling(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _doubts_in_a_table(label: ClassLabel) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for text in label.classes:
        spellings.setdefault(_plain_spelling(text), []).append(text)
    alike = [listed(texts) for texts in spellings.values() if len(texts) > 1]
    return [
        f"The label {quoted(label.name)} has the separate classes {texts}. If they are one, spell them alike."
        for texts in alike[:3]
    ]


def _doubts_in_rows(label: ClassLabel) -> list[str]:
    """The task of a text or an image does not say which kind its label has, so the kind may be a wrong guess too."""
    names, found = label.classes, []
    alike = Counter(map(_plain_spelling, names))
    if twice := [name for name in names if alike[_plain_spelling(name)] > 1]:
        found.append(f"{listed(twice, 4)} are separate classes. If some are one, spell them alike.")
    known = set(names)
    if joined := [name for name in names if len(known & {*map(str.strip, re.split("[,;|]", name))}) > 1]:
        found.append(
            f"{quoted(joined[0])} is a class of its own. If it lists several, set its data.label_kinds to set."
        )
    if len(names) > 20 and all(isinstance(value, int) for value in label.values) and min(label.values) > 1:
        found.append("Each whole number is a class of its own. For a quantity, set its data.label_kinds to number.")
    return found


def _without_lookalikes(spellings: Counter[str]) -> Counter[str]:
    """Spellings that differ only in such things as a no-break space are one class, under the commonest of them."""
    texts = sorted(spellings, key=lambda text: (-spellings[text], text))
    joined, commonest = Counter[str](), {values.GAP: values.GAP}
    for text, key in zip(texts, values.normalized(pa.array(texts, pa.large_string())).to_pylist(), strict=True):
        joined[commonest.setdefault(key, text)] += spellings[text]
    return joined
