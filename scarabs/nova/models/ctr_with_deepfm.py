"""0.1.2's DeepFM, whose last layer weighs the doubled products, the deep network and the first-order term."""

from typing import Any

import torch
from torch import Tensor

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, pairwise_products
from scarabs.nova.config import DeepKeys, NovaConfig
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layer, mlp


class WeighedParts(Network):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, first_order=True)
        self.deep = self.mlp(self.flat_size)
        self.logit = Logit(self.width + self.deep.output_size + 1)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        parts = [2 * pairwise_products(embeddings), self.deep(embeddings.flatten(1)), first_order]
        return self.logit(torch.cat(parts, dim=1))


class CtrWithDeepFMConfig(NovaConfig):
    model_type = "CtrWithDeepFM"
    settings = DeepKeys


class CtrWithDeepFM(NovaModel):
    config_class = CtrWithDeepFMConfig

    def build(self, keys: DeepKeys) -> TabularModel:
        return self.network(WeighedParts, embedding_size=keys.embedding_dim, hidden_units=keys.dnn_hidden_units)

    def weights(self, net: Any) -> Weights:
        return self.embeddings() | self.first_order() | mlp("mlp_layer", net.deep) | layer("out", net.logit)
