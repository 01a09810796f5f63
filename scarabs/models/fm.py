"""Factorisation machine (Rendle 2010): each pair of fields adds the dot product of its vectors."""

from torch import Tensor

from scarabs.core.zoo.entry import SHALLOW, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import Embedded
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Intercept, Total, pairwise_products

ENTRY = Entry("FM", "Rendle 2010, Factorization Machines", Embedded, check=two_fields, pace=SHALLOW)


class FM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, first_order=True)
        self.total, self.intercept = Total(self.width, self.outputs), Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        return self.intercept(first_order + self.total(pairwise_products(embeddings)))  # equation 1
