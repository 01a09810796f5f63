"""The labels of a text or an image, as transformers' classifiers have them: one class, any of several, or a score."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.core.errors import quoted, suggestion
from scarabs.data.cells import Cells
from scarabs.data.labels.base import Metrics, Observed, named_predictions
from scarabs.data.labels.reading import FLAGS, flag_in, key_of, number_in, several, single

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Outputs(ABC):
    kind: ClassVar[str]
    problem_type: ClassVar[str]
    roles: list[str]  # of the columns that hold them
    names: list[str]  # in the model's config

    @property
    @abstractmethod
    def signs(self) -> dict[str, int]: ...

    @abstractmethod
    def encode(self, cells: Cells) -> list[float]: ...

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
        """Of each row. `weights` has one for each name."""

    @abstractmethod
    def observe(self, logits: np.ndarray, targets: np.ndarray | None) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def metrics(self, observed: Observed) -> Metrics: ...

    @abstractmethod
    def predictions(self, observed: Observed) -> dict[str, Any]: ...

    @abstractmethod
    def truths(self, observed: Observed) -> dict[str, Any]: ...

    @abstractmethod
    def scores(self, logits: Tensor) -> dict[str, Tensor]:
        """The numbers among the predictions, for an exported graph."""

    @abstractmethod
    def summary(self) -> str: ...


@dataclass(frozen=True)
class Classes(Outputs):
    values: list[Any]  # as the user wrote them
    counts: list[int]
    rows: int
    are_named: bool = False  # whether the values are the numbers from 0, and the files gave their names

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: at for names in (self.names, map(key_of, self.values)) for at, name in enumerate(names)}

    def number_of(self, cells: Cells, value: Any) -> int:
        if (number := self._numbers.get(key_of(value))) is None:
            known = self.names if self.are_named and isinstance(value, str) else map(key_of, self.values)
            hint = suggestion(key_of(value), known, "labels")
            raise cells.bad(self.roles[0], f"the training rows do not have the label {quoted(value)}. {hint}")
        return number

    @abstractmethod
    def weights(self, stated: Mapping[int, float] | None) -> np.ndarray:
        """For each class. Without stated ones, they balance the classes."""


@dataclass(frozen=True)
class OneOf(Classes):
    kind, problem_type = "class", "single_label_classification"

    @property
    def signs(self) -> dict[str, int]:
        return {"accuracy": 1, "macro_f1": 1, "log_loss": -1} | ({"roc_auc": 1} if len(self.names) == 2 else {})

    def encode(self, cells: Cells) -> list[float]:
        return [self.number_of(cells, single(cells, self.roles[0]))]

    def weights(self, stated: Mapping[int, float] | None) -> np.ndarray:
        counts = np.maximum(self.counts, 1)
        weights = 1 / counts if stated is None else np.array([stated.get(at, 1.0) for at in range(len(counts))])
        return weights / max(np.average(weights, weights=self.counts), 1e-30)

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, targets[:, 0].long(), weights, reduction="none", label_smoothing=smoothing)

    def observe(self, logits: np.ndarray, targets: np.ndarray | None) -> dict[str, np.ndarray]:
        logs = logits - np.logaddexp.reduce(logits.astype(np.float64), 1, keepdims=True)
        observed = {"best": logs.argmax(1), "probability": np.exp(logs[:, 1] if len(self.names) == 2 else logs.max(1))}
        if targets is None:
            return observed
        truth = targets[:, 0].astype(np.intp)
        return observed | {"truth": truth, "loss": -logs[np.arange(len(logs)), truth]}

    def metrics(self, observed: Observed) -> Metrics:
        best, truth = observed["best"], observed["truth"]
        found = {
            "accuracy": metrics.mean(best == truth),
            "macro_f1": metrics.macro_f1(best, truth),
            "log_loss": metrics.mean(observed["loss"]),
        }
        is_binary = len(self.names) == 2
        return found | ({"roc_auc": metrics.roc_auc(observed["probability"], truth, 1 - truth)} if is_binary else {})

    def predictions(self, observed: Observed) -> dict[str, Any]:
        found = {"prediction": pa.array(self.values).take(observed["best"]), "probability": observed["probability"]}
        return named_predictions(found, self.names if self.are_named else [])

    def truths(self, observed: Observed) -> dict[str, Any]:
        return {"label": pa.array(self.values).take(observed["truth"]).to_numpy(zero_copy_only=False)}

    def scores(self, logits: Tensor) -> dict[str, Tensor]:
        return {"probability": logits.softmax(1)[:, 1] if len(self.names) == 2 else logits.softmax(1).amax(1)}

    def summary(self) -> str:
        return f"{len(self.names):,} classes" + f", {quoted(self.names[1])} the positive" * (len(self.names) == 2)


@dataclass(frozen=True)
class AnyOf(Classes):
    """A list of the classes that apply."""

    kind, problem_type = "set", "multi_label_classification"

    @property
    def signs(self) -> dict[str, int]:
        return {"accuracy": 1, "macro_f1": 1, "micro_f1": 1, "log_loss": -1}

    def encode(self, cells: Cells) -> list[float]:
        chosen = {self.number_of(cells, item) for item in several(cells, self.roles[0], True) or ()}
        return [float(at in chosen) for at in range(len(self.names))]

    def weights(self, stated: Mapping[int, float] | None) -> np.ndarray:
        """Of each class's positive rows, beside its negative ones."""
        if stated is None:
            return np.maximum(self.rows - np.array(self.counts), 1) / np.maximum(self.counts, 1)
        return np.array([stated.get(at, 1.0) for at in range(len(self.names))])

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits as entropy

        return entropy(logits, targets * (1 - smoothing) + smoothing / 2, reduction="none", pos_weight=weights).sum(1)

    def observe(self, logits: np.ndarray, targets: np.ndarray | None) -> dict[str, np.ndarray]:
        return {"logits": logits} | ({} if targets is None else {"truth": targets > 0.5})

    def metrics(self, observed: Observed) -> Metrics:
        """A row is right if all of its labels are."""
        chosen, truth = observed["logits"] >= 0, observed["truth"]
        right, mentions = 2 * (chosen & truth).sum(0), chosen.sum(0) + truth.sum(0)
        return {
            "accuracy": metrics.mean((chosen == truth).all(1)),
            "macro_f1": metrics.mean(right[mentions > 0] / mentions[mentions > 0]),
            "micro_f1": float(right.sum() / mentions.sum()) if mentions.any() else None,
            "log_loss": metrics.log_loss(observed["logits"].ravel(), truth.ravel()),
        }

    def _listed(self, chosen: np.ndarray, items: Any) -> pa.Array:
        return pa.ListArray.from_arrays(np.append(0, chosen.sum(1).cumsum()).astype(np.int32), items)

    def _written(self, chosen: np.ndarray) -> pa.Array:
        return self._listed(chosen, pa.array(self.values).take(chosen.nonzero()[1]))

    def predictions(self, observed: Observed) -> dict[str, Any]:
        chosen = observed["logits"] >= 0
        probabilities = self._listed(chosen, metrics.sigmoid(observed["logits"][chosen]))
        found = {"prediction": self._written(chosen), "probability": probabilities}
        return named_predictions(found, self.names if self.are_named else [])

    def truths(self, observed: Observed) -> dict[str, Any]:
        return {"label": self._written(observed["truth"]).to_pylist()}

    def scores(self, logits: Tensor) -> dict[str, Tensor]:
        return {"probabilities": logits.sigmoid()}

    def summary(self) -> str:
        return f"any of {len(self.names):,} classes"


