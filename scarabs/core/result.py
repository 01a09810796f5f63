"""What a finished run reports."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Result:
    output_dir: str
    model_dir: str
    metrics: dict[str, dict[str, Any]]  # for "valid" and "test", where they exist: the best model's metrics and "rows"
    steps: int
    best_step: int
    resumed_from_step: int
    train_seconds: float
    examples_per_second: float
    skipped_rows: dict[str, int] = field(default_factory=dict)  # in each split, with data.skip_bad_rows
    baseline: dict[str, Any] | None = None  # the validation metrics of a trivial predictor
    start: dict[str, Any] | None = None  # those of the trained model that the run started from


@dataclass(frozen=True)
class SweepResult(Result):
    """The winner's result."""

    settings: dict[str, Any] = field(default_factory=dict)  # its values of the space's keys
    trials: list[dict[str, Any]] = field(default_factory=list)  # the rows of trials.csv
