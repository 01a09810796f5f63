"""What the tasks that give a text, a pair or an image its labels share."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.labels.finding import count_labels, found_outputs
from scarabs.data.labels.outputs import KINDS, Classes, Columns, OneOf, Outputs, Score, Vector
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


class ClassifierRoles(Roles):
    def columns(self, job: Job, source: Source) -> dict[str, str]:
        """`data.labels` may name the label, or a column for each of several."""
        names, labels = super().columns(job, source), job.data.labels
        if len(labels) > 1:
            return {role: names[role] for role in self.inputs} | {f"label {name}": name for name in labels}
        return names | ({"label": labels[0]} if labels else {})


# The encoder of a classifier has `label`, which is stored, and `head_labels`, which is the same as `Outputs`.


def stored_labels(encoder: Any) -> Outputs:
    return KINDS[encoder.label["kind"]](**{key: value for key, value in encoder.label.items() if key != "kind"})


def set_labels(encoder: Any, labels: Outputs) -> None:
    encoder.label, encoder.head_labels = {"kind": labels.kind, **asdict(labels)}, labels


def find_labels(encoder: Encoder, job: Job, shares: Sequence[Share], mapper: Mapper) -> Outputs:
    columns = {role: name for role, name in encoder.names.items() if role not in encoder.roles.inputs}
    if odd := [name for name in job.data.label_kinds if name not in columns.values()]:
        hint = suggestion(odd[0], columns.values(), "labels")
        raise InputError(f"data.label_kinds names {quoted(odd[0])}, which is not a label. {hint}")
    first = next(iter(columns.values()))
    stated = job.data.label_kinds.get(first, "number" if "score" in columns else None)
    training, held_out = row_reading.scan(encoder, partial(count_labels, list(columns), stated), shares, mapper)
    class_names = shares[0].piece.source.class_names(first)
    # All rows tell the kind of the label and its classes. Only those that are trained on are counted.
    if isinstance(found_outputs(training + held_out, columns, stated, class_names), Score):
        return found_outputs(training, columns, "number", class_names)
    training.update(dict.fromkeys(held_out, 0))
    return found_outputs(training, columns, stated or "class", class_names)


def class_values(encoder: Any) -> dict[str, dict[str, Any]]:
    labels = encoder.head_labels
    if not isinstance(labels, Classes) or isinstance(labels, Columns | Vector):
        return {}
    # Another program's model has its names as values, and also takes their numbers.
    is_by_place = labels.names == list(map(str, range(len(labels.names)))) and isinstance(labels.values[0], str)
    names, values = (labels.values, range(len(labels.names))) if is_by_place else (labels.names, labels.values)
    return {encoder.names[labels.roles[0]]: dict(zip(names, values, strict=True))}


def constant_baseline(encoder: Any, valid: Split) -> Metrics:
    """The mean score, or each class's share of the training rows, for every row."""
    labels, targets = encoder.head_labels, np.array(list(cells_in(valid, "targets", encoder.window_rows())))
    found = labels.metrics(labels.observe(np.tile(_constant_logits(labels), (len(targets), 1)), targets))
    # A constant has no correlation to compute, and a guess has none on average.
    return found | {"spearman": 0.0, "pearson": 0.0} if isinstance(labels, Score) else found


def _constant_logits(labels: Outputs) -> np.ndarray:
    """What no training row shows counts as half a row, so that the log loss is finite."""
    if isinstance(labels, Score):
        return np.array([labels.mean])
    assert isinstance(labels, Classes)
    with_class = np.maximum(labels.counts, 0.5)
    if isinstance(labels, OneOf):
        return np.log(with_class)
    return np.log(with_class / np.maximum(labels.rows - np.array(labels.counts), 0.5))


def _has_fitting_output(model_source: Transformers, job: Job, score: Score) -> bool:
    """Whether the job's model gives one number, in about the unit of this score."""
    earlier = {"mean": 0, "deviation": 1} | model_source.start(job).record().get("label", {})
    same_centre = abs(earlier["mean"] - score.mean) < 5 * score.deviation
    same_scale = score.deviation / 10 < earlier["deviation"] < score.deviation * 10
    return same_centre and same_scale and model_source.start_config(job).num_labels == 1


def has_trained_head(encoder: Any, job: Job) -> bool:
    labels = encoder.head_labels
    if isinstance(labels, Score) and not _has_fitting_output(encoder.model_source, job, labels):
        return False
    return encoder.model_source.starts_trained(job)


class Classification(Objective):
    """All of a classifier's objective but how its model is called."""

    model_source: Transformers
    key_groups = KEY_GROUPS
    _weights: Any = None
    _smoothing = 0.0

    @property
    def head_labels(self) -> Outputs:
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
        if not isinstance(outputs := self.head_labels, Classes):
            raise InputError("train.class_weights and train.label_smoothing need classes, and the label is a score.")
        if not isinstance(stated, dict):
            return outputs.weights(None) if stated else None
        known = {str(key): at for keys in (outputs.names, outputs.values) for at, key in enumerate(keys)}
        if odd := [name for name in stated if name not in known]:
            hint = suggestion(odd[0], outputs.names, "classes")
            raise InputError(f"train.class_weights names {quoted(odd[0])}, which is not a class. {hint}")
        return outputs.weights({known[name]: weight for name, weight in stated.items()})

    def train_defaults(self, job: Job) -> Mapping[str, Any]:
        self._class_weights(job)  # refuses those that the labels do not suit
        return self.defaults

    def adjust(self, model: Any, job: Job) -> None:
        from scarabs.pretrained.outputs import last_layer

        if isinstance(score := self.head_labels, Score) and not _has_fitting_output(self.model_source, job, score):
            layer = last_layer(model)[1]
            layer.weight.data.normal_(0, 0.02 * score.deviation)
            if layer.bias is not None:
                layer.bias.data.fill_(score.mean)

    def starts_trained(self, job: Job) -> bool:
        return has_trained_head(self.encoder, job)

    def scale_learning_rates(self, model: Any, job: Job) -> None:
        """With steps in the score's own unit, Adam learns it as it would learn a standardised one."""
        from scarabs.pretrained.outputs import last_layer

        if isinstance(score := self.head_labels, Score) and job.train.optimizer != "sgd":
            for parameter in last_layer(model)[1].parameters():
                parameter.rate_factor = getattr(parameter, "rate_factor", 1.0) * score.deviation  # type: ignore[attr-defined]

    def configure(self, model: Any, job: Job | None) -> None:
        import torch

        from scarabs.pretrained.outputs import keep_in_full_precision, last_layer

        if job:
            keep_in_full_precision(last_layer(model)[1])
            weights, self._smoothing = self._class_weights(job), job.train.label_smoothing or 0.0
            self._weights = weights if weights is None else torch.tensor(weights).float().to(model.device)

    def loss_of(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.head_labels.losses(logits.float(), targets, self._weights, self._smoothing).sum()

    def metrics(self, observed: Observed) -> Metrics:
        return self.head_labels.metrics(observed)

    def baseline(self, train: Split, valid: Split) -> Metrics:
        return constant_baseline(self.encoder, valid)

    def predictions(self, observed: Observed) -> pa.Table:
        return pa.table(self.head_labels.predictions(observed))

    def truths(self, observed: Observed) -> dict[str, Any]:
        return self.head_labels.truths(observed)

    def positives(self) -> dict[str, Any]:
        labels = self.head_labels
        if isinstance(labels, Columns):
            return {f"{name}_": pair[1] for name, pair in zip(labels.names, labels.values, strict=True)}
        return {"": labels.values[1]} if isinstance(labels, OneOf) and len(labels.values) == 2 else {}
