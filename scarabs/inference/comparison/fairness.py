"""Putting models on equal terms: the same rows and weights, and only the metrics that mean the same for all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from scarabs.core import plugins
from scarabs.core.errors import InputError, counted, listed, quoted
from scarabs.data.labels.classes import UNSEEN, ClassLabel
from scarabs.data.source import Source
from scarabs.inference.comparison.scoring import Scores
from scarabs.tables.recommending import RecommendingEncoder
from scarabs.tables.tabular import TabularEncoder
from scarabs.training.tasks.abilities import ScoresRowsOnce
from scarabs.training.tasks.objective import Metrics, Observed
from scarabs.training.tasks.task import Task

_OF_THE_POSITIVE_CLASS = ("pr_auc", "f1", "precision", "recall")
_TOKEN_COUNTS_DIFFER = 0.01  # as a share. Less comes from an end marker or a truncated row


def check_alike(tasks: Mapping[str, Task]) -> None:
    """What can be refused before any row is scored."""
    (first_name, first), *others = tasks.items()
    for name, task in others:
        both = f"{first_name} and {name}"
        if task.name != first.name and {task.name, first.name} != {"ctr", "tabular_classification"}:
            raise InputError(f"{both} are for the tasks {first.name} and {task.name}. Compare models of one task.")
        labels = [own.encoder.label_columns() for own in (first, task)]
        if set(labels[0]) != set(labels[1]) and first.encoder.reads != "documents":
            raise InputError(
                f"{first_name} predicts {listed(labels[0])}, and {name} {listed(labels[1])}. Compare models of the "
                "same labels."
            )
        if isinstance(first.encoder, RecommendingEncoder):
            _check_rankings(both, first.encoder, task.encoder)
        if len({getattr(_negatives(own), "count", 0) for own in (first, task)}) > 1:
            raise InputError(
                f"{both} differ in data.negatives, so their metrics are over other rows. Train both with one value."
            )


def _check_rankings(both: str, first: RecommendingEncoder, second: Any) -> None:
    if (top_k := first.offer.ranking.top_k) != (other_top_k := second.offer.ranking.top_k):
        raise InputError(f"{both} recommend {top_k} and {other_top_k} items. Give both one number, as in top_k=10.")
    if (item := first.offer.id_columns()[1]) != (other := second.offer.id_columns()[1]):
        raise InputError(f"{both} recommend {quoted(item)} and {quoted(other)}. Compare models of the same items.")


def _negatives(task: Task) -> Any:
    return task.encoder.events and task.encoder.events.negatives


def with_negatives_of(reference: Task, task: Task) -> Task:
    """Drawn by the reference's seed."""
    if not (negatives := _negatives(task)):
        return task
    return task.with_events(replace(task.encoder.events, negatives=negatives._replace(seed=_negatives(reference).seed)))


def row_column_owners(tasks: Mapping[str, Task], sources: Mapping[str, Sequence[Source]]) -> dict[str, str]:
    """For `weight` and `group_by`, a model that reads that column. It then serves the others too."""
    owners = {}
    for key in ("weight", "group_by"):
        stated = {name: getattr(getattr(task.encoder, "targets", None), key, None) for name, task in tasks.items()}
        read = {column: name for name, column in stated.items() if column and not sources[name][0].lacks([column])}
        if len(read) > 1:
            raise InputError(
                f"The models have {listed(read)} as data.{key}, and their metrics need the same. Keep only one of "
                "those columns in the input."
            )
        if read:
            (owners[key],) = read.values()
    return owners


@dataclass(frozen=True)
class Contender:
    """A model on the rows that all have scored."""

    scores: Scores
    compute: Any  # from observations to metrics
    has_unknown_classes: bool = False

    def metrics(self, examples: np.ndarray) -> Metrics:
        observed = {key: rows[examples] for key, rows in self.scores.observed.items()}
        found = self.compute(observed)
        if not self.has_unknown_classes:
            return found
        # A model has no loss on a class that it does not know, so no model's is counted there.
        known = self.compute({key: rows[observed["is_known"]] for key, rows in observed.items()})
        return found | {name: value for name, value in known.items() if not _counts_unknown_as_wrong(name)}


