"""0.1.2's EDCN, which norms after its gates and crosses with what the first gate let through."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from scarabs.core.settings.base import Count, Positive
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.edcn import Bridge, Regulation
from scarabs.models.layers import MLP, BatchNorm, Logit, VectorCross
from scarabs.nova.config import MlpKeys, NovaConfig
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layer, layers, merged, mlp

BRIDGES = {
    "hadamard_product": "product",
    "pointwise_addition": "sum",
    "concatenation": "concatenation",
    "attention_pooling": "attention",
}


class EdcnKeys(MlpKeys):
    embedding_dim: Count = 8
    num_cross_layers: Count = 8
    bridge_type: Literal["hadamard_product", "pointwise_addition", "concatenation", "attention_pooling"] = (
        "hadamard_product"
    )
    use_regulation_module: bool = False
    temperature: Positive = 1.0


class Stage(nn.Module):
    def __init__(self, fields: int, size: int, keys: EdcnKeys, one_attention: bool) -> None:
        super().__init__()
        self.gate = Regulation(fields, keys.temperature) if keys.use_regulation_module else None
        self.cross_norm, self.deep_norm = (BatchNorm(size) if keys.batch_norm else nn.Identity() for _ in range(2))
        self.cross, self.deep = VectorCross(size), MLP(size, [size], keys.dropout_rates)
        self.bridge = Bridge(size, BRIDGES[keys.bridge_type])
        if one_attention and self.bridge.kind == "attention":
            self.bridge.deep_attention = self.bridge.cross_attention

    def parted(self, joined: Tensor) -> tuple[Tensor, Tensor]:
        crossed, deep = (joined, joined) if self.gate is None else self.gate(joined)
        return self.cross_norm(crossed), self.deep_norm(deep)

    def attention(self, at: int, number: int) -> Weights:
        if self.bridge.kind != "attention":
            return {}
        own: Any = self.bridge.cross_attention if number == 1 else self.bridge.deep_attention
        return layer(f"bridge_modules.{at}.attention{number}.0", own[0].linear0) | layer(
            f"bridge_modules.{at}.attention{number}.2", own[1]
        )


class NormedAfterGates(Network):
    def __init__(self, config: TabularConfig, keys: EdcnKeys, one_attention: bool) -> None:
        super().__init__(config)
        self.stages: Any = nn.ModuleList(
            Stage(self.fields, self.flat_size, keys, one_attention) for _ in range(keys.num_cross_layers)
        )
        self.logit = Logit(3 * self.flat_size)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        first, joined = None, vectors.flatten(1)
        for stage in self.stages:
            crossed, deep = stage.parted(joined)
            first = crossed if first is None else first
            crossed, deep = stage.cross(first, crossed), stage.deep(deep)
            joined = stage.bridge(crossed, deep)
        return self.logit(torch.cat([crossed, deep, joined], dim=1))


class CtrWithEDCNConfig(NovaConfig):
    model_type = "CtrWithEDCN"
    settings = EdcnKeys


class CtrWithEDCN(NovaModel):
    config_class = CtrWithEDCNConfig
    penalises_all = True

    def build(self, keys: EdcnKeys) -> TabularModel:
        # 0.1.2 pooled both sides with the first attention, so its second one was never trained.
        net = self.network(NormedAfterGates, keys, self.encoder.old, embedding_size=keys.embedding_dim)
        if keys.bridge_type == "hadamard_product":
            # Each bridge multiplies by the deep side. Were that to start near zero, nothing would reach the output.
            for stage in net.stages:
                nn.init.zeros_(stage.deep.linear0.weight)
                nn.init.ones_(stage.deep.linear0.bias)
        return net

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | layer("out", net.logit)
        for at, stage in enumerate(net.stages):
            found |= {
                f"cross_layers.{at}.weight.weight": stage.cross.weight,
                f"cross_layers.{at}.bias": stage.cross.bias,
            }
            found |= mlp(f"dense_layers.{at}", stage.deep) | layers(
                f"regulation_modules.{at}.", bn1=stage.cross_norm, bn2=stage.deep_norm
            )
            found |= stage.attention(at, 1) | ({} if self.encoder.old else stage.attention(at, 2))
            if stage.gate is not None:
                found |= {f"regulation_modules.{at}.g{side + 1}": stage.gate.gates[side] for side in (0, 1)}
            if stage.bridge.kind == "concatenation":
                found |= layer(f"bridge_modules.{at}.concat_pooling.0", stage.bridge.dense.linear0)
        return found

    def spare(self) -> Weights:
        return merged([stage.attention(at, 2) for at, stage in enumerate(self.net.stages) if self.encoder.old])
