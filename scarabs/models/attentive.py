"""What AutoInt and DESTINE share: layers of attention among the fields, with or without a deep network beside them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, SelfAttention


class InteractingLayer(nn.Module):
    """ReLU(heads + W_res e) (Song et al. 2019, equation 8)."""

    def __init__(self, attention: SelfAttention, layer_norm: bool = False, residual: bool = True) -> None:
        super().__init__()
        size, width = attention.value.in_features, attention.value.out_features
        self.attention, self.residual = attention, nn.Linear(size, width, bias=False) if residual else None
        self.norm = nn.LayerNorm(width) if layer_norm else nn.Identity()

    def forward(self, vectors: Tensor) -> Tensor:
        heads = self.attention(vectors)
        return self.norm(heads if self.residual is None else heads + self.residual(vectors)).relu()


class AttentiveModel(TabularModel):
    def __init__(self, config: TabularConfig, layer: Callable[[int], nn.Module]) -> None:
        super().__init__(config, first_order=config.first_order)
        self.layers = nn.Sequential(*map(layer, [self.width, *[config.attention_size] * (config.attention_layers - 1)]))
        self.deep = self.mlp(self.flat_size) if config.hidden_units or config.first_order else None
        deep_size = 0 if self.deep is None else self.deep.output_size
        self.logit = Logit(self.fields * config.attention_size + deep_size, self.outputs)

    def attended(self, vectors: Tensor) -> Tensor:
        return self.layers(vectors)

    def score(self, vectors: Tensor) -> Tensor:
        vectors, first_order = self.with_first_order(vectors) if self.config.first_order else (vectors, None)
        hidden = self.attended(vectors).flatten(1)
        if self.deep is not None:
            hidden = torch.cat([hidden, self.deep(vectors.flatten(1))], dim=1)
        return self.logit(hidden) if first_order is None else self.logit(hidden) + first_order
