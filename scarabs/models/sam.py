"""Self-attention models (Cheng and Xue 2021): a similarity times a utility, for every ordered pair of fields."""

from typing import Literal

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.settings.base import Count, Rate
from scarabs.core.zoo.entry import SHALLOW, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import Embedded, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Dropout, Layer, Logit


class SAMSettings(Embedded):
    variant: Literal["2a", "2e", "3a", "3e"] = key("2e", "SAM2 or SAM3, with learnt (a) or multiplied (e) utilities")
    layers: Count = key(1, "The depth of SAM3")
    residual: bool = key(True, "In SAM3")
    aggregation: Literal["concatenation", "weighted", "mean", "sum"] = key("concatenation", "Of SAM3's fields")
    dropout: Rate = key(0.0, "After each layer")

    def ineffective(self) -> dict[str, str]:
        if not self.variant.startswith("3"):
            return dict.fromkeys(("layers", "residual", "aggregation"), "it belongs to model.config.variant 3a and 3e")
        return {}


ENTRY = Entry("SAM", "Cheng and Xue 2021, Looking at CTR Prediction Again", SAMSettings, check=two_fields, pace=SHALLOW)


class PairUtilities(Layer):
    """SAM2 gives <e_i, e_j> U_ij for each pair. SAM3 gives each field the sum over j of <e_i, K e_j> U_ij, plus Q e_i.

    U_ij is learnt (a), or is e_i * e_j (e).
    """

    def __init__(self, fields: int, width: int, variant: str, residual: bool) -> None:
        super().__init__()
        is_deep = variant.startswith("3")
        self.utilities = nn.Parameter(torch.empty(fields, fields, width)) if variant.endswith("a") else None
        self.key = nn.Linear(width, width, bias=False) if is_deep else None
        self.residual = nn.Linear(width, width, bias=False) if is_deep and residual else None

    def reset(self) -> None:
        if self.utilities is not None:
            initialization.ones_(self.utilities)

    def forward(self, vectors: Tensor) -> Tensor:
        if self.key is None:
            utilities = vectors[:, :, None] * vectors[:, None] if self.utilities is None else self.utilities
            return (vectors @ vectors.mT)[..., None] * utilities
        similarity = vectors @ self.key(vectors).mT
        if self.utilities is None:
            summed = vectors * (similarity @ vectors)
        else:
            summed = torch.einsum("bij,ijd->bid", similarity, self.utilities)
        return summed if self.residual is None else summed + self.residual(vectors)


class SAM(TabularModel):
    embedding_deviation = 0.1  # the terms are of the third and fourth order, so smaller vectors would not move

    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.is_deep, self.dropout = config.variant.startswith("3"), Dropout(config.dropout)
        self.layers = nn.ModuleList(
            PairUtilities(self.fields, self.width, config.variant, config.residual)
            for _ in range(config.layers if self.is_deep else 1)
        )
        if self.is_deep and config.aggregation == "weighted":
            self.field_weights = nn.Linear(self.fields, 1, bias=False)
        size = self.flat_size if config.aggregation == "concatenation" else self.width
        self.logit = Logit(size if self.is_deep else self.fields * self.flat_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        for layer in self.layers:
            vectors = self.dropout(layer(vectors))
        if not self.is_deep or self.config.aggregation == "concatenation":
            return self.logit(vectors.flatten(1))
        if self.config.aggregation == "weighted":
            return self.logit(self.field_weights(vectors.mT).flatten(1))
        return self.logit(vectors.mean(1) if self.config.aggregation == "mean" else vectors.sum(1))
