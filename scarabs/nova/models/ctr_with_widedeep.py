"""0.1.2's Wide & Deep, which is `wide_deep` without crossed features."""

from typing import Any

from scarabs.models.base import TabularModel
from scarabs.models.wide_deep import WideDeep
from scarabs.nova.config import DeepKeys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer, mlp


class CtrWithWideDeepConfig(NovaConfig):
    model_type = "CtrWithWideDeep"
    settings = DeepKeys


class CtrWithWideDeep(NovaModel):
    config_class = CtrWithWideDeepConfig

    def build(self, keys: DeepKeys) -> TabularModel:
        return self.network(WideDeep, embedding_size=keys.embedding_dim, hidden_units=keys.dnn_hidden_units, crosses=[])

    def weights(self, net: Any) -> Weights:
        return self.embeddings() | self.first_order() | mlp("mlp_layer", net.deep) | layer("out", net.logit)
