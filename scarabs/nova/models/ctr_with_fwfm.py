"""0.1.2's field-weighted factorisation machine, which is `fwfm`."""

from typing import Any, Literal

from scarabs.core.settings.base import Count
from scarabs.models.base import TabularModel
from scarabs.models.fwfm import FwFM
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer

FIRST_ORDERS = {"FiLV": "field", "FeLV": "feature", "LW": "weight"}


class FwFmKeys(Keys):
    hidden_dim: Count = 8
    linear_type: Literal["FiLV", "FeLV", "LW"] = "FiLV"


class CtrWithFWFMConfig(NovaConfig):
    model_type = "CtrWithFWFM"
    settings = FwFmKeys


class CtrWithFWFM(NovaModel):
    config_class = CtrWithFWFMConfig
    penalises_all = True

    def build(self, keys: FwFmKeys) -> TabularModel:
        self.need_pairs()
        return self.network(FwFM, embedding_size=keys.hidden_dim, first_order=FIRST_ORDERS[keys.linear_type])

    def weights(self, net: Any) -> Weights:
        name, kind = "lw_fifv_felv_layer", self.keys.linear_type
        if kind == "FiLV":
            linear = layer(name, net.field_vectors)
        else:
            linear = self.first_order(name, width=self.keys.hidden_dim if kind == "FeLV" else 1)
        return self.embeddings(of=2 if kind == "FeLV" else 1) | linear | layer("interaction_weight_layer", net.pairs)

    def spare(self) -> Weights:
        return {"triu_index": self.pair_mask()}

    def was_flat(self, rows: int) -> bool:
        return self.keys.linear_type != "FiLV"
