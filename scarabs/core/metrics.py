"""Metrics over a whole set of predictions. Each is `None` where the set leaves it undefined."""

from collections.abc import Callable, Iterator

import numpy as np

Weights = np.ndarray | None
_BLOCK_ROWS = 1 << 18


def mean(terms: np.ndarray, weights: Weights = None) -> float | None:
    total = len(terms) if weights is None else weights.sum(dtype=np.float64)
    return float(np.average(terms.astype(np.float64), weights=weights)) if total else None


def mean_of(terms: Callable[..., np.ndarray], *columns: np.ndarray, weights: Weights = None) -> float | None:
    """The mean of `terms(*columns)`, which gets a block of rows at a time, in double precision."""
    total, weighted_sum = len(columns[0]) if weights is None else weights.sum(dtype=np.float64), 0.0
    for start in range(0, len(columns[0]), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        found = terms(*(column[block].astype(np.float64) for column in columns))
        weighted_sum += (found if weights is None else found * weights[block]).sum()
    return float(weighted_sum / total) if total else None


def by_score(scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distinct scores in rising order, and the positives and negatives of each."""
    distinct, group = np.unique(scores, return_inverse=True)
    return distinct, np.bincount(group, positives), np.bincount(group, negatives)


def roc_auc(scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """The chance that a positive outscores a negative, ties counting half.

    Each score stands for `positives` and `negatives` rows, so rows may come singly, weighted or already counted.
    """
    _, positives, negatives = by_score(scores, positives, negatives)
    pairs = positives.sum() * negatives.sum()
    return float(np.dot(positives, np.cumsum(negatives) - negatives / 2) / pairs) if pairs else None


def roc_and_pr_auc(
    scores: np.ndarray, labels: np.ndarray, weights: Weights = None
) -> tuple[float | None, float | None]:
    """From single rows, in little more memory than their order takes.

    The second is average precision: the precision at each positive's score, without interpolation.
    """
    positives_above = negatives_above = right_pairs = precisions = 0.0
    for positives, negatives in _from_the_top(scores, labels, weights):
        hits, misses = positives_above + np.cumsum(positives), negatives_above + np.cumsum(negatives)
        right_pairs += np.dot(negatives, hits - positives / 2)
        at = positives > 0
        precisions += np.dot(positives[at], hits[at] / (hits + misses)[at])
        positives_above, negatives_above = positives_above + positives.sum(), negatives_above + negatives.sum()
    pairs = positives_above * negatives_above
    return (
        float(right_pairs / pairs) if pairs else None,
        float(precisions / positives_above) if positives_above else None,
    )


def _from_the_top(scores: np.ndarray, labels: np.ndarray, weights: Weights) -> Iterator[list[np.ndarray]]:
    """The positives and negatives of each distinct score, in blocks, from the highest score down."""
    order, lowest = np.argsort(scores)[::-1], [np.zeros(0)] * 3
    for start in range(0, len(order), _BLOCK_ROWS):
        rows = order[start : start + _BLOCK_ROWS]
        weight = 1 if weights is None else weights[rows]
        block = -scores[rows], labels[rows] * weight, (1 - labels[rows]) * weight
        counted = by_score(*map(np.concatenate, zip(lowest, block, strict=True)))
        lowest = [column[-1:] for column in counted]  # its ties may go on in the next block
        yield [column[:-1] for column in counted[1:]]
    yield lowest[1:]


def group_auc(scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray, groups: np.ndarray) -> float | None:
    """The mean AUC within the groups that have both classes, each weighted by its rows (Zhou et al. 2018, 10)."""
    distinct, rank = np.unique(scores, return_inverse=True)
    cells, positives, negatives = by_score(
        np.unique(groups, return_inverse=True)[1] * len(distinct) + rank, positives, negatives
    )
    group = cells // max(len(distinct), 1)
    all_positives, all_negatives = np.bincount(group, positives), np.bincount(group, negatives)
    below = np.cumsum(negatives) - negatives / 2 - (np.cumsum(all_negatives) - all_negatives)[group]
    pairs = all_positives * all_negatives
    mixed = pairs > 0
    return mean(np.bincount(group, positives * below)[mixed] / pairs[mixed], (all_positives + all_negatives)[mixed])


def log_loss(logits: np.ndarray, labels: np.ndarray, weights: Weights = None) -> float | None:
    return mean_of(lambda logit, label: np.logaddexp(0, logit) - label * logit, logits, labels, weights=weights)


def entropy(rate: float) -> float:
    """The log loss of predicting the rate of positives for every row."""
    return float(-rate * np.log(rate) - (1 - rate) * np.log1p(-rate)) if 0 < rate < 1 else 0.0


def perplexity(loss: float) -> float:
    """From the mean loss in nats. It is capped, since JSON has no infinity."""
    return float(np.exp(np.minimum(loss, 700)))


def macro_f1(predicted: np.ndarray, truth: np.ndarray, weights: Weights = None) -> float | None:
    """The mean over the classes that occur or are predicted. Classes are numbers from 0."""
    size = int(max(predicted.max(initial=0), truth.max(initial=0))) + 1
    weights = np.ones(len(truth)) if weights is None else weights
    mentions = np.bincount(predicted, weights, size) + np.bincount(truth, weights, size)
    right = np.bincount(truth, weights * (predicted == truth), size)
    return mean(2 * right[mentions > 0] / mentions[mentions > 0])


def pearson(first: np.ndarray, second: np.ndarray) -> float | None:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) != 0 and np.ptp(second) != 0 else None


def spearman(first: np.ndarray, second: np.ndarray) -> float | None:
    return pearson(ranks(first), ranks(second))


def ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (np.cumsum(counts) - counts / 2)[which])


def f1_of_sets(counts: np.ndarray) -> dict[str, float | None]:
    """From each row's numbers of right, predicted and true items."""
    right, predicted, true = counts.sum(0).tolist()
    return {
        "f1": 2 * right / (predicted + true) if true else None,
        "precision": right / max(predicted, 1),
        "recall": right / true if true else None,
    }


def overlap(predicted: set, true: set) -> tuple[int, int, int]:
    return len(predicted & true), len(predicted), len(true)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Of each row, in double precision."""
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """In double precision, so that confident scores do not collapse into ties at 1.0."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
