"""What the tasks that give a text, a pair or an image its labels share."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.labels.classes import ClassLabel
from scarabs.data.labels.finding import RowLabel, count_labels, found_label
from scarabs.data.labels.number import NumberLabel
from scarabs.data.labels.sets import ColumnsLabel, SetLabel, VectorLabel
from scarabs.data.source import Source
from scarabs.data.split_samples import cells_in
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.model_source import Transformers
from scarabs.training.tasks import rows as row_reading
from scarabs.training.tasks.encoder import Encoder, Roles
from scarabs.training.tasks.objective import Metrics, Objective, Observed

if TYPE_CHECKING:
    import torch


KEY_GROUPS = ("labels", "label kinds", "classifier", "smoothing")
# Which of these a classifier has depends on its labels.
METRICS = ("accuracy", "macro_f1", "micro_f1", "log_loss", "roc_auc", "spearman", "pearson", "rmse")
_WITH_CLASSES = {kind.kind: kind for kind in (ClassLabel, SetLabel, VectorLabel, ColumnsLabel)}
_OF_A_SCORE = ("mean", "deviation", "lowest", "highest")


class ClassifierRoles(Roles):
    def columns(self, job: Job, source: Source) -> dict[str, str]:
        """`data.labels` may name the label, or a column for each of several."""
        names, labels = super().columns(job, source), job.data.labels
        if len(labels) > 1:
            return {role: names[role] for role in self.inputs} | {f"label {name}": name for name in labels}
        return names | ({"label": labels[0]} if labels else {})


# The encoder of a classifier has `label`, its entry in preprocessing.json, and `head_labels`, the same as a `Label`.


def stored_labels(encoder: Any) -> RowLabel:
    entry = encoder.label
    roles, names = entry["roles"], entry["names"]
    if entry["kind"] == NumberLabel.kind:
        return NumberLabel(names[0], *(entry[key] for key in _OF_A_SCORE), roles=roles)
    kind = _WITH_CLASSES[entry["kind"]]
    class_names = names if entry.get("are_named") else []
    # The name of their column is not stored with classes, and is not needed once they are found.
    return kind(roles[0], names, entry["counts"], entry["values"], entry["rows"], roles=roles, class_names=class_names)


def set_labels(encoder: Any, label: RowLabel) -> None:
    encoder.head_labels = label
    encoder.label = {"kind": label.kind, "roles": label.roles, "names": label.names()}
    if isinstance(label, NumberLabel):
        encoder.label |= {key: getattr(label, key) for key in _OF_A_SCORE}
    else:
        encoder.label |= {"values": label.values, "counts": label.counts, "rows": label.rows}
        encoder.label["are_named"] = bool(label.class_names)


def find_labels(encoder: Encoder, job: Job, shares: Sequence[Share], mapper: Mapper) -> RowLabel:
    columns = {role: name for role, name in encoder.names.items() if role not in encoder.roles.inputs}
    if odd := [name for name in job.data.label_kinds if name not in columns.values()]:
        hint = suggestion(odd[0], columns.values(), "labels")
        raise InputError(f"data.label_kinds names {quoted(odd[0])}, which is not a label. {hint}")
    first = next(iter(columns.values()))
    stated = job.data.label_kinds.get(first, "number" if "score" in columns else None)
    training, held_out = row_reading.scan(encoder, partial(count_labels, list(columns), stated), shares, mapper)
    class_names = shares[0].piece.source.class_names(first)
    # All rows tell the kind of the label and its classes. Only those that are trained on are counted.
    if isinstance(found_label(training + held_out, columns, stated, class_names), NumberLabel):
        return found_label(training, columns, "number", class_names)
    training.update(dict.fromkeys(held_out, 0))
    return found_label(training, columns, stated or "class", class_names)


def class_values(encoder: Any) -> dict[str, dict[str, Any]]:
    label = encoder.head_labels
    if isinstance(label, NumberLabel | ColumnsLabel | VectorLabel):
        return {}
    numbers, values = range(len(label.classes)), dict(zip(label.classes, label.values, strict=True))
    # Another program's model has its names as values, and also takes their numbers.
    if label.classes == list(map(str, numbers)) and isinstance(label.values[0], str):
        values = dict(zip(label.values, numbers, strict=True))
    return {encoder.names[label.roles[0]]: values}


def observe(label: RowLabel, logits: np.ndarray, targets: np.ndarray | None) -> dict[str, np.ndarray]:
    """`targets` has what `encode_row` gave for each row."""
    if targets is None:
        return label.observe(logits, None)
    labels = targets > 0.5 if isinstance(label, SetLabel) else targets[:, 0]
    return label.observe(logits, labels) | {"labels": labels}


def constant_baseline(encoder: Any, valid: Split) -> Metrics:
    """The mean score, or each class's share of the training rows, for every row."""
    label = encoder.head_labels
    targets = np.array(list(cells_in(valid, "targets", encoder.window_rows())))
    found = label.metrics(observe(label, np.tile(label.initial_logits(), (len(targets), 1)), targets))
    # A constant has no correlation to compute, and a guess has none on average.
    return found | {"spearman": 0.0, "pearson": 0.0} if isinstance(label, NumberLabel) else found


