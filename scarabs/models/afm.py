"""Attentional factorisation machine (Xiao et al. 2017): attention weighs the pairs of each row."""

from torch import Tensor, nn

from scarabs.core.settings.base import Count, Rate
from scarabs.core.zoo.entry import SHALLOW, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import Embedded, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import MLP, Dropout, Logit, each_product


class AFMSettings(Embedded):
    attention_size: Count = key(16, "The attention network's hidden width")
    dropout: Rate = key(0.0, "On the pooled products")


ENTRY = Entry(
    "AFM", "Xiao et al. 2017, Attentional Factorization Machines", AFMSettings, check=two_fields, pace=SHALLOW
)


class AFM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, first_order=True)
        self.attention = MLP(self.width, [config.attention_size])
        self.attention_score = nn.Linear(config.attention_size, 1, bias=False)
        self.dropout, self.logit = Dropout(config.dropout), Logit(self.width, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        products = each_product(embeddings).transpose(0, 1)  # (pairs, batch, width), as it lies in memory
        shares = self.attention_score(self.attention(products)).softmax(0)  # equation 5
        return first_order + self.logit(self.dropout((shares * products).sum(0)))  # equation 6
