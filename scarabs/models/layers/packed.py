"""Sequences that lie end to end, so that only attention ever sees padding, and little of it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from scarabs.core.arrays import places_of, starts_of

_GROUPS_IN_A_DOUBLING, _SHORTEST_GROUP = 1.5, 8


class Packed:
    """The layout of (steps, width) tensors. For attention, sequences of similar lengths are padded together.

    Padding follows a sequence's last step, so causal attention needs no mask for it.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        starts = starts_of(lengths)
        kinds = np.ceil(np.log2(lengths.clip(_SHORTEST_GROUP)) * _GROUPS_IN_A_DOUBLING)
        grids, are_real = [], []
        for kind in np.unique(kinds):
            own = kinds == kind
            places = np.arange(lengths[own].max())
            grids.append(starts[own, None] + np.minimum(places, lengths[own, None] - 1))
            are_real.append(places < lengths[own, None])
        steps, is_real = np.concatenate(grids, axis=None), np.concatenate(are_real, axis=None)
        padded_places = np.empty(lengths.sum(), np.int64)
        padded_places[steps[is_real]] = np.flatnonzero(is_real)

        self.shapes = [grid.shape for grid in grids]
        self.longest = int(lengths.max())
        self.positions = torch.as_tensor(places_of(lengths), device=device)
        self._steps = torch.as_tensor(steps, device=device)
        self._padded_places = torch.as_tensor(padded_places, device=device)

    def padded(self, packed: Tensor) -> list[Tensor]:
        """From (steps, ...) to (sequences, length, ...) for each group."""
        groups = packed.index_select(0, self._steps).split([math.prod(shape) for shape in self.shapes])
        return [group.unflatten(0, shape) for group, shape in zip(groups, self.shapes, strict=True)]

    def packed(self, groups: Sequence[Tensor]) -> Tensor:
        return torch.cat([group.flatten(0, 1) for group in groups]).index_select(0, self._padded_places)


def split_heads(group: Tensor, heads: int) -> tuple[Tensor, ...]:
    """From (sequences, length, 3 * width) to queries, keys and values of (sequences, heads, length, width / heads)."""
    return group.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def join_heads(attended: Tensor) -> Tensor:
    return attended.transpose(1, 2).flatten(2)
