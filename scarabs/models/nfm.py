"""Neural factorisation machine (He and Chua 2017): a deep network above the pooled products."""

from torch import Tensor, nn

from scarabs.core.zoo.entry import PRODUCTS, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import Mlp, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import BatchNorm, Dropout, Logit, pairwise_products


class NFMSettings(Mlp):
    plain_products: bool = key(False, "Leave the pooled products without dropout and batch norm")

    def ineffective(self) -> dict[str, str]:
        reasons = super().ineffective() if self.plain_products else {}
        if not (self.dropout or self.batch_norm):
            reasons["plain_products"] = "model.config has neither dropout nor batch_norm"
        return reasons


ENTRY = Entry("NFM", "He and Chua 2017, Neural Factorization Machines", NFMSettings, check=two_fields, pace=PRODUCTS)


class NFM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, first_order=True)
        self.norm = BatchNorm(self.width) if config.batch_norm and not config.plain_products else nn.Identity()
        self.dropout = Dropout(0.0 if config.plain_products else config.dropout)
        self.deep = self.mlp(self.width)
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        pooled = self.dropout(self.norm(pairwise_products(embeddings)))  # equation 4, and section 3.2
        return first_order + self.logit(self.deep(pooled))
