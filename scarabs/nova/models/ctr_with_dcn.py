"""0.1.2's Deep & Cross, which is `dcn`."""

from typing import Any

from pydantic import Field

from scarabs.core.settings.base import Count
from scarabs.core.zoo.settings import Units
from scarabs.models.base import TabularModel
from scarabs.models.dcn import DCN
from scarabs.nova.config import NovaConfig, RegularisedKeys
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer, mlp


class DcnKeys(RegularisedKeys):
    num_cross_layers: Count = 3
    dnn_hidden_units: Units = Field([])


class CtrWithDCNConfig(NovaConfig):
    model_type = "CtrWithDCN"
    settings = DcnKeys


class CtrWithDCN(NovaModel):
    config_class = CtrWithDCNConfig

    def build(self, keys: DcnKeys) -> TabularModel:
        return self.network(
            DCN,
            embedding_size=keys.embedding_dim,
            hidden_units=keys.dnn_hidden_units,
            cross_layers=keys.num_cross_layers,
        )

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | mlp("mlp_layer", net.deep) | layer("out", net.logit)
        for at, own in enumerate(net.cross):
            found |= {f"cross_layer.cross_{at}._weight.weight": own.weight, f"cross_layer.cross_{at}._bias": own.bias}
        return found
