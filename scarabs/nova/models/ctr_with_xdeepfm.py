"""0.1.2's xDeepFM, whose filters have a bias."""

from typing import Any

from pydantic import Field
from torch import Tensor

from scarabs.core.zoo.settings import SomeUnits
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import CIN, Logit
from scarabs.nova.config import DeepKeys, NovaConfig
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layer, mlp


class XDeepFmKeys(DeepKeys):
    cin_layer_units: SomeUnits = Field([16, 16, 16])


class BiasedFilters(Network):
    def __init__(self, config: TabularConfig, units: list[int]) -> None:
        super().__init__(config, first_order=True)
        self.cin, self.deep = CIN(self.fields, units, bias=True), self.mlp(self.flat_size)
        self.cin_logit, self.logit = Logit(self.cin.output_size), Logit(self.deep.output_size)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        return first_order + self.cin_logit(self.cin(embeddings)) + self.logit(self.deep(embeddings.flatten(1)))


class CtrWithXDeepFMConfig(NovaConfig):
    model_type = "CtrWithXDeepFM"
    settings = XDeepFmKeys


class CtrWithXDeepFM(NovaModel):
    config_class = CtrWithXDeepFMConfig

    def build(self, keys: XDeepFmKeys) -> TabularModel:
        return self.network(
            BiasedFilters, keys.cin_layer_units, embedding_size=keys.embedding_dim, hidden_units=keys.dnn_hidden_units
        )

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | self.first_order() | mlp("dnn_layer", net.deep)
        for at, own in enumerate(net.cin.layers, start=1):  # stored as convolutions of width 1
            found |= {
                f"cin.cin_layer.layer_{at}.weight": own.weight[..., None],
                f"cin.cin_layer.layer_{at}.bias": own.bias,
            }
        return found | layer("cin.fc", net.cin_logit) | layer("dnn_out", net.logit)
