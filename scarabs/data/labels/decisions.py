"""From a table's probabilities to the class that is predicted, where class weights or a threshold decide that.

Neither changes what a probability means. With weights, the class with the highest product of weight and probability is
predicted, which is the decision that makes the weighted errors fewest (Elkan 2001).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from scarabs.core import metrics
from scarabs.core.metrics import Weights
from scarabs.data.labels.base import Metrics, Observed, class_places

# A probability; the name of a metric to maximise; or `precision` or `recall`, with the least that it may be.
Rule = float | str | Mapping[str, float]
WEIGHTED_SIGNS = {"weighted_log_loss": -1, "balanced_accuracy": 1}
TWO_CLASS_SIGNS = {"f1": 1, "precision": 1, "recall": 1, "accuracy": 1, "balanced_accuracy": 1}
_MOST_LOGIT = 36.0  # beyond it a probability is 1 in double precision


@dataclass(frozen=True)
class Decision:
    """Of one label. Two classes share one logit, which is that of the second."""

    has_two: bool
    weights: np.ndarray | None  # of the classes. Their mean over the training rows is 1
    rule: Rule | None

    @property
    def signs(self) -> dict[str, int]:
        return (WEIGHTED_SIGNS if self.weights is not None else {}) | (TWO_CLASS_SIGNS if self.has_two else {})

    @property
    def needs_validation(self) -> bool:
        return isinstance(self.rule, str | Mapping)

    def offsets(self) -> np.ndarray:
        """What the weights would add to the logits of a model that simply learnt the weighted rows."""
        assert self.weights is not None
        return np.diff(np.log(self.weights)) if self.has_two else np.log(self.weights)

    def threshold(self, chosen: float | None) -> float:
        """`chosen` is what the model's validation rows gave for the rule."""
        if isinstance(self.rule, float):
            return self.rule
        if self.rule and chosen is not None:
            return chosen
        return 0.5 if self.weights is None else float(self.weights[0] / self.weights.sum())

    def observe(self, logits: np.ndarray, labels: np.ndarray | None, chosen: float | None) -> dict[str, np.ndarray]:
        """These take the place of the label's own observations of the same names."""
        logits, rows = logits.astype(np.float64), np.arange(len(logits))
        if self.has_two:
            threshold = self.threshold(chosen)
            observed = {"best": (metrics.sigmoid(logits[:, 0]) >= threshold).astype(np.int32)}
            if labels is not None:
                observed["threshold"] = np.full(len(logits), threshold)
            logits = np.hstack([np.zeros_like(logits), logits])
        else:
            best = (logits + self.offsets()).argmax(1)
            observed = {"best": best.astype(np.int32), "log_probability": metrics.log_softmax(logits)[rows, best]}
        if labels is not None and self.weights is not None:
            truth = class_places(labels)
            observed["weighted_loss"] = -metrics.log_softmax(logits + np.log(self.weights))[rows, truth]
        return observed

    def scores(self, logits: Any, chosen: float | None) -> dict[str, Any]:
        """As `Label.scores`, with the predicted class, which the logits alone no longer tell."""
        if not self.has_two:
            best = (logits + logits.new_tensor(self.offsets())).argmax(1)
            return {"probability": logits.softmax(1).gather(1, best[:, None])[:, 0], "class_number": best}
        threshold = self.threshold(chosen)
        return {"class_number": (logits[:, 0] >= math.log(threshold) - math.log1p(-threshold)).long()}

    def metrics(self, observed: Observed, weights: Weights) -> Metrics:
        """Over the rows of known classes."""
        known = observed["labels"] >= 0
        truth, best = observed["labels"][known].astype(np.intp), observed["best"][known]
        weights = np.ones(len(truth)) if weights is None else weights[known]
        sizes, right = (np.bincount(truth, own, 2) for own in (weights, weights * (best == truth)))
        found = {"balanced_accuracy": metrics.mean(right[sizes > 0] / sizes[sizes > 0])}
        if self.weights is not None:
            found["weighted_log_loss"] = metrics.mean(observed["weighted_loss"][known], weights * self.weights[truth])
        if self.has_two:
            hits, flagged, positives = float(right[1]), float(weights @ best), float(sizes[1])
            found |= {
                "f1": 2 * hits / (flagged + positives) if positives else None,
                "precision": hits / flagged if flagged else 0.0,
                "recall": hits / positives if positives else None,
                "accuracy": metrics.mean(best == truth, weights),
                "threshold": float(observed["threshold"][0]) if len(truth) else None,
            }
        return found

    def choose_threshold(self, logits: np.ndarray, labels: np.ndarray, weights: Weights) -> float | None:
        """The best for the rule, halfway between two neighbouring logits. `None` unless the rows have both classes."""
        weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
        counts = (labels >= 0) & (weights > 0)
        logits, labels, weights = logits[counts].astype(np.float64), labels[counts], weights[counts]
        falling, positives, negatives = metrics.by_score(-logits, weights * labels, weights * (1 - labels))
        if not (positives.sum() and negatives.sum() and np.isfinite(falling).all()):
            return None
        # Cut number i predicts the positive class for the i highest logits.
        hits, false_alarms = (np.append(0, np.cumsum(side)) for side in (positives, negatives))
        cuts = -np.concatenate([[falling[0] - 1], (falling[:-1] + falling[1:]) / 2, [falling[-1] + 1]])
        merits = self._merits(hits, false_alarms)
        best = np.flatnonzero(merits >= merits.max() - 1e-12)
        return float(metrics.sigmoid(cuts[best[len(best) // 2]].clip(-_MOST_LOGIT, _MOST_LOGIT)))

    def _merits(self, hits: np.ndarray, false_alarms: np.ndarray) -> np.ndarray:
        positives, negatives = hits[-1], false_alarms[-1]
        if self.rule == "f1":
            return 2 * hits / (hits + false_alarms + positives)
        if self.rule == "accuracy":
            return (hits + negatives - false_alarms) / (positives + negatives)
        if self.rule == "balanced_accuracy":
            return (hits / positives + 1 - false_alarms / negatives) / 2
        assert isinstance(self.rule, Mapping)
        precision, recall = hits / np.maximum(hits + false_alarms, 1e-300), hits / positives
        ((name, least),) = self.rule.items()
        bound, free = (precision, recall) if name == "precision" else (recall, precision)
        # Where no cut reaches the bound, the nearest wins. Of cuts that are equal in the other, the safer one does.
        return np.where(bound >= least - 1e-12, 1 + free + 1e-9 * bound, bound + 1e-9 * free)
