"""DCN V2 (Wang et al. 2021): full-rank or low-rank cross layers, beside or below a deep network."""

import torch
from torch import Tensor

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import CrossNetwork, Logit


class DCNv2Config(TabularConfig):
    model_type = "scarabs_dcnv2"


class DCNv2(TabularModel):
    config_class = DCNv2Config

    def __init__(self, config: DCNv2Config) -> None:
        super().__init__(config)
        self.cross = CrossNetwork(self.flat_size, config.cross_layers, config.low_rank, config.experts)
        self.stacked = self.mlp(self.flat_size, None if config.structure == "stacked_parallel" else [])
        self.deep = self.mlp(self.flat_size, [] if config.structure == "cross_only" else None)
        beside = self.stacked.output_size if config.structure.endswith("parallel") else 0
        self.logit = Logit(beside + self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        if self.config.structure.endswith("parallel"):  # figure 1b
            return self.logit(torch.cat([self.stacked(self.cross(flat)), self.deep(flat)], dim=1))
        return self.logit(self.deep(self.cross(flat)))  # figure 1a
