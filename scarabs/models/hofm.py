"""Higher-order factorisation machine (Blondel et al. 2016): products of up to `order` fields."""

import torch
from torch import Tensor

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Intercept, Total, symmetric_polynomials


class HOFMConfig(TabularConfig):
    model_type = "scarabs_hofm"


class HOFM(TabularModel):
    config_class = HOFMConfig

    def __init__(self, config: HOFMConfig) -> None:
        copies = 1 if config.shared else config.order - 1
        super().__init__(config, copies * config.embedding_size, first_order=True)
        self.total = Total((config.order - 1) * config.embedding_size, self.outputs)
        self.intercept = Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        if self.config.shared:
            kernels = symmetric_polynomials(embeddings, self.config.order)[1:]
        else:
            by_order = enumerate(embeddings.split(self.config.embedding_size, dim=2), start=2)
            kernels = [symmetric_polynomials(own, order)[-1] for order, own in by_order]
        return self.intercept(first_order + self.total(torch.cat(kernels, dim=1)))