def _has_fitting_output(model_source: Transformers, job: Job, score: NumberLabel) -> bool:
    """Whether the job's model gives one number, in about the unit of this score."""
    earlier = {"mean": 0, "deviation": 1} | model_source.start(job).record().get("label", {})
    same_centre = abs(earlier["mean"] - score.mean) < 5 * score.deviation
    same_scale = score.deviation / 10 < earlier["deviation"] < score.deviation * 10
    return same_centre and same_scale and model_source.start_config(job).num_labels == 1


def has_trained_head(encoder: Any, job: Job) -> bool:
    labels = encoder.head_labels
    if isinstance(labels, NumberLabel) and not _has_fitting_output(encoder.model_source, job, labels):
        return False
    return encoder.model_source.starts_trained(job)


class Classification(Objective):
    """All of a classifier's objective but how its model is called."""

    model_source: Transformers
    key_groups = KEY_GROUPS
    _weights: Any = None
    _smoothing = 0.0

    @property
    def head_labels(self) -> RowLabel:
        return self.encoder.head_labels

    @property
    def metric_signs(self) -> Mapping[str, int]:  # type: ignore[override]
        return self.head_labels.signs

    def possible_metrics(self, job: Job) -> Collection[str]:
        return METRICS

    def _class_weights(self, job: Job) -> np.ndarray | None:
        stated = job.train.class_weights
        if not (stated or job.train.label_smoothing):
            return None
        if isinstance(label := self.head_labels, NumberLabel):
            raise InputError("train.class_weights and train.label_smoothing need classes, and the label is a score.")
        if not isinstance(stated, dict):
            return label.class_weights(None) if stated else None
        known = {str(key): at for keys in (label.classes, label.values) for at, key in enumerate(keys)}
        if odd := [name for name in stated if name not in known]:
            hint = suggestion(odd[0], label.classes, "classes")
            raise InputError(f"train.class_weights names {quoted(odd[0])}, which is not a class. {hint}")
        return label.class_weights({known[name]: weight for name, weight in stated.items()})

    def train_defaults(self, job: Job) -> Mapping[str, Any]:
        self._class_weights(job)  # refuses those that the labels do not suit
        return self.defaults

    def adjust(self, model: Any, job: Job) -> None:
        from scarabs.pretrained.outputs import last_layer

        score = self.head_labels
        if isinstance(score, NumberLabel) and not _has_fitting_output(self.model_source, job, score):
            layer = last_layer(model)[1]
            layer.weight.data.normal_(0, 0.02 * score.deviation)
            if layer.bias is not None:
                layer.bias.data.fill_(score.mean)

    def starts_trained(self, job: Job) -> bool:
        return has_trained_head(self.encoder, job)

    def scale_learning_rates(self, model: Any, job: Job) -> None:
        """With steps in the score's own unit, Adam learns it as it would learn a standardised one."""
        from scarabs.pretrained.outputs import last_layer

        if isinstance(score := self.head_labels, NumberLabel) and job.train.optimizer != "sgd":
            for parameter in last_layer(model)[1].parameters():
                parameter.rate_factor = getattr(parameter, "rate_factor", 1.0) * score.deviation  # type: ignore[attr-defined]

    def configure(self, model: Any, job: Job | None) -> None:
        import torch

        from scarabs.pretrained.outputs import keep_in_full_precision, last_layer

        if job:
            keep_in_full_precision(last_layer(model)[1])
            weights = self._class_weights(job)
            self._weights = None if weights is None else torch.tensor(weights).float().to(model.device)
            self._smoothing = job.train.label_smoothing or 0.0

    def loss_of(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        from scarabs.models.losses import head_losses

        label = self.head_labels
        labels = targets if isinstance(label, SetLabel) else targets[:, 0]
        unit = label.deviation if isinstance(label, NumberLabel) else 1.0
        return head_losses(label.head_kind, logits.float(), labels, self._weights, self._smoothing, unit).sum()

    def metrics(self, observed: Observed) -> Metrics:
        return self.head_labels.metrics(observed)

    def baseline(self, train: Split, valid: Split) -> Metrics:
        return constant_baseline(self.encoder, valid)

    def predictions(self, observed: Observed) -> pa.Table:
        return pa.table(self.head_labels.predictions(observed))

    def truths(self, observed: Observed) -> dict[str, Any]:
        return self.head_labels.truths(observed)

    def positives(self) -> dict[str, Any]:
        return self.head_labels.positives()
