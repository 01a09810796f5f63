"""0.1.2's field-aware factorisation machine, which is `ffm`."""

from typing import Any

from scarabs.core.settings.base import Count
from scarabs.models.base import TabularModel
from scarabs.models.ffm import FFM
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, merged


class FfmKeys(Keys):
    hidden_dim: Count = 8


class CtrWithFFMConfig(NovaConfig):
    model_type = "CtrWithFFM"
    settings = FfmKeys


class CtrWithFFM(NovaModel):
    config_class = CtrWithFFMConfig
    is_flat = penalises_all = True

    def build(self, keys: FfmKeys) -> TabularModel:
        self.need_pairs()
        return self.network(FFM, embedding_size=keys.hidden_dim)

    def weights(self, net: Any) -> Weights:
        sets = [self.embeddings(f"embedding_layers.{at}", at, of=net.fields - 1) for at in range(net.fields - 1)]
        return merged(sets) | self.first_order(bias=net.intercept.bias)
