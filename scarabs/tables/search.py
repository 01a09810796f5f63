"""Each user's best items, from the whole catalogue."""

import math

import numpy as np
import torch
from torch import Tensor

from scarabs.models.towers import Side, TowerModel
from scarabs.tables.features.catalogue import Catalogue

_ITEMS_AT_ONCE = 8192


def best_items(
    model: TowerModel, catalogue: Catalogue, users: Side, k: int, barred: tuple[np.ndarray, np.ndarray] | None
) -> tuple[Tensor, Tensor]:
    """The scores and numbers of the `k` best. Each `barred` pair of a row and an item scores minus infinity."""
    if model.catalogue is None:
        model.catalogue = _item_vectors(model, catalogue)
    vectors = model.vectors("user", users)
    scores, numbers = vectors[:, :0], users.ids[:, :0].long()
    for start in range(0, len(catalogue), _ITEMS_AT_ONCE):
        block = vectors @ model.catalogue[start : start + _ITEMS_AT_ONCE].T
        if barred:
            rows, items = barred
            within = (items >= start) & (items < start + _ITEMS_AT_ONCE)
            block[rows[within], items[within] - start] = -torch.inf
        best, at = block.topk(min(k, block.shape[1]))
        scores, numbers = torch.cat([scores, best], 1), torch.cat([numbers, at + start], 1)
        scores, at = scores.topk(min(k, scores.shape[1]))
        numbers = numbers.gather(1, at)
    return scores, numbers


def _item_vectors(model: TowerModel, catalogue: Catalogue) -> Tensor:
    parts = []
    for rows in np.array_split(np.arange(len(catalogue)), math.ceil(len(catalogue) / _ITEMS_AT_ONCE)):
        ids, dense = (torch.tensor(matrix[rows], device=model.device) for matrix in (catalogue.ids, catalogue.dense))
        parts.append(model.vectors("item", Side(ids, dense)))
    return torch.cat(parts)
