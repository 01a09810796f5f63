"""Product-based neural network (Qu et al. 2016): a deep network over the embeddings and their products."""

from typing import Literal

import torch
from torch import Tensor

from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, inner_products, pair_count


class PNNSettings(Mlp):
    product: Literal["inner", "outer", "both"] = key("inner", "IPNN, OPNN or PNN*")


ENTRY = Entry("PNN", "Qu et al. 2016, Product-based Neural Networks", PNNSettings)


class PNN(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        inner, outer = config.product != "outer", config.product != "inner"
        self.deep = self.mlp(self.flat_size + inner * pair_count(self.fields) + outer * self.width**2)
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        signals = [vectors.flatten(1)]
        if self.config.product != "outer":
            signals.append(inner_products(vectors))
        if self.config.product != "inner":  # every pair's outer product, superposed (equation 15)
            total = vectors.sum(1)
            signals.append((total[:, :, None] * total[:, None, :]).flatten(1))
        return self.logit(self.deep(torch.cat(signals, dim=1)))
