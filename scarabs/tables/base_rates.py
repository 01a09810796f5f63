"""What a table's labels alone tell: the baseline that a model must beat, and the calibration of its probabilities."""

from typing import Any

import numpy as np

from scarabs.core.metrics import sigmoid
from scarabs.data.cache import Split, column_matrix
from scarabs.data.labels.calibration import calibration
from scarabs.data.labels.targets import Targets
from scarabs.data.loader import evaluation_batches

Observed = dict[str, np.ndarray]
_MOST_TRAINING_ROWS = 1 << 18


def _training_labels(targets: Targets, train: Split) -> tuple[np.ndarray, np.ndarray]:
    """The labels and weights of all rows, or of an even sample of many."""
    table = train.bounded_sample(_MOST_TRAINING_ROWS)
    labels = column_matrix(table, "labels")
    weights = column_matrix(table, "weights") if targets.weight else None
    return labels, targets.training_weights(labels, weights)


def observe_constant(targets: Targets, train: Split, valid: Split, batch_size: int) -> Observed:
    """What a task would observe of a model that gives every row the training rows' mean, or their classes' shares."""
    logits = targets.constant_logits(*_training_labels(targets, train))
    parts = []
    for examples in evaluation_batches(valid, batch_size, 0, 1):
        table = examples.table
        observed = targets.observe(np.tile(logits, (len(table), 1)), column_matrix(table, "labels").copy())
        others = [name for name in ("weights", "groups") if name in table.column_names]
        parts.append(observed | {name: column_matrix(table, name).copy() for name in others})
    whole = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return targets.with_thresholds(whole, targets.choose_thresholds(whole))


class TableCalibrator:
    def __init__(self, targets: Targets, rest: Split | None, are_latest: bool) -> None:
        self.targets, self.are_latest = targets, are_latest
        self.rates: dict[int, tuple[float, int]] = {}
        heads = [label.head() for label in targets.labels]
        starts = np.cumsum([0, *(head["size"] for head in heads)]).tolist()
        self.outputs = starts[-1]
        # For each binary label, the place of its logit.
        self.places = {at: starts[at] for at, head in enumerate(heads) if head["kind"] == "binary"}
        if rest:
            labels, weights = _training_labels(targets, rest)
            chances = sigmoid(targets.constant_logits(labels, weights))
            self.rates = {at: (chances[place], int((labels[:, at] >= 0).sum())) for at, place in self.places.items()}

    def __call__(self, model: Any, observed: Observed, earlier: Any) -> tuple[Observed, Any]:
        """Rows that a model has learnt cannot show that it is too sure, so there the `earlier` scales are kept."""
        import torch

        if model.config.calibration:  # these weights have been calibrated already
            return observed, model.config.calibration
        pairs, logits = [[1.0, 0.0] for _ in range(self.outputs)], {}
        for at, place in self.places.items():
            logits[place], labels = observed[f"{at}/logits"], observed["labels"][:, at]
            known = labels >= 0
            weights = observed["weights"][known, 0] if "weights" in observed else np.ones(known.sum())
            scale = earlier[place][0] if earlier and len(earlier) == self.outputs else None
            own = logits[place][known], labels[known].astype(np.float64), weights.astype(np.float64)
            pair = calibration(*own, scale, self.rates.get(at), self.are_latest)
            pairs[place] = [round(number, 4) for number in pair]  # so that the order of a sum seldom shows
        # Through the model's own arithmetic, so that these are the very scores of the saved model.
        model.config.calibration = [pairs[place] for place in logits]
        calibrated = model.calibrated(torch.from_numpy(np.stack(list(logits.values()), 1))).numpy()
        model.config.calibration = pairs
        for column, at in enumerate(self.places):
            observed = observed | self.targets.observe_label(at, calibrated[:, column : column + 1], observed["labels"])
        return observed, pairs
