"""DCN V2 (Wang et al. 2021): full-rank or low-rank cross layers, beside or below a deep network."""

from typing import Literal

import torch
from torch import Tensor

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import HIDDEN_LAYER_KEYS, Mlp, Units, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import CrossNetwork, Logit


class DCNv2Settings(Mlp):
    cross_layers: Count = key(3, "The depth of the cross network")
    structure: Literal["parallel", "stacked", "stacked_parallel", "cross_only"] = key(
        "parallel", "Whether a deep network stands beside the cross network, above it, both or neither"
    )
    stacked_units: Units | None = key(None, "In stacked_parallel, the network above the crosses. Unset: hidden_units")
    low_rank: Count | None = key(None, "The rank of each expert. Unset: full-rank layers")
    experts: Count = key(4, "In each layer, with low_rank")

    def ineffective(self) -> dict[str, str]:
        reasons = {}
        if self.structure != "stacked_parallel":
            reasons["stacked_units"] = "it belongs to model.config.structure stacked_parallel"
        if self.low_rank is None:
            reasons["experts"] = "only low-rank layers have experts, and model.config.low_rank is unset"
        if self.structure == "cross_only":
            reason = "model.config.structure is cross_only, which has no deep network"
            return reasons | dict.fromkeys(("hidden_units", *HIDDEN_LAYER_KEYS), reason)
        if self.structure == "stacked_parallel" and self.stacked_units:
            return reasons
        return reasons | super().ineffective()


ENTRY = Entry("DCNv2", "Wang et al. 2021, DCN V2", DCNv2Settings)


class DCNv2(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.cross = CrossNetwork(self.flat_size, config.cross_layers, config.low_rank, config.experts)
        self.stacked = self.mlp(self.flat_size, config.stacked_units if config.structure == "stacked_parallel" else [])
        self.deep = self.mlp(self.flat_size, [] if config.structure == "cross_only" else None)
        beside = self.stacked.output_size if config.structure.endswith("parallel") else 0
        self.logit = Logit(beside + self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        if self.config.structure.endswith("parallel"):  # figure 1b
            return self.logit(torch.cat([self.stacked(self.cross(flat)), self.deep(flat)], dim=1))
        return self.logit(self.deep(self.cross(flat)))  # figure 1a
