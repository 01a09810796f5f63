"""0.1.2's DCN V2. Its two deep networks have widths of their own, and its mixtures share their gate."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from scarabs.core.settings.base import Count
from scarabs.core.zoo.settings import Units
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import CrossNetwork, Logit, LowRankMixture
from scarabs.nova.config import NovaConfig, RegularisedKeys
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layer, mlp


class Dcnv2Keys(RegularisedKeys):
    num_cross_layers: Count = 3
    model_structure: Literal["parallel", "crossnet_only", "stacked", "stacked_parallel"] = "parallel"
    stacked_dnn_hidden_units: Units = Field([])
    parallel_dnn_hidden_units: Units = Field([])
    use_low_rank_mixture: bool = False
    low_rank: Count = 32
    num_experts: Count = 4


class SharedGate(nn.Module):
    """Low-rank cross layers under one gate, whose experts have one bias for each layer."""

    def __init__(self, size: int, depth: int, rank: int, experts: int) -> None:
        super().__init__()
        self.gate = nn.Linear(size, experts, bias=False)
        layers = [LowRankMixture(size, rank, experts) for _ in range(depth)]
        for own in layers:
            own.gate, own.bias = None, nn.Parameter(torch.empty(size))
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, first: Tensor) -> Tensor:
        crossed = first
        for own in self.layers:
            hidden = torch.einsum("ber,eqr->beq", torch.einsum("bs,esr->ber", crossed, own.down).tanh(), own.within)
            mixed = torch.einsum("beq,be,esq->bs", hidden.tanh(), self.gate(crossed).softmax(1), own.up)
            crossed = torch.addcmul(crossed, first, mixed + own.bias)
        return crossed


class TwoDeepNetworks(Network):
    def __init__(self, config: TabularConfig, keys: Dcnv2Keys) -> None:
        super().__init__(config)
        size, depth, structure = self.flat_size, keys.num_cross_layers, keys.model_structure
        self.cross = (
            SharedGate(size, depth, keys.low_rank, keys.num_experts)
            if keys.use_low_rank_mixture
            else CrossNetwork(size, depth)
        )
        self.stacked = self.mlp(size, keys.stacked_dnn_hidden_units if "stacked" in structure else [])
        self.deep = self.mlp(size, keys.parallel_dnn_hidden_units) if "parallel" in structure else None
        self.logit = Logit(self.stacked.output_size + (0 if self.deep is None else self.deep.output_size))
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        crossed = self.stacked(self.cross(flat))
        return self.logit(crossed if self.deep is None else torch.cat([crossed, self.deep(flat)], dim=1))


class CtrWithDCNV2Config(NovaConfig):
    model_type = "CtrWithDCNV2"
    settings = Dcnv2Keys


class CtrWithDCNV2(NovaModel):
    config_class = CtrWithDCNV2Config

    def build(self, keys: Dcnv2Keys) -> TabularModel:
        return self.network(TwoDeepNetworks, keys, embedding_size=keys.embedding_dim)

    def weights(self, net: Any) -> Weights:
        found = (
            self.embeddings()
            | mlp("stacked_dnn", net.stacked)
            | mlp("parallel_dnn", net.deep)
            | layer("out", net.logit)
        )
        if not self.keys.use_low_rank_mixture:
            return found | layer("crossnet.cross_layers", net.cross.layers)
        for at, own in enumerate(net.cross.layers):
            parts = {"U_list": own.up, "V_list": own.down, "C_list": own.within, "bias": own.bias[:, None]}
            found |= {f"crossnet.{name}.{at}": part for name, part in parts.items()}
        return found | {
            f"crossnet.gating.{at}.weight": row[None] for at, row in enumerate(net.cross.gate.weight.detach())
        }

    def was_flat(self, rows: int) -> bool:
        return rows == 1 and self.keys.use_low_rank_mixture and self.keys.model_structure == "crossnet_only"
