"""0.1.2's FinalNet. A ReLU shapes each product, and two blocks learn from the label instead of from each other."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count, Rate
from scarabs.core.zoo.settings import SomeUnits, Units
from scarabs.models.base import TabularModel
from scarabs.models.finalnet import FactorisedLayer, FinalNet
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel, Scored
from scarabs.nova.models.names import Weights, layer


class FinalNetKeys(Keys):
    embedding_dim: Count = 8
    batch_norm: bool = False
    block_type: Literal["2B", "1B"] = "2B"
    use_field_gate: bool = True
    block1_hidden_units: SomeUnits = Field([64, 64, 64])
    block2_hidden_units: Units = Field([64, 64, 64])
    block1_dropout: Rate = 0.0
    block2_dropout: Rate = 0.0
    residual_type: Literal["concat", "sum"] = "concat"


class Rectified(FactorisedLayer):
    def forward(self, input: Tensor) -> Tensor:
        a, b = self.linear(input).chunk(2, dim=1)
        return torch.addcmul(a, a, b.relu()) if self.adds else torch.cat([a, a * b.relu()], dim=1)


class LabelledBlocks(FinalNet):
    def block(self, size: int, units: list[int]) -> nn.Sequential:
        block = super().block(size, units)
        for at, (before, after) in enumerate(zip([size, *units], units, strict=False)):
            block[4 * at] = Rectified(before, after, self.config.residual)
        return block

    def block_logits(self, ids: Tensor, values: Tensor | None) -> list[Tensor]:
        vectors = self.embedding(ids, values)
        parts = [vectors] if self.field_gate is None else [vectors, vectors * self.field_gate(vectors.mT).mT]
        first = self.first(torch.cat(parts, dim=1).flatten(1))
        return [first] if self.second is None else [first, self.second(vectors.flatten(1))]


class CtrWithFinalNetConfig(NovaConfig):
    model_type = "CtrWithFinalNet"
    settings = FinalNetKeys


class CtrWithFinalNet(NovaModel):
    config_class = CtrWithFinalNetConfig

    def build(self, keys: FinalNetKeys) -> TabularModel:
        second = keys.block2_hidden_units if keys.block_type == "2B" else []
        if keys.residual_type == "concat" and any(units % 2 for units in (*keys.block1_hidden_units, *second)):
            raise InputError("A layer joins two halves, so block1_hidden_units and block2_hidden_units must be even.")
        net = self.network(
            LabelledBlocks,
            embedding_size=keys.embedding_dim,
            hidden_units=keys.block1_hidden_units,
            second_units=second,
            dropout=keys.block1_dropout,
            batch_norm=keys.batch_norm,
            field_gate=keys.use_field_gate,
            residual="sum" if keys.residual_type == "sum" else "concatenation",
        )
        for dropout in net.second[3::4] if second else ():
            dropout.p = keys.block2_dropout
        return net

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | layer("field_gate.proj_field", net.field_gate)
        for number, block in enumerate(filter(None, [net.first, net.second]), start=1):
            for at in range(len(block) // 4):
                found |= layer(f"block{number}.layer.{at}", block[4 * at]) | layer(
                    f"block{number}.norm.{at}", block[4 * at + 1]
                )
            found |= layer(f"fc{number}", block[-1])
        return found

    @classmethod
    def rate_of_penalty(cls, keys: Any, old: bool) -> float:
        """Each of the three losses carries the penalty."""
        return keys.regularizer * (3 if keys.block_type == "2B" and keys.block2_hidden_units else 1)

    def scored(self, ids: Tensor, values: Tensor | None, labels: Tensor | None) -> Scored:
        blocks = torch.stack(self.net.block_logits(ids, values)).float()
        logits = blocks.mean(0)
        if labels is None:
            return Scored(logits, None)
        taught = [logits, *blocks] if len(blocks) > 1 else [logits]
        return Scored(logits, torch.stack([F.binary_cross_entropy_with_logits(own, labels) for own in taught]).sum())
