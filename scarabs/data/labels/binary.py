"""A table's binary label, in the user's own spelling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.core.errors import InputError, quoted
from scarabs.core.metrics import Weights
from scarabs.data import values
from scarabs.data.labels.base import Label, LabelProfile, Metrics, Observed, chosen_of
from scarabs.data.source import BadValue, Chunk, Piece

_CLASS_OF = {"0": 0, "-1": 0, "false": 0, "no": 0, "1": 1, "+1": 1, "true": 1, "yes": 1}
POSITIVE_WORDS = [word for word, side in _CLASS_OF.items() if side == 1]  # in lower case
_TYPED: dict[str, int | bool] = {"0": 0, "-1": -1, "1": 1, "+1": 1, "false": False, "true": True}
_FIX = "A binary label is 0/1, -1/1, true/false or yes/no. Correct or remove such rows."


def sides(found: values.Keys, barred: str | None = None) -> np.ndarray:
    """1 for a positive row, 0 for a negative, and NaN for a gap."""
    known = [np.nan if text == barred else _CLASS_OF.get(text.lower(), np.nan) for text in found.texts.to_pylist()]
    classes = np.array(known, np.float32)
    if (odd := np.isnan(classes) & ~values.gap_words(found.texts)).any():
        row, text = found.first_row(odd)
        problem = f"the label {quoted(text)} is neither class. {_FIX}"
        if text != barred:
            problem += " For other labels, use the task tabular_classification or tabular_regression."
        raise BadValue(row, problem)
    return classes[found.codes]


def is_binary(texts: Sequence[str]) -> bool:
    return all(text.lower() in _CLASS_OF for text in texts)


def binary_metrics(logits: np.ndarray, labels: np.ndarray, weights: Weights, groups: np.ndarray | None) -> Metrics:
    roc_auc, pr_auc = metrics.roc_and_pr_auc(logits, labels, weights)
    loss, rate = metrics.log_loss(logits, labels, weights), metrics.mean_of(np.asarray, labels, weights=weights) or 0.0
    predicted_rate, entropy = metrics.mean_of(metrics.sigmoid, logits, weights=weights), metrics.entropy(rate)
    found = {"roc_auc": roc_auc, "log_loss": loss}
    if groups is not None:
        positives, negatives = (side if weights is None else side * weights for side in (labels, 1 - labels))
        found["group_auc"] = metrics.group_auc(*(rows[groups != 0] for rows in (logits, positives, negatives, groups)))
    return found | {
        "pr_auc": pr_auc,
        "normalized_entropy": loss / entropy if entropy and loss is not None else None,  # He et al. 2014
        "calibration": predicted_rate / rate if rate and predicted_rate is not None else None,
    }


@dataclass(frozen=True)
class BinaryLabel(Label):
    kind = "binary"
    stored = ("negative", "positive", "positive_rate")
    negative: int | bool | str
    positive: int | bool | str
    positive_rate: float

    @staticmethod
    def profile(array: pa.Array, chunk: Chunk, piece_number: int) -> tuple[LabelProfile, np.ndarray]:
        """Also gives each row a 0, a 1 or NaN for missing: two groups, which a leaking feature would tell apart."""
        profile, found = LabelProfile(), values.keys(array)
        classes = sides(found)
        profile.count(found, chunk, piece_number)
        return profile, classes

    @classmethod
    def fit(cls, name: str, profile: LabelProfile, pieces: Sequence[Piece]) -> Self:
        _refuse_third_value(name, profile, pieces)
        spellings = {text: count for text, count in profile.spellings().items() if is_binary([text])}
        ranked = sorted(spellings, key=lambda text: (-spellings[text], text))
        negatives, positives = ([text for text in ranked if _CLASS_OF[text.lower()] == side] for side in (0, 1))
        if not (negatives and positives):
            only = quoted(ranked[0]) if ranked else "missing"
            has_gaps = ranked and len(spellings) < len(profile.spellings())
            rows = "every training row that has it, and empty in the rest" if has_gaps else "every training row"
            raise InputError(f"The label {quoted(name)} is {only} in {rows}. Training needs both classes written out.")
        pair = [_TYPED.get(texts[0].lower(), texts[0]) for texts in (negatives, positives)]
        negative, positive = pair if type(pair[0]) is type(pair[1]) else (0, 1)
        return cls(name, negative, positive, sum(spellings[text] for text in positives) / sum(spellings.values()))

    @classmethod
    def marker(cls, name: str) -> Self:
        """A label that only marks the rows to learn from, in any spelling."""
        return cls(name, False, True, 1.0)

    def encode(self, array: pa.Array) -> np.ndarray:
        # Beside 0/1, -1 usually marks a row without a label, and the other way round.
        return sides(values.keys(array), barred={"0": "-1", "-1": "0"}.get(str(self.negative)))

    def initial_logits(self) -> list[float]:
        return [math.log(self.positive_rate / (1 - self.positive_rate))]

    def names(self) -> list[str]:
        return [str(self.negative), str(self.positive)]

    def positives(self) -> dict[str, Any]:
        return {"": self.positive}

    def metrics(self, observed: Observed, weights: Weights = None, groups: np.ndarray | None = None) -> Metrics:
        return binary_metrics(observed["logits"], observed["labels"], weights, groups)

    def predictions(self, observed: Observed) -> dict[str, Any]:
        probability = metrics.sigmoid(observed["logits"])
        best = observed["best"] if "best" in observed else (probability >= 0.5).astype(np.int8)
        chosen = pa.array([self.negative, self.positive]).take(best)
        return self._with_names({"prediction": chosen, "probability": probability})

    def truths(self, observed: Observed) -> dict[str, Any]:
        return {"label": chosen_of(pa.array([self.negative, self.positive]), observed["labels"])}

    def scores(self, logits: Any) -> dict[str, Any]:
        return {"probability": logits[:, 0].sigmoid()}

    def summary(self) -> str:
        return f"{self.positive} in {self.positive_rate:.1%} of the rows used"


def _refuse_third_value(name: str, profile: LabelProfile, pieces: Sequence[Piece]) -> None:
    """Files may each spell the classes their own way, but a file has one word for each, and 0 never meets -1."""
    rivals: dict[tuple[str, int] | None, dict[str, list[tuple[str, str]]]] = {}
    for file, text in profile.counts:
        if not is_binary([text]):
            continue
        word = text.lower().removeprefix("+")
        rivals.setdefault((file, _CLASS_OF[word]), {}).setdefault(word, []).append((file, text))
        if word in ("0", "-1"):
            rivals.setdefault(None, {}).setdefault(word, []).append((file, text))
    for words in rivals.values():
        if len(words) > 1:
            rarest, other, *_ = sorted(words.values(), key=lambda found: sum(profile.counts[key] for key in found))
            number, row = profile.first[rarest[0]]
            raise InputError(
                f"{pieces[number].locate(row)}, column {quoted(name)}: the label {quoted(rarest[0][1])} is a third "
                f"value beside {quoted(other[0][1])}. {_FIX}"
            )
