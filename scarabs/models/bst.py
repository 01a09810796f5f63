"""Behaviour sequence transformer (Chen et al. 2019): a Transformer over the history and the candidate."""

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.models.base import TabularConfig
from scarabs.models.layers import MLP, Dropout, Layer, SelfAttention
from scarabs.models.sequential import History, SequentialModel


class Block(nn.Module):
    """Equations 2 to 6."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention, self.mix = SelfAttention(width, width, heads, scale=True), nn.Linear(width, width, bias=False)
        self.hidden, self.out = MLP(width, [4 * width], activation="leaky_relu"), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm, self.dropout = nn.LayerNorm(width), nn.LayerNorm(width), Dropout(dropout)

    def forward(self, items: Tensor, present: Tensor) -> Tensor:
        items = self.first_norm(items + self.dropout(self.mix(self.attention(items, present))))
        return self.second_norm(items + self.dropout(self.out(self.hidden(items))))


class SequenceEncoder(Layer):
    """A position is the number of steps back from the candidate, where the paper has the time since the click."""

    def __init__(self, width: int, length: int, blocks: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.empty(length + 1, width))
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(blocks))
        self.output_size = (length + 1) * width

    def reset(self) -> None:
        initialization.normal_(self.positions, std=1e-2)

    def forward(self, history: History) -> Tensor:
        lengths = history.present.sum(1, keepdim=True)
        back = torch.arange(len(self.positions), device=lengths.device)
        newest_first = (lengths - back[1:]).clamp(min=0)[:, :, None].expand_as(history.items)
        items = torch.cat([history.candidate[:, None], history.items.gather(1, newest_first)], dim=1) + self.positions
        present = back <= lengths
        for block in self.blocks:
            items = block(items, present)
        return (items * present[:, :, None]).flatten(1)


class BSTConfig(TabularConfig):
    model_type = "scarabs_bst"


class BST(SequentialModel):
    config_class = BSTConfig

    def __init__(self, config: BSTConfig) -> None:
        def reader(width: int, length: int) -> SequenceEncoder:
            return SequenceEncoder(width, length, config.blocks, config.heads, config.dropout)

        super().__init__(config, reader, "leaky_relu")
