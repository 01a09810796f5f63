"""Field-matrixed factorisation machine (Sun et al. 2021): each pair of fields meets through a matrix."""

from typing import Literal

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.zoo.entry import SHALLOW, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import Embedded, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Bilinear, Intercept, Layer, Total, each_product, pair_count


class FmFMSettings(Embedded):
    pair_weights: Literal["matrix", "vector"] = key("matrix", "What each pair of fields learns; vector gives FvFM")


ENTRY = Entry(
    "FmFM", "Sun et al. 2021, Field-matrixed Factorization Machines", FmFMSettings, check=two_fields, pace=SHALLOW
)


class Diagonals(Layer):
    """Diagonal matrices, which start as a plain factorisation machine."""

    def __init__(self, fields: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(pair_count(fields), width))

    def reset(self) -> None:
        initialization.ones_(self.weight)

    def forward(self, vectors: Tensor) -> Tensor:
        return each_product(vectors) * self.weight


class FmFM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, first_order=True)
        is_matrix = config.pair_weights == "matrix"
        self.pairs = Bilinear(self.fields, self.width, "pair") if is_matrix else Diagonals(self.fields, self.width)
        self.total, self.intercept = Total(self.width, self.outputs), Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        return self.intercept(first_order + self.total(self.pairs(embeddings).sum(1)))
