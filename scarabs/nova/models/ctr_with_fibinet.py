"""0.1.2's FiBiNET: `fibinet` with one bilinear layer for both branches."""

from typing import Any, Literal

import torch
from pydantic import Field

from scarabs.core.settings.base import Count, Positive
from scarabs.core.zoo.settings import Units
from scarabs.models.base import TabularModel
from scarabs.models.fibinet import FiBiNET
from scarabs.nova.config import MlpKeys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer, mlp

SHARINGS = {"field_interaction": "pair", "field_all": "all", "field_each": "each"}
STORED = "bilinear_layer.bilinear_layer"


class FiBiNetKeys(MlpKeys):
    embedding_size: Count = 8
    mlp_hidden_units: Units = Field([64, 64, 64])
    reduction_ratio: Positive = 3.0
    bilinear_type: Literal["field_interaction", "field_all", "field_each"] = "field_interaction"


class CtrWithFiBiNETConfig(NovaConfig):
    model_type = "CtrWithFiBiNET"
    settings = FiBiNetKeys


class CtrWithFiBiNET(NovaModel):
    config_class = CtrWithFiBiNETConfig
    is_flat = penalises_all = True

    def build(self, keys: FiBiNetKeys) -> TabularModel:
        self.need_pairs()
        net = self.network(
            FiBiNET,
            embedding_size=keys.embedding_size,
            hidden_units=keys.mlp_hidden_units,
            reduction_ratio=keys.reduction_ratio,
            bilinear=SHARINGS[keys.bilinear_type],
        )
        net.reweighted = net.plain
        return net

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | self.first_order() | mlp("mlp_layer", net.deep) | layer("out", net.logit)
        for at, matrix in enumerate(net.plain.weight.detach()):
            found[f"{STORED}.weight" if net.plain.sharing == "all" else f"{STORED}.{at}.weight"] = matrix.T
        return (
            found
            | layer("senet_layer.excitation.0", net.senet.reduce)
            | layer("senet_layer.excitation.2", net.senet.expand)
        )

    def spare(self) -> Weights:
        """The last field is never the first of a pair."""
        return (
            {f"{STORED}.{self.net.fields - 1}.weight": torch.eye(self.net.width)}
            if self.net.plain.sharing == "each"
            else {}
        )
