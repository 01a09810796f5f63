"""0.1.2's neural factorisation machine, which has no norm or dropout on the pooled products."""

from typing import Any

from pydantic import Field
from torch import Tensor

from scarabs.core.settings.base import Count
from scarabs.core.zoo.settings import Units
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Intercept, Logit, pairwise_products
from scarabs.nova.config import MlpKeys, NovaConfig
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layer, mlp


class NfmKeys(MlpKeys):
    embedding_size: Count = 8
    mlp_hidden_units: Units = Field([64, 64, 64])


class BarePooling(Network):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, first_order=True)
        self.deep, self.intercept = self.mlp(self.width), Intercept()
        self.logit = Logit(self.deep.output_size)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        return self.intercept(first_order) + self.logit(self.deep(pairwise_products(embeddings)))


class CtrWithNFMConfig(NovaConfig):
    model_type = "CtrWithNFM"
    settings = NfmKeys


class CtrWithNFM(NovaModel):
    config_class = CtrWithNFMConfig
    is_flat = penalises_all = True

    def build(self, keys: NfmKeys) -> TabularModel:
        return self.network(BarePooling, embedding_size=keys.embedding_size, hidden_units=keys.mlp_hidden_units)

    def weights(self, net: Any) -> Weights:
        return (
            self.embeddings()
            | self.first_order(bias=net.intercept.bias)
            | mlp("mlp_layer", net.deep)
            | layer("out", net.logit)
        )
