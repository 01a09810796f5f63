"""FINAL (Zhu et al. 2023): layers that multiply, in one block or in two that teach each other."""

from typing import Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from scarabs.core.errors import InputError
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp, SomeUnits, Units, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import BatchNorm, Dropout, Logit
from scarabs.models.losses import distillation_losses


class FinalNetSettings(Mlp):
    hidden_units: SomeUnits = key([400, 400], "The first block")
    second_units: Units = key([400], "The second block; [] for none")
    batch_norm: bool = key(True, "Before each activation")
    field_gate: bool = key(True, "The first block also reads the fields, gated by a mix of them")
    residual: Literal["concatenation", "sum"] = key("concatenation", "How a layer joins its two orders")
    factor_relu: bool = key(False, "Pass the second factor of each product through a ReLU")

    @model_validator(mode="after")
    def _whole_halves(self) -> Self:
        if self.residual == "concatenation" and any(units % 2 for units in (*self.hidden_units, *self.second_units)):
            raise InputError("A FinalNet layer joins two halves, so hidden_units and second_units must be even.")
        return self


ENTRY = Entry("FinalNet", "Zhu et al. 2023, FINAL: Factorized Interaction Layer", FinalNetSettings)


class FactorisedLayer(nn.Module):
    """Two linear maps a and b give a first and a second order: a, and a * b."""

    def __init__(self, size: int, units: int, residual: str, factor_relu: bool) -> None:
        super().__init__()
        self.adds, self.factor_relu = residual == "sum", factor_relu
        self.linear = nn.Linear(size, 2 * units if self.adds else units)

    def forward(self, input: Tensor) -> Tensor:
        a, b = self.linear(input).chunk(2, dim=1)
        if self.factor_relu:
            b = b.relu()
        return torch.addcmul(a, a, b) if self.adds else torch.cat([a, a * b], dim=1)


class FinalNet(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.field_gate = nn.Linear(self.fields, self.fields) if config.field_gate else None
        self.first = self.block(self.flat_size * (2 if config.field_gate else 1), config.hidden_units)
        self.second = self.block(self.flat_size, config.second_units) if config.second_units else None
        self.post_init()

    def block(self, size: int, units: list[int]) -> nn.Sequential:
        config, layers = self.config, list[nn.Module]()
        for before, after in zip([size, *units], units, strict=False):
            norm = BatchNorm(after) if config.batch_norm else nn.Identity()
            layer = FactorisedLayer(before, after, config.residual, config.factor_relu)
            layers += [layer, norm, nn.ReLU(), Dropout(config.dropout)]
        return nn.Sequential(*layers, Logit(units[-1], self.outputs))

    def run(self, ids: Tensor, values: Tensor | None, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        gated = vectors = self.embedding(ids, values)
        if self.field_gate is not None:
            gated = torch.cat([vectors, vectors * self.field_gate(vectors.mT).mT], dim=1)
        first = self.first(gated.flatten(1))
        if self.second is None:
            return first, None
        second = self.second(vectors.flatten(1))
        logits = (first + second) / 2
        if not with_loss:
            return logits, None
        return logits, distillation_losses(first, logits, self.targets) + distillation_losses(
            second, logits, self.targets
        )
