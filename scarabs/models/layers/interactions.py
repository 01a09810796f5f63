"""Layers that cross fields."""

import torch
from torch import Tensor, nn


def pairwise_products(vectors: Tensor) -> Tensor:
    """The sum of e_i * e_j over pairs i < j, in linear time (Rendle 2010, lemma 3.1): (batch, width)."""
    return 0.5 * (vectors.sum(1).square() - (vectors * vectors).sum(1))


class CrossNetwork(nn.Module):
    """x_{l+1} = x_0 * (W_l x_l + b_l) + x_l (Wang et al. 2021, equation 1)."""

    def __init__(self, size: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, size) for _ in range(layers))

    def forward(self, first: Tensor) -> Tensor:
        crossed = first
        for layer in self.layers:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        return crossed
