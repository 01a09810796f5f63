"""0.1.2's attentional factorisation machine: `afm`, with dropout on the pairs' shares too."""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from scarabs.core.settings.base import Count, Rate
from scarabs.models.afm import AFM
from scarabs.models.base import TabularModel
from scarabs.models.layers import Dropout, each_product
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer


class AfmKeys(Keys):
    hidden_dim: Count = 8
    attention_dim: Count = 8
    attention_dropout: Annotated[list[Rate], Field(min_length=2, max_length=2)] = Field([0.0, 0.0])


class DroppedShares(AFM):
    def __init__(self, config: Any, rate: float) -> None:
        super().__init__(config)
        self.share_dropout = Dropout(rate)

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        products = each_product(embeddings).transpose(0, 1)
        shares = self.share_dropout(self.attention_score(self.attention(products)).softmax(0))
        return first_order + self.logit(self.dropout((shares * products).sum(0)))


class CtrWithAFMConfig(NovaConfig):
    model_type = "CtrWithAFM"
    settings = AfmKeys


class CtrWithAFM(NovaModel):
    config_class = CtrWithAFMConfig
    is_flat = penalises_all = True

    def build(self, keys: AfmKeys) -> TabularModel:
        self.need_pairs()
        on_shares, on_sum = keys.attention_dropout
        return self.network(
            DroppedShares, on_shares, embedding_size=keys.hidden_dim, attention_size=keys.attention_dim, dropout=on_sum
        )

    def weights(self, net: Any) -> Weights:
        attention = layer("attention.0", net.attention.linear0) | layer("attention.2", net.attention_score)
        return (
            self.embeddings()
            | self.first_order(bias=net.logit.bias)
            | attention
            | {"weight_p.weight": net.logit.weight}
        )

    def spare(self) -> Weights:
        return {"triu_index": self.pair_mask().nonzero()}
