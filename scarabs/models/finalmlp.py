"""FinalMLP (Mao et al. 2023): two gated streams of plain layers, fused by a bilinear form."""

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.zoo.needs import field_numbers
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Layer, Logit, Tower


class FeatureGate(Layer):
    """2 sigmoid(network(context)) * e (equations 4 and 5). Without fields to read, the context is learnt."""

    def __init__(self, context: list[int], fields: int, width: int, units: list[int]) -> None:
        super().__init__()
        self.context = context
        self.learnt = None if context else nn.Parameter(torch.empty(1, width))
        self.network = Tower(max(len(context), 1) * width, [*units, fields * width])

    def reset(self) -> None:
        if self.learnt is not None:  # at zero, every ReLU would be shut
            initialization.normal_(self.learnt, std=1e-2)

    def forward(self, vectors: Tensor) -> Tensor:
        context = vectors[:, self.context].flatten(1) if self.learnt is None else self.learnt
        return 2 * self.network(context).sigmoid() * vectors.flatten(1)


class Fusion(Layer):
    """b + w_1 . a + w_2 . b + the sum over heads of a' W b (equations 6 and 8)."""

    def __init__(self, first: int, second: int, heads: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = Logit(first, outputs), nn.Linear(second, outputs)
        self.weight = nn.Parameter(torch.empty(heads, first // heads, second // heads, outputs))

    def reset(self) -> None:
        initialization.normal_(self.weight, std=self.weight[..., 0].numel() ** -0.5)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        mapped = torch.einsum("bhi,hijo->bhjo", first.unflatten(1, (len(self.weight), -1)), self.weight)
        return self.first(first) + self.second(second) + (mapped.flatten(1, 2) * second[:, :, None]).sum(1)


class FinalMLPConfig(TabularConfig):
    model_type = "scarabs_finalmlp"


class FinalMLP(TabularModel):
    config_class = FinalMLPConfig

    def __init__(self, config: FinalMLPConfig) -> None:
        super().__init__(config)
        self.gates = nn.ModuleList(
            FeatureGate(
                field_numbers(getattr(config, key), self.config.fields, key), self.fields, self.width, config.gate_units
            )
            for key in ("first_context", "second_context")
            if config.gate_units is not None
        )
        self.first, self.second = self.mlp(self.flat_size), self.mlp(self.flat_size, config.second_units)
        self.fusion = Fusion(self.first.output_size, self.second.output_size, config.heads, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        first, second = [gate(vectors) for gate in self.gates] or [vectors.flatten(1)] * 2
        return self.fusion(self.first(first), self.second(second))