@dataclass(frozen=True)
class Vector(AnyOf):
    """A list with a 0 or a 1 for every class."""

    kind = "vector"

    def encode(self, cells: Cells) -> list[float]:
        flags = [FLAGS.get(key_of(item), -1) for item in several(cells, self.roles[0], True) or ()]
        if len(flags) != len(self.names) or -1 in flags:
            raise cells.bad(self.roles[0], f"the training rows have a 0 or 1 for each of {len(self.names)} classes.")
        return list(flags)

    def _written(self, chosen: np.ndarray) -> pa.Array:
        return self._listed(np.ones_like(chosen), chosen.ravel().astype(np.int64))

    def predictions(self, observed: Observed) -> dict[str, Any]:
        logits = observed["logits"]
        probabilities = self._listed(np.ones(logits.shape, bool), metrics.sigmoid(logits).ravel())
        return {"prediction": self._written(logits >= 0), "probability": probabilities}


@dataclass(frozen=True)
class Columns(AnyOf):
    """A column for every class. `values` holds each one's spellings of no and yes."""

    kind = "columns"

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.names)}

    def encode(self, cells: Cells) -> list[float]:
        return [flag_in(cells, role) for role in self.roles]

    def _flags(self, at: int, chosen: np.ndarray) -> pa.Array:
        return pa.array(self.values[at]).take(chosen[:, at].astype(np.int8))

    def predictions(self, observed: Observed) -> dict[str, Any]:
        logits, columns = observed["logits"], {}
        for at, name in enumerate(self.names):
            columns[f"{name}_prediction"] = self._flags(at, logits >= 0)
            columns[f"{name}_probability"] = metrics.sigmoid(logits[:, at])
        return columns

    def truths(self, observed: Observed) -> dict[str, Any]:
        flags = {name: self._flags(at, observed["truth"]) for at, name in enumerate(self.names)}
        return {f"{name}_label": column.to_numpy(zero_copy_only=False) for name, column in flags.items()}


@dataclass(frozen=True)
class Score(Outputs):
    """The model's output is in the user's own unit, so that transformers alone gives the same."""

    kind, problem_type = "number", "regression"
    mean: float
    deviation: float
    lowest: float
    highest: float

    @property
    def signs(self) -> dict[str, int]:
        return {"spearman": 1, "pearson": 1, "rmse": -1}

    def encode(self, cells: Cells) -> list[float]:
        value = single(cells, self.roles[0])
        if (number := number_in(cells, value)) is None or abs(number) > 1e30:
            raise cells.bad(self.roles[0], f"{quoted(value)} is not a score. For decimal commas, set data.decimal=','.")
        return [number]

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
        return ((logits - targets)[:, 0] / self.deviation).square()

    def observe(self, logits: np.ndarray, targets: np.ndarray | None) -> dict[str, np.ndarray]:
        found = {"score": logits} | ({} if targets is None else {"truth": targets})
        return {name: column[:, 0].astype(np.float64) for name, column in found.items()}

    def metrics(self, observed: Observed) -> Metrics:
        both = observed["score"], observed["truth"]
        rmse = float(np.sqrt(np.mean(np.subtract(*both) ** 2)))
        return {"spearman": metrics.spearman(*both), "pearson": metrics.pearson(*both), "rmse": rmse}

    def predictions(self, observed: Observed) -> dict[str, Any]:
        return {"prediction": observed["score"]}

    def truths(self, observed: Observed) -> dict[str, Any]:
        return {"label": observed["truth"]}

    def scores(self, logits: Tensor) -> dict[str, Tensor]:
        return {"prediction": logits[:, 0]}

    def summary(self) -> str:
        return f"a score from {self.lowest:g} to {self.highest:g}"


KINDS: dict[str, Any] = {kind.kind: kind for kind in (OneOf, AnyOf, Vector, Columns, Score)}
