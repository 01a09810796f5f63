"""Going on with the trained head of a classifier, a reranker or a regressor, however a job writes its labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from scarabs.core.job import Job
from scarabs.data.labels.classes import ClassLabel
from scarabs.data.labels.number import NumberLabel
from scarabs.data.labels.reading import FLAGS
from scarabs.data.source import BadValue
from scarabs.data.splits import Share
from scarabs.pretrained import classifier
from scarabs.pretrained.heads import is_unnamed, kept_rows
from scarabs.pretrained.observations import as_numbers
from scarabs.pretrained.text.batches import by_length
from scarabs.training.tasks.rows import Example, first_rows

if TYPE_CHECKING:
    from scarabs.pretrained.text.text_classification import ClassifierEncoder
    from scarabs.training.tasks.encoder import Findings

_ROWS_LOOKED_AT = 20_000  # from the start of the training rows, which may be sorted by label
_ROWS_FOR_A_SCORE = 128
_MOST_CLASSES_TRIED = 20
_ROWS_PER_CLASS = 32
_FEWEST_ROWS = 16  # with fewer, an agreement may be chance
_CLEAR_SHARE = 0.6
_LEAST_CORRELATION = 0.1


def fit_to_head(encoder: ClassifierEncoder, job: Job, shares: Sequence[Share], findings: Findings) -> dict[str, Any]:
    """How the job's labels use the trained head, where that is more than a row for each name.

    `one_logit`: its one output is the log odds of the second class. `rows`: the output of each class.
    `rescaling`: the factor and offset that bring its one output to the score's unit.
    """
    earlier, labels = encoder.model_source.head_names(job), encoder.head_labels
    if len(earlier) == 1 and isinstance(labels, NumberLabel):
        logits, scores = _try_model(encoder, job, _spread(_labelled_rows(encoder, shares), _ROWS_FOR_A_SCORE))
        rescaling = _rescaling(logits[:, 0], scores, is_near=classifier.has_trained_head(encoder, job))
        return {"rescaling": list(rescaling)} if rescaling else {}
    if not isinstance(labels, ClassLabel):
        return {}
    if len(earlier) == 1 and len(labels.classes) == 2:
        if _positive_comes_first(encoder, job, shares, earlier[0]):
            turned = replace(
                labels,
                classes=labels.classes[::-1],
                values=labels.values[::-1],
                counts=labels.counts[::-1],
                class_names=[],  # which would promise the file's own order
            )
            classifier.set_labels(encoder, turned)
        return {"one_logit": True}
    if len(labels.classes) > min(len(earlier), _MOST_CLASSES_TRIED) or _names_decide(labels.classes, earlier):
        return {}
    logits, classes = _try_model(encoder, job, _rows_of_each_class(encoder, shares))
    rows = _rows_by_agreement(logits, classes, len(labels.classes))
    if not rows:
        return {}
    pairs = ", ".join(f"{name} as {earlier[row]}" for name, row in zip(labels.classes, rows, strict=True))
    findings.notes.append(f"By its predictions for training rows, the model's head knows {pairs}.")
    return {"rows": rows}


def _names_decide(names: list[str], earlier: list[str]) -> bool:
    """Bare numbers beside a head with real names do not: NLI sets and models number their classes in any order."""
    if not kept_rows(names, dict(enumerate(earlier))).keys() >= set(names):
        return False
    are_bare = all(name.casefold() in FLAGS or name.isdecimal() for name in names)
    return not are_bare or is_unnamed(earlier) or set(names) <= set(earlier)


def _positive_comes_first(encoder: ClassifierEncoder, job: Job, shares: Sequence[Share], output_name: str) -> bool:
    first, second = names = encoder.head_labels.names()
    if output_name in names:
        return output_name == first
    if all(name.casefold() in FLAGS or name.lstrip("-").isdecimal() for name in names):
        return FLAGS.get(first.casefold()) == 1 and FLAGS.get(second.casefold()) == 0
    logits, classes = _try_model(encoder, job, _rows_of_each_class(encoder, shares))
    return _first_class_scores_higher(logits[:, 0], classes)


def _labelled_rows(encoder: ClassifierEncoder, shares: Sequence[Share]) -> dict[tuple[str, ...], float]:
    """The label of each distinct text or pair. A bad row is left for the encoding to name."""
    rows = {}
    for cells in first_rows(encoder, shares, _ROWS_LOOKED_AT):
        with suppress(BadValue):
            rows[tuple(map(cells.text, encoder.roles.inputs))] = encoder.head_labels.encode_row(cells)[0]
    return rows


def _spread(rows: dict[tuple[str, ...], float], count: int) -> dict[tuple[str, ...], float]:
    """At most `count`, from all over them."""
    items = list(rows.items())
    return dict(items[place] for place in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int))


def _rows_of_each_class(encoder: ClassifierEncoder, shares: Sequence[Share]) -> dict[tuple[str, ...], float]:
    by_class: dict[float, dict[tuple[str, ...], float]] = defaultdict(dict)
    for texts, number in _labelled_rows(encoder, shares).items():
        by_class[number][texts] = number
    chosen = {}
    for rows in by_class.values():
        chosen.update(_spread(rows, _ROWS_PER_CLASS))
    return chosen


def _try_model(
    encoder: ClassifierEncoder, job: Job, rows: dict[tuple[str, ...], float]
) -> tuple[np.ndarray, np.ndarray]:
    """The logits that the job's model gives these rows as it stands, and their labels."""
    import torch

    from scarabs.pretrained import building

    model = building.loaded(encoder.model_source.start(job), encoder.model_source.model_of(job)[1]).eval()
    model.config.pad_token_id = encoder.tokens.tokenizer.pad_token_id
    if encoder.new_tokens():
        building.add_rows(model, encoder.new_tokens())
    examples: list[Example] = [encoder.example(encoder.tokenized(*texts)) for texts in rows]
    with torch.no_grad():
        logits = by_length(encoder, model, examples, lambda inputs, _: as_numbers(model(**inputs).logits))
    return np.array(logits, np.float64).reshape(len(rows), model.config.num_labels), np.array(list(rows.values()))


