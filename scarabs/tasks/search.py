"""Each user's best items, from the whole catalogue."""

import numpy as np
import torch
from torch import Tensor

from scarabs.features.catalogue import Catalogue
from scarabs.features.vocabulary import UNKNOWN
from scarabs.models.towers import Side, TowerModel

_ITEMS_AT_ONCE = 8192


def best_items(
    model: TowerModel, catalogue: Catalogue, users: Side, k: int, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The scores and numbers of the `k` best. Items whose ids are in a user's row of `seen` score minus infinity."""
    if model.catalogue is None:
        model.catalogue = _item_vectors(model, catalogue)
    vectors, device = model.vectors("user", users), users.ids.device
    scores, numbers = vectors[:, :0], users.ids[:, :0].long()
    for start in range(0, len(catalogue), _ITEMS_AT_ONCE):
        block = vectors @ model.catalogue[start : start + _ITEMS_AT_ONCE].T
        if seen is not None:
            item_ids = torch.tensor(catalogue.ids[start : start + _ITEMS_AT_ONCE, 0], device=device)
            block.masked_fill_(_are_among(item_ids, seen), -torch.inf)
        best, at = block.topk(min(k, block.shape[1]))
        scores, numbers = torch.cat([scores, best], 1), torch.cat([numbers, at + start], 1)
        scores, at = scores.topk(min(k, scores.shape[1]))
        numbers = numbers.gather(1, at)
    return scores, numbers


def _item_vectors(model: TowerModel, catalogue: Catalogue) -> Tensor:
    parts = (
        (torch.tensor(part, device=model.device) for part in (catalogue.ids[rows], catalogue.dense[rows]))
        for rows in np.array_split(np.arange(len(catalogue)), -(-len(catalogue) // _ITEMS_AT_ONCE))
    )
    return torch.cat([model.vectors("item", Side(*part)) for part in parts])


def _are_among(item_ids: Tensor, seen: Tensor) -> Tensor:
    """(users, items). Items may share an id, and the unknown one names none of them."""
    distinct, which = item_ids.unique(return_inverse=True)
    at = torch.searchsorted(distinct, seen.contiguous()).clamp(max=len(distinct) - 1)
    at = at.where((distinct[at] == seen) & (seen != UNKNOWN), len(distinct))
    return seen.new_zeros(len(seen), len(distinct) + 1, dtype=torch.bool).scatter_(1, at, True)[:, which]
