"""What `train.loss`, `train.class_weights` and `train.threshold` do to a table's labels."""

from dataclasses import replace
from typing import Any

import numpy as np

from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.job import Job, Train
from scarabs.core.settings.answers import Answers
from scarabs.core.settings.train import NUMBER_LOSSES
from scarabs.data.labels.base import class_places
from scarabs.data.labels.decisions import TWO_CLASS_SIGNS, WEIGHTED_SIGNS
from scarabs.data.labels.number import NumberLabel
from scarabs.data.labels.quantiles import QuantileLabel
from scarabs.data.labels.scan import LabelFindings, TableLabel
from scarabs.data.labels.targets import Targets, class_number
from scarabs.data.labels.tweedie import TweedieLabel

# Those that these keys add to a kind of label's own.
NUMBER_METRICS = ("pinball_loss", "poisson_deviance", "tweedie_deviance")
CLASS_METRICS = (*WEIGHTED_SIGNS, *TWO_CLASS_SIGNS)


def check_keys(job: Job) -> None:
    train = job.train
    if train.loss and train.loss not in NUMBER_LOSSES:
        raise InputError(f"train.loss cannot be {quoted(train.loss)} for a table. Choose from {listed(NUMBER_LOSSES)}.")
    if isinstance(train.threshold, str | dict) and job.data.valid is None and not job.data.holds_out:
        raise InputError(
            "train.threshold is chosen on validation rows, and data.valid_fraction is 0. Change that, or give a number."
        )
    if isinstance(train.class_weights, dict):
        for name, weight in train.class_weights.items():
            if not weight:
                raise InputError(f"train.class_weights gives {quoted(name)} 0. Raise that, or remove the class's rows.")


def cache_settings(train: Train) -> Any:
    """`None` for a job without these keys."""
    stated = [train.loss and _loss_keys(train), train.class_weights, train.threshold]
    return stated if any(value is not None for value in stated) else None


def _loss_keys(train: Train) -> str:
    if train.loss == "quantile":
        return f"train.loss=quantile and train.quantiles={train.quantiles}"
    if train.loss == "tweedie":
        return f"train.loss=tweedie and train.tweedie_power={train.tweedie_power}"
    return f"train.loss={train.loss}"


def with_loss(label: TableLabel, found: LabelFindings, train: Train) -> TableLabel:
    if not isinstance(label, NumberLabel) or train.loss in (None, "squared"):
        return label
    histogram = found.profiles[label.name].histogram
    if train.loss == "quantile":
        return QuantileLabel.like(label, histogram, train.quantiles)
    return TweedieLabel.like(label, histogram, str(train.loss), 1.0 if train.loss == "poisson" else train.tweedie_power)


def refuse_other_loss(targets: Targets, train: Train, model: object) -> None:
    """The outputs of a trained model mean what its loss made of them."""
    for label in targets.labels:
        before = Train(loss="squared")
        if isinstance(label, QuantileLabel):
            before = Train(loss="quantile", quantiles=label.quantiles)
        elif isinstance(label, TweedieLabel):
            before = before.model_copy(update={"loss": label.loss, "tweedie_power": label.power})
        if train.loss and isinstance(label, NumberLabel) and _loss_keys(train) != _loss_keys(before):
            raise InputError(
                f"The job has {_loss_keys(train)}, but {model} was trained with {_loss_keys(before)}. Leave these "
                "out, or train a new model."
            )


def with_decisions(targets: Targets, train: Train) -> Targets:
    """What the job leaves unset stays as an earlier model had it."""
    labels, kinds = targets.labels, {label.head_kind for label in targets.labels}
    if train.loss and "number" not in kinds:
        raise InputError("train.loss has no effect: it is for numeric labels, and the job has none. Remove it.")
    if train.threshold and "binary" not in kinds:
        raise InputError(
            "train.threshold has no effect: it needs a label of two classes. Remove it. Among more classes, "
            "train.class_weights favours some."
        )
    if train.class_weights and kinds == {"number"}:
        raise InputError("train.class_weights has no effect: no label has classes. To weigh rows, use data.weight.")
    if isinstance(train.class_weights, dict):
        _check_classes(labels, list(train.class_weights))
    class_weights = targets.class_weights if train.class_weights is None else train.class_weights or None
    threshold: Any = train.threshold or targets.threshold
    return replace(targets, class_weights=class_weights, threshold=threshold)


def _check_classes(labels: list[TableLabel], names: list[str]) -> None:
    named: dict[tuple[str, int], str] = {}
    for name in names:
        found = [(label.name, number) for label in labels if (number := class_number(label, name)) is not None]
        if not found:
            known = [known for label in labels for known in label.class_names or label.names()]
            hint = suggestion(name, dict.fromkeys(known), "classes")
            raise InputError(f"train.class_weights names {quoted(name)}, which is not a class. {hint}")
        for place in found:
            if named.setdefault(place, name) != name:
                raise InputError(f"train.class_weights names one class as {listed([named[place], name])}. Remove one.")


def answering(targets: Targets, answers: Answers) -> Targets:
    """A trained model's labels, with the threshold of one command or call."""
    kinds = {label.head_kind for label in targets.labels}
    if answers.probabilities and kinds == {"number"}:
        raise InputError("probabilities is for a label with classes, and this model predicts a number. Remove it.")
    if answers.threshold and "binary" not in kinds:
        raise InputError("threshold is for a label of two classes, which this model lacks. Remove it.")
    return replace(targets, threshold=answers.threshold) if answers.threshold else targets


def loss_offsets(targets: Targets, kept_negatives: float) -> np.ndarray:
    """What the loss adds to each logit, so that the model learns the true odds from thinned or weighted rows."""
    offsets = [np.zeros(label.head()["size"], np.float32) for label in targets.labels]
    offsets[0] -= np.log(kept_negatives)
    for at, decision in targets.decisions.items():
        if decision.weights is not None:
            offsets[at] += decision.offsets()
    return np.concatenate(offsets)


def row_class_weights(targets: Targets, labels: np.ndarray) -> np.ndarray:
    """(rows, labels) of the weight of each row's class."""
    weights = np.ones_like(labels)
    for at, decision in targets.decisions.items():
        if decision.weights is not None:
            weights[:, at] = decision.weights[class_places(labels[:, at])]
    return weights
