"""EDCN (Chen et al. 2021): a cross network and a deep network that are joined, and parted again, at each layer."""

import copy
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.settings.base import Count, Positive, Rate
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Embedded, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import MLP, BatchNorm, Layer, Logit, VectorCross


class EDCNSettings(Embedded):
    cross_layers: Count = key(3, "The depth of both networks")
    bridge: Literal["product", "sum", "concatenation", "attention"] = key("product", "How a layer's outputs are joined")
    regulation: bool = key(True, "Gate the fields for each network")
    tau: Positive = key(1.0, "The temperature of the gates' softmax")
    dropout: Rate = key(0.0, "After each deep layer")
    batch_norm: bool = key(True, "In each deep layer, and before the gates")
    norm_after_gates: bool = key(False, "Norm each side after its gate instead, and cross with the first gate's output")

    def ineffective(self) -> dict[str, str]:
        if not self.regulation:
            return {"tau": "model.config.regulation is false, so there are no gates"}
        return {}


ENTRY = Entry("EDCN", "Chen et al. 2021, Enhancing Explicit and Implicit Feature Interactions", EDCNSettings)


class Regulation(Layer):
    """Gives each of the two networks the fields under a softmax of its own."""

    def __init__(self, fields: int, temperature: float) -> None:
        super().__init__()
        self.gates, self.temperature = nn.Parameter(torch.empty(2, fields)), temperature

    def reset(self) -> None:
        initialization.ones_(self.gates)

    def forward(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        shares = (self.gates / self.temperature).softmax(1)
        for_cross, for_deep = shares.repeat_interleave(flat.shape[1] // shares.shape[1], dim=1)
        return flat * for_cross, flat * for_deep


class Bridge(nn.Module):
    def __init__(self, size: int, kind: str) -> None:
        super().__init__()
        self.kind = kind
        if kind == "concatenation":
            self.dense = MLP(2 * size, [size])
        elif kind == "attention":
            self.cross_attention, self.deep_attention = (
                nn.Sequential(MLP(size, [size]), nn.Linear(size, size, bias=False), nn.Softmax(1)) for _ in range(2)
            )

    def forward(self, crossed: Tensor, deep: Tensor) -> Tensor:
        if self.kind == "concatenation":
            return self.dense(torch.cat([crossed, deep], dim=1))
        if self.kind == "attention":
            return self.cross_attention(crossed) * crossed + self.deep_attention(deep) * deep
        return crossed * deep if self.kind == "product" else crossed + deep


class EDCN(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        size, layers = self.flat_size, range(config.cross_layers)
        self.norms = nn.ModuleList(BatchNorm(size) if config.batch_norm else nn.Identity() for _ in layers)
        if config.norm_after_gates:
            self.deep_norms = copy.deepcopy(self.norms)
        self.gates = nn.ModuleList(Regulation(self.fields, config.tau) for _ in layers if config.regulation)
        self.cross = nn.ModuleList(VectorCross(size) for _ in layers)
        norms_deep_layers = config.batch_norm and not config.norm_after_gates
        self.deep = nn.ModuleList(MLP(size, [size], config.dropout, norms_deep_layers) for _ in layers)
        self.bridges = nn.ModuleList(Bridge(size, config.bridge) for _ in layers)
        self.logit = Logit(3 * size, self.outputs)
        self.post_init()
        if config.bridge == "product" and config.norm_after_gates:
            # Each bridge multiplies by the deep side. Were that to start near zero, nothing would reach the output.
            for deep in self.deep:
                initialization.zeros_(deep.get_parameter("linear0.weight"))
                initialization.ones_(deep.get_parameter("linear0.bias"))

    def gated(self, at: int, joined: Tensor) -> tuple[Tensor, Tensor]:
        return self.gates[at](joined) if self.gates else (joined, joined)

    def score(self, vectors: Tensor) -> Tensor:
        first = joined = vectors.flatten(1)
        for at, norm in enumerate(self.norms):
            if self.config.norm_after_gates:
                crossed, deep = self.gated(at, joined)
                crossed, deep = norm(crossed), self.deep_norms[at](deep)
                first = crossed if at == 0 else first
            else:
                crossed, deep = self.gated(at, norm(joined))
            crossed, deep = self.cross[at](first, crossed), self.deep[at](deep)
            joined = self.bridges[at](crossed, deep)
        return self.logit(torch.cat([crossed, deep, joined], dim=1))
