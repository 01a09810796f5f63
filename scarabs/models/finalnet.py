"""FINAL (Zhu et al. 2023): layers that multiply, in one block or in two that teach each other."""

import torch
from torch import Tensor, nn

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import BatchNorm, Dropout, Logit
from scarabs.models.losses import distillation_losses


class FactorisedLayer(nn.Module):
    """Two linear maps a and b give a first and a second order: a, and a * b."""

    def __init__(self, size: int, units: int, residual: str) -> None:
        super().__init__()
        self.adds = residual == "sum"
        self.linear = nn.Linear(size, 2 * units if self.adds else units)

    def forward(self, input: Tensor) -> Tensor:
        a, b = self.linear(input).chunk(2, dim=1)
        return torch.addcmul(a, a, b) if self.adds else torch.cat([a, a * b], dim=1)


class FinalNetConfig(TabularConfig):
    model_type = "scarabs_finalnet"


class FinalNet(TabularModel):
    config_class = FinalNetConfig

    def __init__(self, config: FinalNetConfig) -> None:
        super().__init__(config)
        self.field_gate = nn.Linear(self.fields, self.fields) if config.field_gate else None
        self.first = self.block(self.flat_size * (2 if config.field_gate else 1), config.hidden_units)
        self.second = self.block(self.flat_size, config.second_units) if config.second_units else None
        self.post_init()

    def block(self, size: int, units: list[int]) -> nn.Sequential:
        config, layers = self.config, list[nn.Module]()
        for before, after in zip([size, *units], units, strict=False):
            norm = BatchNorm(after) if config.batch_norm else nn.Identity()
            layers += [FactorisedLayer(before, after, config.residual), norm, nn.ReLU(), Dropout(config.dropout)]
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
