"""0.1.2's AOANet, which is `aoanet`."""

from typing import Any

from scarabs.core.settings.base import Count
from scarabs.models.aoanet import AOANet
from scarabs.models.base import TabularModel
from scarabs.nova.config import DeepKeys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer, mlp


class AoaNetKeys(DeepKeys):
    num_interaction_layers: Count = 3
    num_subspaces: Count = 4


class CtrWithAOANetConfig(NovaConfig):
    model_type = "CtrWithAOANet"
    settings = AoaNetKeys


class CtrWithAOANet(NovaModel):
    config_class = CtrWithAOANetConfig

    def build(self, keys: AoaNetKeys) -> TabularModel:
        return self.network(
            AOANet,
            embedding_size=keys.embedding_dim,
            hidden_units=keys.dnn_hidden_units,
            interaction_layers=keys.num_interaction_layers,
            subspaces=keys.num_subspaces,
        )

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | mlp("dnn_layer", net.deep) | layer("out", net.logit)
        for at, own in enumerate(net.layers):
            parts = {"W": own.weight, "alpha": own.alpha.flatten(0, 1), "h": own.h[..., None]}
            found |= {f"gin_layer.layers.{at}.{name}": part for name, part in parts.items()}
        return found
