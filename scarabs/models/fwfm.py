"""Field-weighted factorisation machine (Pan et al. 2018): each pair of fields has a weight."""

from typing import Literal

from torch import Tensor, nn
from transformers import initialization

from scarabs.core.zoo.entry import SHALLOW, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import Embedded, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, Total, inner_products, pair_count


class FwFMSettings(Embedded):
    first_order: Literal["field", "feature", "weight"] = key(
        "field", "A vector for each field (FiLV), a vector for each value (FeLV), or a weight for each value (LW)"
    )


ENTRY = Entry(
    "FwFM", "Pan et al. 2018, Field-weighted Factorization Machines", FwFMSettings, check=two_fields, pace=SHALLOW
)


class FwFM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        copies = 2 if config.first_order == "feature" else 1
        super().__init__(config, copies * config.embedding_size, first_order=config.first_order == "weight")
        self.pairs = Logit(pair_count(self.fields), self.outputs)
        if config.first_order == "field":
            self.field_vectors = nn.Linear(self.flat_size, self.outputs, bias=False)
        elif config.first_order == "feature":
            self.total = Total(config.embedding_size, self.outputs)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self.pairs:  # it starts as a plain FM. A weight drawn near 0 would hide its pair from the gradient
            initialization.ones_(self.pairs.weight)

    def score(self, vectors: Tensor) -> Tensor:
        if self.config.first_order == "weight":  # equation 7
            embeddings, first_order = self.with_first_order(vectors)
        elif self.config.first_order == "feature":  # equation 8
            embeddings, weights = vectors.chunk(2, dim=2)
            first_order = self.total((embeddings * weights).sum(1))
        else:  # equation 9
            embeddings, first_order = vectors, self.field_vectors(vectors.flatten(1))
        return first_order + self.pairs(inner_products(embeddings))