# What the head says of a sample of rows, where names do not tell how its outputs stand to the labels


def _rows_by_agreement(logits: np.ndarray, classes: np.ndarray, count: int) -> list[int] | None:
    """For each of `count` classes, the head's output that wins on most of its rows. `None` unless that is clear."""
    rows = []
    for number in range(count):
        winners = logits[classes == number].argmax(1)
        if len(winners) < _FEWEST_ROWS:
            return None
        wins = np.bincount(winners)
        if wins.max() < _CLEAR_SHARE * len(winners):
            return None
        rows.append(int(wins.argmax()))
    return rows if len(set(rows)) == count else None


def _first_class_scores_higher(scores: np.ndarray, classes: np.ndarray) -> bool:
    """Whether a head with one output takes the first of two classes for the positive one."""
    first, second = scores[classes == 0], scores[classes == 1]
    return bool(len(first) and len(second) and (first[:, None] > second).mean() > 0.5)


def _rescaling(outputs: np.ndarray, scores: np.ndarray, is_near: bool) -> tuple[float, float] | None:
    """The factor and offset that bring a head's outputs to the scores' unit, or `None` if the sample cannot tell.

    `is_near` says that training alone would soon get there. The factor is positive, so rows are ranked as before.
    """
    if len(scores) < _FEWEST_ROWS or not (outputs.std() > 0 and scores.std() > 0):
        return None
    beats_the_mean = np.mean((outputs - scores) ** 2) < scores.var()
    varies_too_much = outputs.std() > 2 * scores.std()  # as a reranker's logits do beside grades
    if beats_the_mean or (is_near and not varies_too_much):
        return 1.0, 0.0
    correlation = max(np.corrcoef(outputs, scores)[0, 1], _LEAST_CORRELATION)
    factor = correlation * scores.std() / outputs.std()
    return float(factor), float(scores.mean() - factor * outputs.mean())
