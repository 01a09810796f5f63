"""Between a model's outputs, the arrays that an objective observes, and the table of predictions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import TrainingError
from scarabs.training.tasks.objective import Observed

if TYPE_CHECKING:
    import torch


def objects(values: Sequence[Any]) -> np.ndarray:
    """One entry for each, even where they are lists of one length."""
    return np.fromiter(values, object, len(values))


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {name: objects([row[name] for row in rows]) for name in rows[0]}


def table_of(observed: Observed, types: Mapping[str, pa.DataType]) -> pa.Table:
    return pa.table({name: pa.array(observed[name].tolist(), kind) for name, kind in types.items()})


def as_numbers(tensor: torch.Tensor) -> np.ndarray:
    """A model that has diverged must not pass for one that finds nothing."""
    if not tensor.isfinite().all():
        raise TrainingError("The model's scores are NaN. Lower train.learning_rate, or set train.precision=fp32.")
    return tensor.float().cpu().numpy()
