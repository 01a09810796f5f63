"""A label that names one of several classes."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core import metrics
from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.metrics import Weights
from scarabs.data import values
from scarabs.data.labels.base import Label, LabelProfile, Metrics, Observed, chosen_of
from scarabs.data.labels.binary import BinaryLabel, binary_metrics
from scarabs.data.source import BadValue, Chunk, Piece

MOST_CLASSES = 10_000
MOST_FRACTIONAL_CLASSES = 50  # half stars are classes, and prices are not
UNSEEN = -1
_OTHER_TASKS = "Use the task tabular_regression for a quantity, or retrieval for an item."


@dataclass(frozen=True)
class ClassLabel(Label):
    """Two classes share one logit, of which the second is the positive."""

    kind = "class"
    classes: list[str]  # as canonical text, in order
    counts: list[int]
    is_text: bool = False

    @staticmethod
    def profile(array: pa.Array, chunk: Chunk, piece_number: int) -> tuple[LabelProfile, np.ndarray]:
        profile, found = LabelProfile(is_text=chunk.is_text(array)), values.keys(array)
        if len(found.texts) > 2 * MOST_CLASSES:
            raise BadValue(0, f"the label has more than {MOST_CLASSES:,} classes from here on. {_OTHER_TASKS}")
        profile.count(found, chunk, piece_number)
        is_gap = values.flags(pc.equal(found.texts, values.GAP))[found.codes]
        return profile, np.where(is_gap, np.nan, found.codes == np.bincount(found.codes).argmax())

    @classmethod
    def fit(cls, name: str, profile: LabelProfile, pieces: Sequence[Piece]) -> Self:
        spellings = _without_lookalikes(profile.spellings())
        texts = pa.array(
            sorted(spellings.keys() - {values.GAP}, key=lambda text: (text.casefold(), text)), pa.large_string()
        )
        numbers, is_word = values.parse_numbers(texts)
        if not is_word.any() and not np.isnan(numbers).all():  # among numbers, `NA` is a gap
            texts = texts.take(np.argsort(numbers, kind="stable")[: np.count_nonzero(~np.isnan(numbers))])
        if len(texts) > (MOST_FRACTIONAL_CLASSES if (numbers % 1 > 0).any() and not is_word.any() else MOST_CLASSES):
            raise InputError(f"The label {quoted(name)} has {len(texts):,} classes, which is too many. {_OTHER_TASKS}")
        classes = texts.to_pylist()
        if len(classes) < 2:
            only = quoted(classes[0]) if classes else "missing"
            raise InputError(f"The label {quoted(name)} is {only} in every training row. Training needs two classes.")
        return cls(name, classes, [spellings[text] for text in classes], profile.is_text)

    def numbers_of(self, texts: pa.Array) -> np.ndarray:
        known = pa.array(self.classes, texts.type)
        alike = pc.index_in(values.normalized(texts), values.normalized(known))
        numbers = pc.coalesce(pc.index_in(texts, known), alike).fill_null(UNSEEN).to_numpy().astype(np.float32)
        has_words = values.parse_numbers(known)[1].any()
        is_gap = values.flags(pc.equal(texts, values.GAP)) if has_words else values.gap_words(texts)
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

    def _as_written(self) -> pa.Array:
        return pa.array(self.classes) if self.is_text else values.typed(pa.array(self.classes))

    def decode(self, labels: np.ndarray) -> np.ndarray:
        return chosen_of(self._as_written(), labels)

    def initial_logits(self) -> list[float]:
        logits = [math.log(count / sum(self.counts)) for count in self.counts]
        return logits if len(logits) > 2 else [logits[1] - logits[0]]

    def head(self) -> dict[str, Any]:
        return super().head() | ({"kind": BinaryLabel.kind} if len(self.classes) == 2 else {})

    def doubts(self) -> list[str]:
        spellings: dict[str, list[str]] = {}
        for text in self.classes:
            spellings.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), []).append(text)
        alike = [listed(texts) for texts in spellings.values() if len(texts) > 1]
        return [
            f"The label {quoted(self.name)} has the separate classes {texts}. If they are one, spell them alike."
            for texts in alike[:3]
        ]

    def names(self) -> list[str]:
        return self.classes

    def observe(self, logits: np.ndarray, labels: np.ndarray | None) -> dict[str, np.ndarray]:
        if len(self.classes) == 2:
            return {"logits": logits[:, 0], "best": (logits[:, 0] >= 0).astype(np.int32)}
        best, highest = logits.argmax(1), logits.max(1)
        spread = np.log(np.exp(logits - highest[:, None]).sum(1))
        observed = {"best": best.astype(np.int32), "best_loss": spread}
        if labels is not None:
            truth = np.nan_to_num(labels).clip(0).astype(np.intp)
            observed["loss"] = spread + highest - logits[np.arange(len(logits)), truth]
        return observed

    def metrics(self, observed: Observed, labels: np.ndarray, weights: Weights, groups: np.ndarray | None) -> Metrics:
        """A class that training never saw counts as wrong, and has no probability to take a loss from."""
        best, truth, seen = observed["best"], labels.astype(np.intp), labels != UNSEEN
        found = {
            "accuracy": metrics.mean(best == truth, weights),
            "macro_f1": metrics.macro_f1(best + 1, truth + 1, weights),
        }
        weights, groups = (None if rows is None else rows[seen] for rows in (weights, groups))
        if len(self.classes) == 2:
            return found | binary_metrics(observed["logits"][seen], labels[seen], weights, groups)
        return found | {"log_loss": metrics.mean(observed["loss"][seen], weights)}

    def predictions(self, observed: Observed) -> dict[str, Any]:
        is_binary = len(self.classes) == 2
        probability = metrics.sigmoid(observed["logits"]) if is_binary else np.exp(-observed["best_loss"], dtype=float)
        return {"prediction": self._as_written().take(observed["best"]), "probability": probability}

    def summary(self) -> str:
        return f"{len(self.classes):,} classes" + f", {quoted(self.classes[1])} the positive" * (len(self.classes) == 2)


def _without_lookalikes(spellings: Counter[str]) -> Counter[str]:
    """Spellings that differ only in such things as a no-break space are one class, under the commonest of them."""
    texts = sorted(spellings, key=lambda text: (-spellings[text], text))
    joined, commonest = Counter[str](), {values.GAP: values.GAP}
    for text, key in zip(texts, values.normalized(pa.array(texts, pa.large_string())).to_pylist(), strict=True):
        joined[commonest.setdefault(key, text)] += spellings[text]
    return joined
