"""0.1.2's adaptive factorisation network, whose ensemble joins two hidden layers instead of two logits."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from scarabs.core.settings.base import Count
from scarabs.core.zoo.settings import Units
from scarabs.models.afn import LogarithmicLayer
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit
from scarabs.nova.config import NovaConfig, RegularisedKeys
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layers, mlp


class AfnKeys(RegularisedKeys):
    logarithmic_neurons: Count = 5
    afn_hidden_units: Units = Field([64, 64, 64])
    ensemble_dnn: bool = True
    dnn_hidden_units: Units = Field([64, 64, 64])


class JoinedLayers(Network):
    def __init__(self, config: TabularConfig, keys: AfnKeys) -> None:
        super().__init__(config, (2 if keys.ensemble_dnn else 1) * keys.embedding_dim)
        self.logarithmic = LogarithmicLayer(self.fields, keys.logarithmic_neurons)
        self.hidden = self.mlp(keys.logarithmic_neurons * keys.embedding_dim, keys.afn_hidden_units)
        self.deep = self.mlp(self.fields * keys.embedding_dim, keys.dnn_hidden_units) if keys.ensemble_dnn else None
        self.logit = Logit(self.hidden.output_size + (0 if self.deep is None else self.deep.output_size))
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        own, *others = vectors.split(self.config.embedding_size, dim=2)
        hidden = self.hidden(self.logarithmic(own).flatten(1))
        return self.logit(hidden if self.deep is None else torch.cat([hidden, self.deep(others[0].flatten(1))], dim=1))


class CtrWithAFNConfig(NovaConfig):
    model_type = "CtrWithAFN"
    settings = AfnKeys


class CtrWithAFN(NovaModel):
    config_class = CtrWithAFNConfig

    def build(self, keys: AfnKeys) -> TabularModel:
        return self.network(JoinedLayers, keys, embedding_size=keys.embedding_dim)

    def weights(self, net: Any) -> Weights:
        found = (
            self.embeddings()
            if net.deep is None
            else self.embeddings(of=2) | self.embeddings("embedding_layer2", 1, of=2)
        )
        own = net.logarithmic
        found |= layers(
            "", coefficient_W=own.powers, log_batch_norm=own.log_norm, exp_batch_norm=own.exp_norm, out=net.logit
        )
        return found | mlp("dense_layer", net.hidden) | mlp("dnn", net.deep)
