"""What a finished run reports."""

from dataclasses import dataclass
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
