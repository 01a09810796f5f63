"""FiBiNET (Huang et al. 2019): bilinear products of the fields, as they are and reweighted by SENET."""

from typing import Literal

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.settings.base import Positive
from scarabs.core.zoo.entry import PRODUCTS, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import Mlp, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Bilinear, Layer, Logit, pair_count


class FiBiNETSettings(Mlp):
    reduction_ratio: Positive = key(3.0, "Fields for each hidden unit of SENET")
    bilinear: Literal["all", "each", "pair"] = key(
        "pair", "One matrix for all fields, for each field, or for each pair"
    )


ENTRY = Entry("FiBiNET", "Huang et al. 2019, FiBiNET", FiBiNETSettings, check=two_fields, pace=PRODUCTS)


class SENET(Layer):
    """Squeezes each field to its mean, and scales it by a small network of those means (equations 1 to 3)."""

    def __init__(self, fields: int, reduction_ratio: float) -> None:
        super().__init__()
        hidden = max(1, int(fields / reduction_ratio))
        self.reduce, self.expand = nn.Linear(fields, hidden, bias=False), nn.Linear(hidden, fields, bias=False)

    def reset(self) -> None:
        # A field whose weights here were all negative would be scaled to zero, and get no gradient to leave it.
        initialization.uniform_(self.expand.weight, 0, 2 * self.expand.in_features**-0.5)

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors * self.expand(self.reduce(vectors.mean(2)).relu()).relu()[:, :, None]


class FiBiNET(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, first_order=True)
        self.senet = SENET(self.fields, config.reduction_ratio)
        self.plain, self.reweighted = (Bilinear(self.fields, self.width, config.bilinear) for _ in range(2))
        self.deep = self.mlp(2 * pair_count(self.fields) * self.width)
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        products = torch.cat([self.plain(embeddings), self.reweighted(self.senet(embeddings))], dim=1)
        return first_order + self.logit(self.deep(products.flatten(1)))
