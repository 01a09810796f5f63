"""0.1.2's deep interaction machine, which is `deepim`."""

from typing import Any

from scarabs.core.settings.base import Count
from scarabs.models.base import TabularModel
from scarabs.models.deepim import DeepIM
from scarabs.nova.config import DeepKeys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer, layers, mlp


class DeepImKeys(DeepKeys):
    im_order: Count = 2
    im_batch_norm: bool = False


class CtrWithDeepIMConfig(NovaConfig):
    model_type = "CtrWithDeepIM"
    settings = DeepImKeys


class CtrWithDeepIM(NovaModel):
    config_class = CtrWithDeepIMConfig

    def build(self, keys: DeepImKeys) -> TabularModel:
        return self.network(
            DeepIM,
            embedding_size=keys.embedding_dim,
            hidden_units=keys.dnn_hidden_units,
            order=keys.im_order,
            interaction_norm=keys.im_batch_norm,
        )

    def weights(self, net: Any) -> Weights:
        machine = layers("im_layer.", bn=net.norm, fc=net.machine)
        return self.embeddings() | machine | mlp("mlp_layer", net.deep) | layer("out", net.logit)
