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