def _counts_unknown_as_wrong(metric: str) -> bool:
    return metric in plugins.METRICS or (_is_named(metric, "accuracy", "macro_f1") and "balanced_" not in metric)


def _is_named(metric: str, *names: str) -> bool:
    """With several labels, a metric starts with its label's name."""
    return any(metric == name or metric.endswith(f"_{name}") for name in names)


def common_rows(scores: Sequence[Scores], notes: list[str]) -> np.ndarray:
    counts = [np.unique(own.rows, return_counts=True) for own in scores]
    rows = reduce(partial(np.intersect1d, assume_unique=True), (ids for ids, _ in counts))
    if isinstance(scores[0].task.encoder, TabularEncoder):  # a row may have got fewer negatives from one model
        sizes = np.array([size[np.searchsorted(ids, rows)] for ids, size in counts])
        rows = rows[(sizes == sizes[0]).all(0)]
    if not len(rows):
        raise InputError("There is no row that all the models can score. Check the input with `scarabs evaluate`.")
    scored_by_any = len(reduce(np.union1d, (ids for ids, _ in counts)))
    if scored_by_any > len(rows):
        each = [f"{own.name} scored {len(ids):,}" for own, (ids, _) in zip(scores, counts, strict=True)]
        left_out = counted(scored_by_any - len(rows), "row")
        notes.append(f"Every model is judged without the {left_out} that some of them skip: {', '.join(each)}.")
    return rows


def with_row_columns(scores: list[Scores], owners: Mapping[str, str], notes: list[str]) -> list[Scores]:
    """`scores` are on the common rows, here and below."""
    for key, name in owners.items():
        owner = next(own for own in scores if own.name == name)
        scores = [_with_row_column(own, owner, key) for own in scores]
        verb = "weighted" if key == "weight" else "grouped"
        notes.append(f"For every model, rows are {verb} by {quoted(getattr(_targets(owner), key))}.")
    return scores


def contenders(scores: Sequence[Scores], own_metrics: Sequence[str], notes: list[str]) -> list[Contender]:
    is_known = _rows_of_known_classes(scores)
    if is_known is not None:
        notes.append(
            f"In {counted(int((~is_known).sum()), 'row')}, the class is new to some model, which counts as wrong. "
            "Metrics of probabilities leave those rows out for every model."
        )
        scores = [replace(own, observed=own.observed | {"is_known": is_known}) for own in scores]
    return [_contender(own, own_metrics, is_known is not None) for own in scores]


def _contender(scores: Scores, own_metrics: Sequence[str], has_unknown_classes: bool) -> Contender:
    from scarabs.training.scoring import metrics_of

    objective, observed = scores.task.objective, scores.observed
    if not isinstance(objective, ScoresRowsOnce):
        return Contender(scores, partial(metrics_of, objective, own=own_metrics), has_unknown_classes)

    def compute(drawn: Observed) -> Metrics:
        users = metrics_of(objective, dict(drawn), own_metrics) if own_metrics else {}
        return users | objective.metrics_from_row_scores(drawn)

    return Contender(
        replace(scores, observed=(observed if own_metrics else {}) | objective.row_scores(observed)), compute
    )


def _targets(scores: Scores) -> Any:
    return scores.task.encoder.targets  # type: ignore[attr-defined]


def _with_row_column(scores: Scores, owner: Scores, key: str) -> Scores:
    task, name = scores.task.copy(), "weights" if key == "weight" else "groups"
    task.encoder.targets = replace(_targets(scores), **{key: getattr(_targets(owner), key)})  # type: ignore[attr-defined]
    return replace(scores, task=task, observed=scores.observed | {name: owner.observed[name]})


