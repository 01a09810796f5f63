"""A trained tabular model with other rows in its tables."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scarabs.models.base import TabularModel


def with_new_rows(
    old: TabularModel, changes: dict[str, Any], origins: np.ndarray, is_new: np.ndarray, firmness: np.ndarray
) -> tuple[TabularModel, Callable[[str, Tensor], Tensor]]:
    """Row `i` starts as the old row `origins[i]`. The function returned does the same for an optimizer's moments."""
    config = copy.deepcopy(old.config)
    config.update(changes)
    model, rows = type(old)(config), torch.from_numpy(origins)
    tables = old.row_tensors
    model.load_state_dict({name: held[rows] if name in tables else held for name, held in old.state_dict().items()})
    model.note_new_rows(torch.from_numpy(is_new))
    model.row_firmness = torch.from_numpy(np.where(is_new, 1, firmness[origins]))

    def carry(name: str, moment: Tensor) -> Tensor:
        if name not in tables or not moment.ndim:
            return moment
        return moment[rows].masked_fill_(torch.from_numpy(is_new)[:, None], 0)

    return model, carry
