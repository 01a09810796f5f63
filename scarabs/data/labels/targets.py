"""A table's labels together, with the columns that weigh and group its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core import metrics
from scarabs.core.hashing import hash_text
from scarabs.data import values
from scarabs.data.labels.base import Label, Metrics, Observed, refuse_missing
from scarabs.data.labels.decisions import Decision, Rule
from scarabs.data.labels.number import NumberLabel
from scarabs.data.labels.quantiles import QuantileLabel
from scarabs.data.labels.scan import KINDS, TableLabel, row_weights
from scarabs.data.labels.tweedie import TweedieLabel
from scarabs.data.source import BadValue, column_of, in_column

Thresholds = Sequence[float | None] | None  # for each label, the one that a model's validation rows gave
_TRIMMED_SHARE = 0.01
_OF_LOSS = {"quantile": QuantileLabel, "poisson": TweedieLabel, "tweedie": TweedieLabel}


@dataclass(frozen=True)
class Targets:
    labels: list[TableLabel]
    weight: str | None = None
    mean_weight: float = 1.0  # divided out, so that the size of the weights does not change the penalties' share
    group_by: str | None = None
    starts: list[float] | None = None  # with weights, the first logits
    # Of two binary labels: the rows that have the second without the first, and else its logit given the first.
    second_alone: int = 0
    second_start: float | None = None
    kept_negatives: float = 1.0  # the share of them that the training rows have
    class_weights: str | dict[str, float] | None = None  # this and `threshold` are as in the section `train`
    threshold: Rule | None = None
    class_sizes: list[list[float]] | None = None  # with class weights: the training rows of each label's classes

    @cached_property
    def decisions(self) -> dict[int, Decision]:
        """By a label's place, for those whose prediction is not simply their likeliest class."""
        found = {}
        for at, label in enumerate(self.labels):
            has_two = label.head_kind == "binary"
            weights, rule = self._weights_of_classes(at), self.threshold if has_two else None
            if weights is not None or rule:
                found[at] = Decision(has_two, weights, rule)
        return found

    def _weights_of_classes(self, at: int) -> np.ndarray | None:
        label = self.labels[at]
        if not self.class_weights or isinstance(label, NumberLabel):
            return None
        sizes = np.array(self.class_sizes[at]) if self.class_sizes else np.ones(len(label.names()))
        weights = 1 / sizes
        if isinstance(self.class_weights, dict):
            stated = {class_number(label, name): weight for name, weight in self.class_weights.items()}
            weights = np.array([stated.get(number, 1.0) for number in range(len(sizes))])
        return weights / np.average(weights, weights=sizes)

    @property
    def optional_columns(self) -> list[str]:
        return [name for name in (self.weight, self.group_by) if name]

    def prefix(self, label: Label) -> str:
        return f"{label.name}_" if len(self.labels) > 1 else ""

    def encode(self, table: pa.Table) -> dict[str, np.ndarray]:
        """Matrices of 32-bit values."""
        columns = []
        for label in self.labels:
            with in_column(label.name):
                columns.append(label.encode(values.number_column(table, label.name)))
                if len(self.labels) == 1:
                    refuse_missing(np.isnan(columns[0]))
        encoded = {"labels": np.stack(columns, 1)} if columns else {}
        if self.weight:
            has_weights = self.weight in table.column_names
            weights = row_weights(table, self.weight) / self.mean_weight if has_weights else np.ones(len(table))
            encoded["weights"] = weights.astype(np.float32)[:, None]
        if self.group_by:
            encoded["groups"] = hashed_keys(table, self.group_by)[:, None].view(np.int32)
        return encoded

    def training_weights(self, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """What each training row stands for among all rows."""
        weights = np.ones(len(labels)) if weights is None else weights[:, 0].astype(np.float64)
        return np.where(labels[:, 0] == 0, weights / self.kept_negatives, weights)

    def constant_logits(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The best prediction for rows of which nothing is known: the mean, or each class's share."""
        logits: list[float] = []
        for label, own in zip(self.labels, labels.T, strict=True):
            head = label.head()
            known = ~np.isnan(own) if head["kind"] == "number" else own >= 0
            if isinstance(label, NumberLabel):
                logits += label.constant_logits(own[known], weights[known])
                continue
            sums = np.bincount(own[known].astype(np.intp), weights[known], max(head["size"], 2))
            logs = np.log(np.maximum(sums / max(sums.sum(), 1e-12), 1e-9))
            logits += [logs[1] - logs[0]] if head["kind"] == "binary" else logs.tolist()
        return np.array(logits, np.float32)

    def by_label(self, logits: np.ndarray) -> list[np.ndarray]:
        return np.split(logits, np.cumsum([label.head()["size"] for label in self.labels])[:-1], axis=1)

    def observe(
        self, logits: np.ndarray, labels: np.ndarray | None, chosen: Thresholds = None
    ) -> dict[str, np.ndarray]:
        observed: dict[str, np.ndarray] = {}
        for at, own in enumerate(self.by_label(logits)):
            observed |= self.observe_label(at, own, labels, chosen)
        return observed | ({} if labels is None else {"labels": labels})

    def observe_label(
        self, at: int, logits: np.ndarray, labels: np.ndarray | None, chosen: Thresholds = None
    ) -> dict[str, np.ndarray]:
        """From one label's logits, and the columns of all labels."""
        truth = None if labels is None else labels[:, at]
        found = self.labels[at].observe(logits, truth)
        if decision := self.decisions.get(at):
            found |= decision.observe(logits, truth, chosen[at] if chosen else None)
        return {f"{at}/{key}": rows for key, rows in found.items()}

    def choose_thresholds(self, observed: Observed) -> list[float | None]:
        chosen: list[float | None] = [None] * len(self.labels)
        weights = observed["weights"][:, 0] if self.weight else None
        for at, decision in self.decisions.items():
            if decision.needs_validation:
                chosen[at] = decision.choose_threshold(observed[f"{at}/logits"], observed["labels"][:, at], weights)
        return chosen

    def with_thresholds(self, observed: Observed, chosen: Thresholds) -> dict[str, np.ndarray]:
        """The same labelled rows, decided anew."""
        decided = dict(observed)
        for at, decision in self.decisions.items():
            if decision.needs_validation:
                decided |= self.observe_label(at, observed[f"{at}/logits"][:, None], observed["labels"], chosen)
        return decided

    def _signs_of(self, at: int) -> dict[str, int]:
        label, decision = self.labels[at], self.decisions.get(at)
        signs = {name: sign for name, sign in label.signs.items() if name != "group_auc" or self.group_by}
        if decision and decision.weights is not None and label.kind == "class":
            return decision.signs | signs  # an unweighted metric would choose the model that has heeded them least
        return signs | (decision.signs if decision else {})

    def _headlines(self, kind: str) -> dict[str, int]:
        """The first two metrics of the labels of a kind."""
        first = next(at for at, label in enumerate(self.labels) if label.kind == kind)
        return dict(list(self._signs_of(first).items())[:2])

    def signs(self, kind: str) -> dict[str, int]:
        """The metrics that can choose a model. With several labels, means over those of this kind come first."""
        signs = self._headlines(kind)
        for at, label in enumerate(self.labels):
            signs |= {self.prefix(label) + name: sign for name, sign in self._signs_of(at).items()}
        return signs

    def metrics(self, observed: Observed, kind: str) -> Metrics:
        each: Metrics = {}
        for at, label in enumerate(self.labels):
            is_missing = np.isnan(observed["labels"][:, at])
            present = ~is_missing if is_missing.any() else slice(None)  # which copies nothing
            weights = observed["weights"][present, 0].astype(np.float64) if self.weight else None
            groups = observed["groups"].view(np.int64)[present, 0] if self.group_by else None
            own = {key: rows[present] for key, rows in _own(observed, at).items()}
            found = label.metrics(own, weights, groups)
            if decision := self.decisions.get(at):
                found |= {name: value for name, value in decision.metrics(own, weights).items() if name not in found}
            each |= {self.prefix(label) + name: value for name, value in found.items()}
        means = {}
        for name in self._headlines(kind):
            found_values = [each[self.prefix(label) + name] for label in self.labels if label.kind == kind]
            defined = [value for value in found_values if value is not None]
            means[name] = sum(defined) / len(defined) if defined else None
        return means | each

    def trimmed_rmse(self, observed: Observed) -> float | None:
        """Of a single numeric label, without the rows that add most to it."""
        if len(self.labels) > 1:
            return None
        (truths,) = self.truths(observed).values()
        squares = (np.asarray(self.predictions(observed)["prediction"]) - np.asarray(truths)) ** 2
        if self.weight:
            squares = squares * observed["weights"][:, 0]
        kept = np.argsort(squares, kind="stable")[: int(len(squares) * (1 - _TRIMMED_SHARE))]
        if not len(kept):
            return None
        return self.metrics({name: rows[kept] for name, rows in observed.items()}, NumberLabel.kind)["rmse"]

    def _prefixed(self, columns: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Each label's columns, in one mapping."""
        pairs = zip(self.labels, columns, strict=True)
        return {self.prefix(label) + name: column for label, own in pairs for name, column in own.items()}

    def predictions(self, observed: Observed) -> dict[str, Any]:
        return self._prefixed([label.predictions(_own(observed, at)) for at, label in enumerate(self.labels)])

    def probabilities(self, logits: np.ndarray) -> dict[str, Any]:
        """A column for each class of each label, named as the class is."""
        columns = []
        for label, own in zip(self.labels, self.by_label(logits), strict=True):
            own = np.hstack([np.zeros_like(own), own]) if label.head_kind == "binary" else own
            names = [label.class_names[int(name)] for name in label.names()] if label.class_names else label.names()
            chances = np.exp(metrics.log_softmax(own)).T if names else []
            columns.append({f"probability_{name}": column for name, column in zip(names, chances, strict=True)})
        return self._prefixed(columns)

    def explained(self, logits: np.ndarray, chosen: Observed) -> np.ndarray:
        """(rows, labels) of a number's prediction, or the probability of the positive or the `best` chosen class."""
        columns = []
        for at, (label, own) in enumerate(zip(self.labels, self.by_label(logits), strict=True)):
            if label.head_kind == "class":
                columns.append(np.exp(metrics.log_softmax(own)[np.arange(len(own)), chosen[f"{at}/best"]]))
            elif label.head_kind == "binary":
                columns.append(metrics.sigmoid(own[:, 0]))
            else:
                columns.append(label.predictions(label.observe(own, None))["prediction"])
        return np.stack(columns, 1)

    def truths(self, observed: Observed) -> dict[str, Any]:
        return self._prefixed([label.truths(_own(observed, at)) for at, label in enumerate(self.labels)])

    def positives(self) -> dict[str, Any]:
        return self._prefixed([label.positives() for label in self.labels])

    def scores(self, logits: Any, chosen: Thresholds = None) -> dict[str, Any]:
        parts = logits.split([label.head()["size"] for label in self.labels], 1)
        columns = [label.scores(own) for label, own in zip(self.labels, parts, strict=True)]
        for at, decision in self.decisions.items():
            columns[at] |= decision.scores(parts[at], chosen[at] if chosen else None)
        return self._prefixed(columns)

    def describe(self) -> dict[str, Any]:
        """As JSON values."""
        others = {key.name: value for key in fields(self)[1:] if (value := getattr(self, key.name)) != key.default}
        return {"labels": list(map(_described, self.labels)), **others}

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> Self:
        labels = list(map(_restored, described["labels"]))
        return cls(labels, **{key.name: described[key.name] for key in fields(cls)[1:] if key.name in described})

    def renamed(self, names: list[str]) -> Self:
        return replace(self, labels=[replace(old, name=name) for old, name in zip(self.labels, names, strict=True)])


def _described(label: Label) -> dict[str, Any]:
    """An empty `class_names` and the kind `binary` are left out, so that stored models keep their identity."""
    entry: dict[str, Any] = {"name": label.name}
    if label.class_names:
        entry["class_names"] = label.class_names
    entry |= {key: getattr(label, key) for key in label.stored}
    return entry if label.kind == "binary" else entry | {"kind": label.kind}


def _restored(described: Mapping[str, Any]) -> TableLabel:
    entry = dict(described)
    kind = KINDS[entry.pop("kind", "binary")]
    return (_OF_LOSS[entry["loss"]] if "loss" in entry else kind)(**entry)


def class_number(label: TableLabel, name: str) -> int | None:
    """The place of a class that a job names, in any spelling that a file could use."""
    if isinstance(label, NumberLabel):
        return None
    name = str(label.class_names.index(name)) if name in label.class_names else name
    try:
        (number,) = label.encode(pa.array([name]))
    except BadValue:
        return None
    return int(number) if number >= 0 else None


def _own(observed: Observed, at: int) -> dict[str, np.ndarray]:
    own = {key.removeprefix(f"{at}/"): rows for key, rows in observed.items() if key.startswith(f"{at}/")}
    return own | {"labels": observed["labels"][:, at]} if "labels" in observed else own


def hashed_keys(table: pa.Table, name: str | None, normalize: bool = False) -> np.ndarray:
    """A 64-bit hash of each row's value, and 0 for a row without one."""
    if name is None or name not in table.column_names:
        return np.zeros(len(table), np.uint64)
    with in_column(name):
        found = values.keys(column_of(table, name), normalize)
    return np.where(pc.binary_length(found.texts).to_numpy() > 0, hash_text(found.texts), 0)[found.codes]
