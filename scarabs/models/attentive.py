"""What AutoInt and DESTINE share: layers of attention among the fields, with or without a deep network beside them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, SelfAttention


class InteractingLayer(nn.Module):
    """ReLU(heads + W_res e) (Song et al. 2019, equation 8)."""

    def __init__(self, attention: SelfAttention, layer_norm: bool = False) -> None:
        super().__init__()
        size, width = attention.value.in_features, attention.value.out_features
        self.attention, self.residual = attention, nn.Linear(size, width, bias=False)
        self.norm = nn.LayerNorm(width) if layer_norm else nn.Identity()

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(self.attention(vectors) + self.residual(vectors)).relu()


class AttentiveModel(TabularModel):
    def __init__(self, config: TabularConfig, layer: Callable[[int], InteractingLayer]) -> None:
        super().__init__(config)
        self.layers = nn.Sequential(*map(layer, [self.width, *[config.attention_size] * (config.attention_layers - 1)]))
        self.deep = self.mlp(self.flat_size) if config.hidden_units else None
        self.logit = Logit(
            self.fields * config.attention_size + (self.deep.output_size if self.deep else 0), self.outputs
        )
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        attended = self.layers(vectors).flatten(1)
        return self.logit(torch.cat([attended, self.deep(vectors.flatten(1))], dim=1) if self.deep else attended)
