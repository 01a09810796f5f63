"""A trained tabular model with other rows in its tables."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch

from scarabs.models.base import TabularModel


class RowOrigins(NamedTuple):
    """Row `i` of a new table starts as the old row `rows[i]`."""

    rows: np.ndarray
    is_new: np.ndarray  # whether it is only a copy of that, and so has no optimizer's state yet


def with_new_rows(
    old: TabularModel, changes: dict[str, Any], origins: RowOrigins, firmness: np.ndarray
) -> TabularModel:
    config = copy.deepcopy(old.config)
    config.update(changes)
    model, rows = type(old)(config), torch.from_numpy(origins.rows)
    tables = old.row_tensors
    model.load_state_dict({name: held[rows] if name in tables else held for name, held in old.state_dict().items()})
    model.note_new_rows(torch.from_numpy(origins.is_new))
    model.row_firmness = torch.from_numpy(np.where(origins.is_new, 1, firmness[origins.rows]))
    return model
