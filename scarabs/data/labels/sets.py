"""A text's or an image's label that names any number of classes, in the three ways that files write it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.core.metrics import Weights
from scarabs.data.cells import Cells
from scarabs.data.labels.base import Metrics, Observed, chosen_of
from scarabs.data.labels.classes import Classes
from scarabs.data.labels.reading import FLAGS, flag_in, key_of, several


@dataclass(frozen=True)
class SetLabel(Classes):
    """A list of the classes that apply."""

    kind = "set"
    problem_type = "multi_label_classification"

    def encode_row(self, cells: Cells) -> list[float]:
        chosen = {self._number_of(cells, item) for item in several(cells, self.roles[0], True) or ()}
        return [float(at in chosen) for at in range(len(self.classes))]

    @property
    def head_kind(self) -> str:
        return "set"

    @property
    def signs(self) -> Mapping[str, int]:
        return {"accuracy": 1, "macro_f1": 1, "micro_f1": 1, "log_loss": -1}

    def class_weights(self, stated: Mapping[int, float] | None) -> np.ndarray:
        """Of each class's positive rows, beside its negative ones. Without stated ones, they balance the two."""
        if stated is None:
            return np.maximum(self.rows - np.array(self.counts), 1) / np.maximum(self.counts, 1)
        return np.array([stated.get(at, 1.0) for at in range(len(self.classes))])

    def initial_logits(self) -> list[float]:
        """What no training row shows counts as half a row, so that the log loss is finite."""
        return np.log(np.maximum(self.counts, 0.5) / np.maximum(self.rows - np.array(self.counts), 0.5)).tolist()

    def observe(self, logits: np.ndarray, labels: np.ndarray | None) -> dict[str, np.ndarray]:
        return {"logits": logits}

    def metrics(self, observed: Observed, weights: Weights = None, groups: np.ndarray | None = None) -> Metrics:
        """A row is right if all of its labels are."""
        chosen, truth = observed["logits"] >= 0, observed["labels"]
        right, mentions = 2 * (chosen & truth).sum(0), chosen.sum(0) + truth.sum(0)
        return {
            "accuracy": metrics.mean((chosen == truth).all(1)),
            "macro_f1": metrics.mean(right[mentions > 0] / mentions[mentions > 0]),
            "micro_f1": float(right.sum() / mentions.sum()) if mentions.any() else None,
            "log_loss": metrics.log_loss(observed["logits"].ravel(), truth.ravel()),
        }

    def _written(self, chosen: np.ndarray) -> pa.Array:
        return _lists(chosen, pa.array(self.values).take(chosen.nonzero()[1]))

    def predictions(self, observed: Observed) -> dict[str, Any]:
        chosen = observed["logits"] >= 0
        probabilities = _lists(chosen, metrics.sigmoid(observed["logits"][chosen]))
        return self._with_names({"prediction": self._written(chosen), "probability": probabilities})

    def truths(self, observed: Observed) -> dict[str, Any]:
        return {"label": self._written(observed["labels"]).to_pylist()}

    def scores(self, logits: Any) -> dict[str, Any]:
        return {"probabilities": logits.sigmoid()}

    def summary(self) -> str:
        return f"any of {len(self.classes):,} classes"


@dataclass(frozen=True)
class VectorLabel(SetLabel):
    """A list with a 0 or a 1 for every class."""

    kind = "vector"

    def encode_row(self, cells: Cells) -> list[float]:
        flags = [FLAGS.get(key_of(item), -1) for item in several(cells, self.roles[0], True) or ()]
        if len(flags) != len(self.classes) or -1 in flags:
            raise cells.bad(self.roles[0], f"the training rows have a 0 or 1 for each of {len(self.classes)} classes.")
        return list(flags)

    def _written(self, chosen: np.ndarray) -> pa.Array:
        return _lists(np.ones_like(chosen), chosen.ravel().astype(np.int64))

    def predictions(self, observed: Observed) -> dict[str, Any]:
        logits = observed["logits"]
        probabilities = _lists(np.ones(logits.shape, bool), metrics.sigmoid(logits).ravel())
        return {"prediction": self._written(logits >= 0), "probability": probabilities}


@dataclass(frozen=True)
class ColumnsLabel(SetLabel):
    """A column for every class. `values` holds each one's spellings of no and yes."""

    kind = "columns"

    def encode_row(self, cells: Cells) -> list[float]:
        return [flag_in(cells, role) for role in self.roles]

    def positives(self) -> dict[str, Any]:
        return {f"{name}_": yes for name, (_, yes) in zip(self.classes, self.values, strict=True)}

    def predictions(self, observed: Observed) -> dict[str, Any]:
        columns = {}
        for name, pair, logits in zip(self.classes, self.values, observed["logits"].T, strict=True):
            columns[f"{name}_prediction"] = pa.array(pair).take((logits >= 0).astype(np.int8))
            columns[f"{name}_probability"] = metrics.sigmoid(logits)
        return columns

    def truths(self, observed: Observed) -> dict[str, Any]:
        columns = zip(self.classes, self.values, observed["labels"].T, strict=True)
        return {f"{name}_label": chosen_of(pa.array(pair), flags) for name, pair, flags in columns}


def _lists(chosen: np.ndarray, items: Any) -> pa.Array:
    """A list for each row, with as many of the items as it has chosen."""
    return pa.ListArray.from_arrays(np.append(0, chosen.sum(1).cumsum()).astype(np.int32), items)
