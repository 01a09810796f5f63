"""0.1.2's logistic regression, which is `lr`."""

from typing import Any

from scarabs.models.base import TabularModel
from scarabs.models.lr import LR
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights


class CtrWithLRConfig(NovaConfig):
    model_type = "CtrWithLR"
    settings = Keys


class CtrWithLR(NovaModel):
    config_class = CtrWithLRConfig
    is_flat = penalises_all = True

    def build(self, keys: Keys) -> TabularModel:
        return self.network(LR)

    def weights(self, net: Any) -> Weights:
        return self.first_order(bias=net.intercept.bias)
