"""Metrics over a whole set of predictions."""

import numpy as np


def roc_auc(scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """The chance that a positive outscores a negative, ties counting half; `None` if a class is absent.

    Each score stands for `positives` and `negatives` rows, so rows may come singly or already counted.
    """
    _, group = np.unique(scores, return_inverse=True)
    positives, negatives = np.bincount(group, positives), np.bincount(group, negatives)
    pairs = positives.sum() * negatives.sum()
    if not pairs:
        return None
    return float(np.dot(positives, np.cumsum(negatives) - negatives / 2) / pairs)


def log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    logits = logits.astype(np.float64)
    return float(np.mean(np.logaddexp(0, logits) - labels * logits))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """In double precision, so that confident scores do not collapse into ties at 1.0."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
