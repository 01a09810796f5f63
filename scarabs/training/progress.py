"""Where a run stands. With the weights and the optimizer's tensors, this is all that a restart needs.

Batches, id dropout and the random state of each step derive from the seed and the step, so none is stored.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from scarabs.core.job import Train

_LEAST_FALL = 1e-3  # on separable rows a loss goes on falling for ever
_MOST_OUTLIER_COST = 1.3  # times the lowest error. Beyond that, the model is at fault rather than the rows


@dataclass
class Progress:
    step: int = 0
    examples: int = 0
    tokens: int = 0
    train_seconds: float = 0.0

    # Since the last logged line.
    loss_sum: float = 0.0
    loss_terms: int = 0
    figure_sums: dict[str, float] = field(default_factory=dict)  # over the steps, of what `PreparesExamples` reports
    figure_steps: int = 0

    best_step: int | None = None
    best_score: float | None = None
    best_trimmed: float | None = None
    best_metrics: dict[str, Any] = field(default_factory=dict)
    best_sample: dict[str, list[float]] | None = None  # what the best model made of the proof's rows
    best_calibration: Any = None
    best_thresholds: Any = None
    evaluated_step: int | None = None

    # The validation metrics of a trivial predictor, and of a trained model that the run started from.
    baseline: dict[str, Any] | None = None
    start: dict[str, Any] | None = None
    start_replicates: list[float | None] = field(default_factory=list)  # its score without each part of the rows

    # These follow the regular evaluations alone, so that ending a run early and extending it changes nothing.
    record_score: float | None = None
    record_trimmed: float | None = None
    record_loss: float | None = None
    stale_evaluations: int = 0
    plateau_cuts: int = 0
    plateau_steps: list[int] = field(default_factory=list)
    stopped_early: bool = False

    loss_scaler: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)  # the `state` of each

    def note_evaluation(
        self,
        metrics: dict[str, Any],
        score: float,
        is_regular: bool,
        train: Train,
        allowance: float = 0.0,
        trimmed: float | None = None,
    ) -> None:
        """`score` is the chosen metric, turned so that more is better.

        The starting model stays the best only if it leads by more than `allowance`, and so loses a tie. Other ties go
        to the lower loss: accuracy stands still for as long as a model that is learning names the commonest class.

        `trimmed` is a negated error without the worst rows, and a gain in it counts too. In a few hundred rows, one
        odd label can cost more the better the others are fitted, and the first epoch would win.
        """
        self.evaluated_step = self.step
        best = -math.inf if self.best_score is None else self.best_score
        loss = _loss_in(metrics)
        is_near = self.record_score is not None and score > _MOST_OUTLIER_COST * self.record_score
        if self.best_step == 0:
            is_best = score >= best - allowance
        else:
            is_best = score > best or (score == best and _has_fallen(_loss_in(self.best_metrics), loss))
            is_best |= is_near and _has_risen(self.best_trimmed, trimmed)
        if is_best:
            self.best_step, self.best_score, self.best_metrics = self.step, score, metrics
            self.best_trimmed = trimmed
        if not is_regular:
            return
        wins_tie = score == self.record_score and _has_fallen(self.record_loss, loss, train.min_gain)
        if self.record_score is None or score > self.record_score + train.min_gain or wins_tie:
            self.record_score, self.record_loss, self.stale_evaluations = score, loss, 0
            self.record_trimmed = trimmed
        elif is_near and _has_risen(self.record_trimmed, trimmed, train.min_gain):
            self.record_trimmed, self.stale_evaluations = trimmed, 0
        elif self.step > (train.warmup_steps or 0):
            self.stale_evaluations += 1
            if train.schedule == "plateau" and self.stale_evaluations % (train.plateau_patience or 1) == 0:
                self.plateau_cuts += 1
                self.plateau_steps.append(self.step)
            self.stopped_early |= self.stale_evaluations == train.early_stopping


def _has_fallen(earlier: float | None, loss: float | None, by: float = 0.0) -> bool:
    return earlier is not None and loss is not None and loss < earlier - max(by, _LEAST_FALL)


def _has_risen(earlier: float | None, score: float | None, by: float = 0.0) -> bool:
    return earlier is not None and score is not None and score > earlier + by


def _loss_in(metrics: dict[str, Any]) -> float | None:
    return metrics.get("log_loss", metrics.get("loss"))
