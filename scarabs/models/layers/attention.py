"""Self-attention among a row's fields, or along its history."""

import torch
from torch import Tensor, nn


class SelfAttention(nn.Module):
    """Maps (batch, items, size) to the joined heads, (batch, items, width)."""

    def __init__(self, size: int, width: int, heads: int, scale: bool) -> None:
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5 if scale else 1.0
        self.query, self.key, self.value = (nn.Linear(size, width, bias=False) for _ in range(3))

    def by_head(self, vectors: Tensor) -> Tensor:
        """(batch, heads, items, a head's width)."""
        return vectors.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def weights(self, vectors: Tensor, present: Tensor | None) -> Tensor:
        """(batch, heads, keys, queries): on a CPU, a softmax over a short last axis is several times as slow."""
        scores = self.by_head(self.key(vectors)) @ self.by_head(self.query(vectors) * self.scale).mT
        return (scores if present is None else scores.masked_fill(~present[:, None, :, None], -torch.inf)).softmax(2)

    def forward(self, vectors: Tensor, present: Tensor | None = None) -> Tensor:
        """Only the items that are `present` are attended to. Each row must have one."""
        return (self.weights(vectors, present).mT @ self.by_head(self.value(vectors))).transpose(1, 2).flatten(2)
