"""DCN V2 (Wang et al. 2021): full-rank cross layers, beside or below a deep network."""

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
        self.cross = CrossNetwork(self.flat_size, config.cross_layers)
        self.deep = self.mlp(self.flat_size)
        self.logit = Logit(self.deep.output_size + (self.flat_size if config.structure == "parallel" else 0))
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        if self.config.structure == "stacked":  # figure 1a
            return self.logit(self.deep(self.cross(flat)))
        return self.logit(torch.cat([self.cross(flat), self.deep(flat)], dim=1))  # figure 1b
