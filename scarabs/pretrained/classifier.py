"""What the tasks that give a text, a pair or an image its labels share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.labels.finding import count_labels, doubts, found_outputs
from scarabs.data.labels.outputs import KINDS, Classes, Columns, OneOf, Outputs, Score
from scarabs.data.source import Source
from scarabs.data.split_samples import cells_in
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.supervised import SupervisedTask
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.task import Findings

if TYPE_CHECKING:
    import torch


class Classifier(SupervisedTask):
    labels: ClassVar[Sequence[str]] = ("label",)
    label: dict[str, Any]  # the `Outputs`, as they are stored
    _weights: Any = None
    _smoothing = 0.0

    @classmethod
    def named_columns(cls, job: Job, source: Source) -> dict[str, str]:
        names, labels = super().named_columns(job, source), job.data.labels
        if len(labels) > 1:
            return {role: names[role] for role in cls.inputs} | {f"label {name}": name for name in labels}
        return names | ({"label": labels[0]} if labels else {})

    @cached_property
    def head_labels(self) -> Outputs:
        return KINDS[self.label["kind"]](**{key: value for key, value in self.label.items() if key != "kind"})

    @property
    def metric_signs(self) -> Mapping[str, int]:  # type: ignore[override]
        return self.head_labels.signs

    def learn_labels(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        columns = {role: name for role, name in self.names.items() if role not in self.inputs}
        if odd := [name for name in job.data.label_kinds if name not in columns.values()]:
            hint = suggestion(odd[0], columns.values(), "labels")
            raise InputError(f"data.label_kinds names {quoted(odd[0])}, which is not a label. {hint}")
        first = next(iter(columns.values()))
        stated = job.data.label_kinds.get(first, "number" if "score" in columns else None)
        training, held_out = self.scan(partial(count_labels, list(columns), stated), shares, mapper)
        class_names = shares[0].piece.source.class_names(first)
        # All rows tell the kind of the label and its classes. Only those that are trained on are counted.
        if isinstance(found_outputs(training + held_out, columns, stated, class_names), Score):
            outputs = found_outputs(training, columns, "number", class_names)
        else:
            training.update(dict.fromkeys(held_out, 0))
            outputs = found_outputs(training, columns, stated or "class", class_names)
        self.label = {"kind": outputs.kind, **asdict(outputs)}
        findings.warnings.extend(doubts(outputs))
        return {"Labels": outputs.summary()}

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

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        self._class_weights(job)
        return super().settle(job, examples, origin)

    def outputs(self) -> dict[str, Any]:
        return super().outputs() | {"names": self.head_labels.names, "problem_type": self.head_labels.problem_type}

    def adjust(self, model: Any, job: Job) -> None:
        from scarabs.pretrained.outputs import last_layer

        if isinstance(score := self.head_labels, Score) and not self._has_fitting_output(job, score):
            layer = last_layer(model)[1]
            layer.weight.data.normal_(0, 0.02 * score.deviation)
            if layer.bias is not None:
                layer.bias.data.fill_(score.mean)

    def _has_fitting_output(self, job: Job, score: Score) -> bool:
        """Whether the job's model gives one number, in about the unit of this score."""
        earlier = {"mean": 0, "deviation": 1} | self.start(job).record().get("label", {})
        same_centre = abs(earlier["mean"] - score.mean) < 5 * score.deviation
        same_scale = score.deviation / 10 < earlier["deviation"] < score.deviation * 10
        return same_centre and same_scale and self.start_config(job).num_labels == 1

    def starts_trained(self, job: Job) -> bool:
        if isinstance(score := self.head_labels, Score) and not self._has_fitting_output(job, score):
            return False
        return super().starts_trained(job)

    def _paced(self, model: Any, job: Job) -> Any:
        """With steps in the score's own unit, Adam learns it as it would learn a standardised one."""
        from scarabs.pretrained.outputs import last_layer

        model = super()._paced(model, job)
        if isinstance(score := self.head_labels, Score) and job.train.optimizer != "sgd":
            for parameter in last_layer(model)[1].parameters():
                parameter.rate_factor = getattr(parameter, "rate_factor", 1.0) * score.deviation  # type: ignore[attr-defined]
        return model

    def meet(self, model: Any, job: Job | None) -> None:
        import torch

        from scarabs.pretrained.outputs import keep_in_full_precision, last_layer

        super().meet(model, job)
        if job:
            keep_in_full_precision(last_layer(model)[1])
            weights, self._smoothing = self._class_weights(job), job.train.label_smoothing or 0.0
            self._weights = weights if weights is None else torch.tensor(weights).float().to(model.device)

    def loss_of(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.head_labels.losses(logits.float(), targets, self._weights, self._smoothing).sum()

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        return self.head_labels.metrics(observed)

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None]:
        """The mean score, or each class's share of the training rows, for every row."""
        labels, targets = self.head_labels, np.array(list(cells_in(valid, "targets", self.window_rows())))
        found = labels.metrics(labels.observe(np.tile(_constant_logits(labels), (len(targets), 1)), targets))
        # A constant has no correlation to compute, and a guess has none on average.
        return found | {"spearman": 0.0, "pearson": 0.0} if isinstance(labels, Score) else found

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        return pa.table(self.head_labels.predictions(observed))

    def truths(self, observed: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return self.head_labels.truths(observed)

    def positives(self) -> dict[str, Any]:
        labels = self.head_labels
        if isinstance(labels, Columns):
            return {f"{name}_": pair[1] for name, pair in zip(labels.names, labels.values, strict=True)}
        return {"": labels.values[1]} if isinstance(labels, OneOf) and len(labels.values) == 2 else {}


def _constant_logits(labels: Outputs) -> np.ndarray:
    """What no training row shows counts as half a row, so that the log loss is finite."""
    if isinstance(labels, Score):
        return np.array([labels.mean])
    assert isinstance(labels, Classes)
    with_class = np.maximum(labels.counts, 0.5)
    if isinstance(labels, OneOf):
        return np.log(with_class)
    return np.log(with_class / np.maximum(labels.rows - np.array(labels.counts), 0.5))
