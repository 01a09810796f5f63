"""Going on with the trained head of a classifier, a reranker or a regressor, however a job writes its labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from scarabs.core.job import Job
from scarabs.data.labels.outputs import OneOf, Score
from scarabs.data.labels.reading import FLAGS
from scarabs.data.source import BadValue
from scarabs.data.splits import Share
from scarabs.pretrained.heads import is_unnamed, kept_rows
from scarabs.pretrained.text import trained_head
from scarabs.training.tasks.rows import Example

if TYPE_CHECKING:
    from scarabs.pretrained.text.text_classification import TextClassificationTask
    from scarabs.training.tasks.task import Findings

_ROWS_LOOKED_AT = 20_000  # from the start of the training rows, which may be sorted by label
_ROWS_FOR_A_SCORE = 128
_MOST_CLASSES_TRIED = 20


def head_names(task: TextClassificationTask, job: Job) -> list[str]:
    """Of the outputs of the head that the job's model comes with. Empty if it has none."""
    record, config = task.start(job).record(), task.start_config(job)
    if record.get("head") == task.head.auto_name:  # an adapter's config is its base's, which may have no head
        return record["outputs"]["names"]
    if task.is_trained and task.head.was_saved_with(config):
        return [name for _, name in sorted(config.id2label.items())]
    return []


def fit_to_head(task: TextClassificationTask, job: Job, shares: Sequence[Share], findings: Findings) -> dict[str, Any]:
    """How the task's labels use the trained head, where that is more than a row for each name.

    `one_logit`: its one output is the log odds of the second class. `rows`: the output of each class.
    `rescaling`: the factor and offset that bring its one output to the score's unit.
    """
    earlier, labels = head_names(task, job), task.head_labels
    if len(earlier) == 1 and isinstance(labels, Score):
        logits, scores = _try_model(task, job, _spread(_labelled_rows(task, shares), _ROWS_FOR_A_SCORE))
        rescaling = trained_head.rescaling(logits[:, 0], scores, is_near=task.starts_trained(job))
        return {"rescaling": list(rescaling)} if rescaling else {}
    if not isinstance(labels, OneOf):
        return {}
    if len(earlier) == 1 and len(labels.names) == 2:
        if _positive_comes_first(task, job, shares, earlier[0]):
            turned = replace(labels, names=labels.names[::-1], values=labels.values[::-1], counts=labels.counts[::-1])
            turned = replace(turned, are_named=False)  # which promises the file's own order
            task.label, task.head_labels = {"kind": turned.kind, **asdict(turned)}, turned
        return {"one_logit": True}
    if len(labels.names) > min(len(earlier), _MOST_CLASSES_TRIED) or _names_decide(labels.names, earlier):
        return {}
    rows = trained_head.rows_by_agreement(*_try_model(task, job, _rows_of_each_class(task, shares)), len(labels.names))
    if not rows:
        return {}
    pairs = ", ".join(f"{name} as {earlier[row]}" for name, row in zip(labels.names, rows, strict=True))
    findings.notes.append(f"By its predictions for training rows, the model's head knows {pairs}.")
    return {"rows": rows}


def _names_decide(names: list[str], earlier: list[str]) -> bool:
    """Bare numbers beside a head with real names do not: NLI sets and models number their classes in any order."""
    if not kept_rows(names, dict(enumerate(earlier))).keys() >= set(names):
        return False
    are_bare = all(name.casefold() in FLAGS or name.isdecimal() for name in names)
    return not are_bare or is_unnamed(earlier) or set(names) <= set(earlier)


def _positive_comes_first(task: TextClassificationTask, job: Job, shares: Sequence[Share], output_name: str) -> bool:
    first, second = names = task.head_labels.names
    if output_name in names:
        return output_name == first
    if all(name.casefold() in FLAGS or name.lstrip("-").isdecimal() for name in names):
        return FLAGS.get(first.casefold()) == 1 and FLAGS.get(second.casefold()) == 0
    logits, classes = _try_model(task, job, _rows_of_each_class(task, shares))
    return trained_head.first_class_scores_higher(logits[:, 0], classes)


def _labelled_rows(task: TextClassificationTask, shares: Sequence[Share]) -> dict[tuple[str, ...], float]:
    """The label of each distinct text or pair. A bad row is left for the encoding to name."""
    rows = {}
    for cells in task.first_rows(shares, _ROWS_LOOKED_AT):
        with suppress(BadValue):
            rows[tuple(map(cells.text, task.inputs))] = task.head_labels.encode(cells)[0]
    return rows


def _spread(rows: dict[tuple[str, ...], float], count: int) -> dict[tuple[str, ...], float]:
    """At most `count`, from all over them."""
    items = list(rows.items())
    return dict(items[place] for place in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int))


def _rows_of_each_class(task: TextClassificationTask, shares: Sequence[Share]) -> dict[tuple[str, ...], float]:
    by_class: dict[float, dict[tuple[str, ...], float]] = defaultdict(dict)
    for texts, number in _labelled_rows(task, shares).items():
        by_class[number][texts] = number
    chosen = {}
    for rows in by_class.values():
        chosen.update(_spread(rows, trained_head.ROWS_PER_CLASS))
    return chosen


def _try_model(
    task: TextClassificationTask, job: Job, rows: dict[tuple[str, ...], float]
) -> tuple[np.ndarray, np.ndarray]:
    """The logits that the job's model gives these rows as it stands, and their labels."""
    import torch

    from scarabs.pretrained import building

    model = building.loaded(task.start(job), task.model_of(job)[1]).eval()
    model.config.pad_token_id = task.tokens.tokenizer.pad_token_id
    if task.new_tokens():
        building.add_rows(model, task.new_tokens())
    examples: list[Example] = [task.example(task.tokenized(*texts)) for texts in rows]
    with torch.no_grad():
        logits = np.array(task.logits_of(model, examples), np.float64).reshape(len(rows), model.config.num_labels)
    return logits, np.array(list(rows.values()))
