"""0.1.2's product-based network, which is `pnn` with inner products."""

from typing import Any

from scarabs.models.base import TabularModel
from scarabs.models.pnn import PNN
from scarabs.nova.config import DeepKeys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer, mlp


class CtrWithPNNConfig(NovaConfig):
    model_type = "CtrWithPNN"
    settings = DeepKeys


class CtrWithPNN(NovaModel):
    config_class = CtrWithPNNConfig

    def build(self, keys: DeepKeys) -> TabularModel:
        return self.network(PNN, embedding_size=keys.embedding_dim, hidden_units=keys.dnn_hidden_units, product="inner")

    def weights(self, net: Any) -> Weights:
        return self.embeddings() | mlp("dnn_layer", net.deep) | layer("dnn_out", net.logit)

    def spare(self) -> Weights:
        return {"triu_index": self.pair_mask()}
