"""Deep & Cross (Wang et al. 2017): cross layers with a vector of weights, beside a deep network."""

import torch
from torch import Tensor, nn

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, VectorCross


class DCNSettings(Mlp):
    cross_layers: Count = key(3, "The depth of the cross network")


ENTRY = Entry("DCN", "Wang et al. 2017, Deep & Cross Network", DCNSettings)


class DCN(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.cross = nn.ModuleList(VectorCross(self.flat_size) for _ in range(config.cross_layers))
        self.deep = self.mlp(self.flat_size) if config.hidden_units else None
        self.logit = Logit(self.flat_size + (self.deep.output_size if self.deep else 0), self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        flat = crossed = vectors.flatten(1)
        for layer in self.cross:
            crossed = layer(flat, crossed)
        return self.logit(torch.cat([crossed, self.deep(flat)], dim=1) if self.deep else crossed)  # equation 5