def _rows_of_known_classes(scores: Sequence[Scores]) -> np.ndarray | None:
    """`None` where every model knows every row's class. The other tasks refuse such a row, or skip it."""
    if not isinstance(scores[0].task.encoder, TabularEncoder):
        return None
    is_known = np.ones(len(scores[0].rows), bool)
    for own in scores:
        for label, column in zip(_targets(own).labels, own.observed["labels"].T, strict=True):
            if isinstance(label, ClassLabel):
                is_known &= column != UNSEEN
    return None if is_known.all() else is_known


def shared_metrics(scores: Sequence[Scores], own_metrics: Sequence[str], notes: list[str]) -> dict[str, int]:
    """Their signs, in the reference's order."""
    first, *others = scores
    each = [own.task.objective.metric_signs for own in scores]
    signs = {name: sign for name, sign in each[0].items() if all(name in own for own in each)}
    unfair = {name: reason for other in others for name, reason in _unfair_metrics(first, other).items()}
    reasons = []
    for reason in dict.fromkeys(unfair.values()):
        names = [name for name in unfair if unfair[name] == reason]
        dropped = [name for name in signs if _is_named(name, *names) and not _is_named(name, "macro_f1")]
        if dropped:
            reasons.append(f"Not compared: {', '.join(dropped)}, since {reason}.")
            signs = {name: sign for name, sign in signs.items() if name not in dropped}
    signs |= plugins.signs_of(own_metrics)
    if not signs:
        raise InputError(" ".join(["These models have no metric that means the same for all.", *reasons]))
    notes.extend(reasons)
    return signs


def _unfair_metrics(first: Scores, other: Scores) -> dict[str, str]:
    """Each with the reason."""
    if isinstance(first.task.encoder, TabularEncoder):
        return _unfair_in_tables(first, other)
    if isinstance(first.task.encoder, RecommendingEncoder):
        return {"coverage": "it is a property of the whole list of recommendations, and not of a row"}
    if "nats" in first.observed:
        counts = [int(own.observed["tokens"].sum()) for own in (first, other)]
        if max(counts) > (1 + _TOKEN_COUNTS_DIFFER) * min(counts):
            reason = (
                f"{first.name} scores {counts[0]:,} tokens in these rows and {other.name} {counts[1]:,}, as happens "
                "with another tokenizer, chat template or data.max_length"
            )
            return dict.fromkeys(("loss", "perplexity"), reason)
    return {}


def _unfair_in_tables(first: Scores, other: Scores) -> dict[str, str]:
    unfair, both = {}, f"{first.name} and {other.name}"
    targets, other_targets = _targets(first), _targets(other)
    places = {label.name: at for at, label in enumerate(other_targets.labels)}
    for at, label in enumerate(targets.labels):
        other_at = places[label.name]
        other_label = other_targets.labels[other_at]
        if (label.kind == "number") != (other_label.kind == "number"):
            raise InputError(f"{both} do not both take {quoted(label.name)} as a number. Train them with one kind.")
        for key, metric in ("quantiles", "pinball_loss"), ("power", "tweedie_deviance"):
            if getattr(label, key, None) != getattr(other_label, key, None):
                unfair[metric] = f"{both} differ in their {key}"
        weights: list[Any] = [
            getattr(own.decisions.get(place), "weights", None)
            for own, place in ((targets, at), (other_targets, other_at))
        ]
        if not np.array_equal(weights[0], weights[1]):
            unfair["weighted_log_loss"] = f"{both} weigh the classes differently"
        if label.head_kind == other_label.head_kind == "binary":
            sides, other_sides = first.observed["labels"][:, at], other.observed["labels"][:, other_at]
            agree = (sides == other_sides)[(sides >= 0) & (other_sides >= 0)]
            if agree.any() and not agree.all():
                raise InputError(
                    f"{both} find other positives in {quoted(label.name)}, as happens with another threshold on it. "
                    "Train them on the same label."
                )
            if not agree.all():
                unfair |= dict.fromkeys(_OF_THE_POSITIVE_CLASS, f"{both} take different classes as the positive")
    return unfair
