"""MaskNet (Wang et al. 2021): each row makes its own masks for the embeddings and hidden layers."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.settings.base import Count, Positive
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import DEEP, Mlp, SomeUnits, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Dropout, Layer, Logit, Tower


class MaskNetSettings(Mlp):
    hidden_units: SomeUnits = key(DEEP, "The layers above parallel blocks, or the serial blocks themselves")
    structure: Literal["parallel", "serial"] = key("parallel", "Blocks side by side, or one on another")
    blocks: Count = key(3, "The number of parallel blocks")
    block_size: Count = key(50, "The width of each")
    reduction_ratio: Positive = key(2.0, "A mask's hidden width over its output's")
    embedding_norm: bool = key(True, "Layer norm on each field's vector")
    block_norm: bool = key(True, "Layer norm in each block")
    masks_after_norm: bool = key(False, "Make the masks from the embeddings after their norm")

    def ineffective(self) -> dict[str, str]:
        reasons = {} if self.embedding_norm else {"masks_after_norm": "model.config.embedding_norm is false"}
        if self.structure == "serial":
            reason = "model.config.structure is serial, whose blocks follow hidden_units and have layer norm"
            reasons |= dict.fromkeys(("blocks", "block_size", "batch_norm"), reason)
        return reasons


ENTRY = Entry("MaskNet", "Wang et al. 2021, MaskNet", MaskNetSettings)


class FieldNorm(Layer):
    """A layer norm for each field."""

    def __init__(self, fields: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(fields, width)), nn.Parameter(torch.empty(fields, width))

    def reset(self) -> None:
        initialization.ones_(self.weight)
        initialization.zeros_(self.bias)

    def forward(self, vectors: Tensor) -> Tensor:
        return torch.addcmul(self.bias, F.layer_norm(vectors, vectors.shape[2:]), self.weight)


class MaskBlock(nn.Module):
    """ReLU(LN(W (mask(embeddings) * input)))."""

    def __init__(self, flat_size: int, size: int, units: int, ratio: float, dropout: float, norm: bool) -> None:
        super().__init__()
        self.mask = Tower(flat_size, [max(1, int(size * ratio)), size])
        self.linear, self.dropout = nn.Linear(size, units, bias=False), Dropout(dropout)
        self.norm = nn.LayerNorm(units) if norm else nn.Identity()

    def forward(self, flat: Tensor, input: Tensor) -> Tensor:
        return self.dropout(self.norm(self.linear(self.mask(flat) * input)).relu())


class MaskNet(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        size, is_serial = self.flat_size, config.structure == "serial"
        units = config.hidden_units if is_serial else [config.block_size] * config.blocks
        inputs = [size, *units[:-1]] if is_serial else [size] * len(units)
        self.norm = FieldNorm(self.fields, self.width) if config.embedding_norm else nn.Identity()
        self.blocks = nn.ModuleList(
            MaskBlock(size, before, after, config.reduction_ratio, config.dropout, config.block_norm)
            for before, after in zip(inputs, units, strict=True)
        )
        self.deep = self.mlp(units[-1], []) if is_serial else self.mlp(sum(units))
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        hidden = self.norm(vectors).flatten(1)
        flat = hidden if self.config.masks_after_norm else vectors.flatten(1)
        if self.config.structure == "parallel":
            return self.logit(self.deep(torch.cat([block(flat, hidden) for block in self.blocks], dim=1)))
        for block in self.blocks:
            hidden = block(flat, hidden)
        return self.logit(hidden)
