"""0.1.2's field-matrixed factorisation machine, which is `fmfm`."""

from typing import Any, Literal

from scarabs.core.settings.base import Count
from scarabs.models.base import TabularModel
from scarabs.models.fmfm import FmFM
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights


class FmFmKeys(Keys):
    hidden_dim: Count = 8
    field_interaction_type: Literal["matrixed", "vectorized"] = "matrixed"


class CtrWithFMFMConfig(NovaConfig):
    model_type = "CtrWithFMFM"
    settings = FmFmKeys


class CtrWithFMFM(NovaModel):
    config_class = CtrWithFMFMConfig
    is_flat = penalises_all = True

    def build(self, keys: FmFmKeys) -> TabularModel:
        self.need_pairs()
        pair_weights = "matrix" if keys.field_interaction_type == "matrixed" else "vector"
        return self.network(FmFM, embedding_size=keys.hidden_dim, pair_weights=pair_weights)

    def weights(self, net: Any) -> Weights:
        return self.embeddings() | self.first_order(bias=net.intercept.bias) | {"interaction_weight": net.pairs.weight}

    def spare(self) -> Weights:
        return {"triu_index": self.pair_mask().nonzero()}
