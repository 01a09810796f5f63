"""What a trained head says of a sample of rows, where names do not tell how its outputs stand to a job's labels."""

import numpy as np

ROWS_PER_CLASS = 32
_FEWEST_ROWS = 16  # with fewer, an agreement may be chance
_CLEAR_SHARE = 0.6
_LEAST_CORRELATION = 0.1


def rows_by_agreement(logits: np.ndarray, classes: np.ndarray, count: int) -> list[int] | None:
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


def first_class_scores_higher(scores: np.ndarray, classes: np.ndarray) -> bool:
    """Whether a head with one output takes the first of two classes for the positive one."""
    first, second = scores[classes == 0], scores[classes == 1]
    return bool(len(first) and len(second) and (first[:, None] > second).mean() > 0.5)


def rescaling(outputs: np.ndarray, scores: np.ndarray, is_near: bool) -> tuple[float, float] | None:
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
