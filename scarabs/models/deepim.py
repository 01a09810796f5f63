"""Deep interaction machine (Yu et al. 2020): exact products of up to `order` fields, beside a deep network."""

import torch
from torch import Tensor, nn

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import BatchNorm, Logit, symmetric_polynomials


class DeepIMSettings(Mlp):
    order: Count = key(3, "The most fields in one product")
    interaction_norm: bool = key(False, "Batch norm on the products")


ENTRY = Entry("DeepIM", "Yu et al. 2020, Deep Interaction Machine", DeepIMSettings)


class DeepIM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        size = config.order * self.width
        self.norm = BatchNorm(size) if config.interaction_norm else nn.Identity()
        self.machine, self.deep = nn.Linear(size, self.outputs), self.mlp(self.flat_size)
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        products = torch.cat(symmetric_polynomials(vectors, self.config.order), dim=1)
        return self.machine(self.norm(products)) + self.logit(self.deep(vectors.flatten(1)))
