"""0.1.2's factorisation machine, which is `fm`."""

from typing import Any

from scarabs.core.settings.base import Count
from scarabs.models.base import TabularModel
from scarabs.models.fm import FM
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights


class FmKeys(Keys):
    hidden_dim: Count = 8


class CtrWithFMConfig(NovaConfig):
    model_type = "CtrWithFM"
    settings = FmKeys


class CtrWithFM(NovaModel):
    config_class = CtrWithFMConfig
    is_flat = penalises_all = True

    def build(self, keys: FmKeys) -> TabularModel:
        return self.network(FM, embedding_size=keys.hidden_dim)

    def weights(self, net: Any) -> Weights:
        return self.embeddings() | self.first_order(bias=net.intercept.bias)
