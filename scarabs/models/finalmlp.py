"""FinalMLP (Mao et al. 2023): two gated streams of plain layers, fused by a bilinear form."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count, Names
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.needs import Fields, field_numbers
from scarabs.core.zoo.settings import Mlp, SomeUnits, Units, key, must_divide
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Layer, Logit, Tower


class FinalMLPSettings(Mlp):
    hidden_units: SomeUnits = key([400], "The first stream")
    second_units: SomeUnits = key([100], "The second stream")
    gate_units: Units | None = key([400], "The hidden layers of each stream's gate; null for no gates")
    first_context: Names = key([], "The columns that the first gate reads. None: a learnt vector")
    second_context: Names = key([], "The same for the second gate")
    heads: Count = key(5, "The parts that the bilinear fusion is cut into")
    last_relu: bool = key(True, "End each stream in a ReLU")

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        for name in ("hidden_units", "second_units"):
            must_divide(self, "heads", f"the last of {name}", getattr(self, name)[-1])
        if self.gate_units is None and (self.first_context or self.second_context):
            raise InputError("model.config.gate_units is null, so no gate can read a context. Remove one of them.")
        return self


def check_contexts(name: str, config: Mapping[str, Any], fields: Fields, heads: Fields) -> None:
    for context in ("first_context", "second_context"):
        field_numbers(config[context], fields, context)


ENTRY = Entry("FinalMLP", "Mao et al. 2023, FinalMLP", FinalMLPSettings, check=check_contexts)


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


class FinalMLP(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.gates = nn.ModuleList(
            FeatureGate(
                field_numbers(getattr(config, key), self.config.fields, key), self.fields, self.width, config.gate_units
            )
            for key in ("first_context", "second_context")
            if config.gate_units is not None
        )
        self.first, self.second = self.mlp(self.flat_size), self.mlp(self.flat_size, config.second_units)
        if not config.last_relu:
            delattr(self.first, f"relu{len(config.hidden_units) - 1}")
            delattr(self.second, f"relu{len(config.second_units) - 1}")
        self.fusion = Fusion(self.first.output_size, self.second.output_size, config.heads, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        first, second = [gate(vectors) for gate in self.gates] or [vectors.flatten(1)] * 2
        return self.fusion(self.first(first), self.second(second))
