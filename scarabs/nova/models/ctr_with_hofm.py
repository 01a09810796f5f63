"""0.1.2's higher-order factorisation machine, which is `hofm`."""

from typing import Annotated, Any

from pydantic import Field

from scarabs.core.settings.base import Count
from scarabs.models.base import TabularModel
from scarabs.models.hofm import HOFM
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, merged


class HofmKeys(Keys):
    hidden_dim: Count = 8
    order: Annotated[Count, Field(ge=2)] = 3
    reuse_embedding: bool = False


class CtrWithHOFMConfig(NovaConfig):
    model_type = "CtrWithHOFM"
    settings = HofmKeys


class CtrWithHOFM(NovaModel):
    config_class = CtrWithHOFMConfig
    is_flat = penalises_all = True

    def build(self, keys: HofmKeys) -> TabularModel:
        return self.network(HOFM, embedding_size=keys.hidden_dim, order=keys.order, shared=keys.reuse_embedding)

    def weights(self, net: Any) -> Weights:
        count = 1 if self.keys.reuse_embedding else self.keys.order - 1
        sets = [self.embeddings(f"embedding_layer.{at}", at, of=count) for at in range(count)]
        return merged(sets) | self.first_order(bias=net.intercept.bias)
