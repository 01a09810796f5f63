"""AOANet (Lang et al. 2021): interactions whose operation and whose pairs are both learnt."""

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Layer, Logit


class AOANetSettings(Mlp):
    interaction_layers: Count = key(2, "The depth of the interaction network")
    subspaces: Count = key(4, "The vectors that each layer gives")


ENTRY = Entry("AOANet", "Lang et al. 2021, Architecture and Operation Adaptive Network", AOANetSettings)


class Interaction(Layer):
    """B'[o, a] = the sum over s, f and c of alpha[s, f, o] E[f, a] B[s, c] W[o, a, c] h[o, c]."""

    def __init__(self, fields: int, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(inputs, fields, outputs))
        self.weight, self.h = (
            nn.Parameter(torch.empty(outputs, width, width)),
            nn.Parameter(torch.empty(outputs, width)),
        )

    def reset(self) -> None:
        initialization.normal_(self.alpha, std=self.alpha[..., 0].numel() ** -0.5)
        initialization.copy_(self.weight, torch.eye(self.h.shape[1]).expand_as(self.weight))  # a Hadamard product
        initialization.ones_(self.h)

    def forward(self, vectors: Tensor, subspaces: Tensor) -> Tensor:
        # The sums over f and over c are independent, which spares the outer products.
        fused = torch.einsum("bfa,sfo->bsoa", vectors, self.alpha)
        return (fused * torch.einsum("bsc,oac->bsoa", subspaces, self.weight * self.h[:, None])).sum(1)


class AOANet(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        inputs = [self.fields, *[config.subspaces] * (config.interaction_layers - 1)]
        self.layers = nn.ModuleList(Interaction(self.fields, count, config.subspaces, self.width) for count in inputs)
        self.deep = self.mlp(self.flat_size)
        self.logit = Logit(self.deep.output_size + config.subspaces * self.width, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        subspaces = vectors
        for layer in self.layers:
            subspaces = layer(vectors, subspaces)
        return self.logit(torch.cat([self.deep(vectors.flatten(1)), subspaces.flatten(1)], dim=1))
