"""DLRM (Naumov et al. 2019): the dense values make one more vector, and a network reads all the dot products."""

import torch
from torch import Tensor

from scarabs.core.zoo.entry import PRODUCTS, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import HIDDEN_LAYER_KEYS, Mlp, Units, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, inner_products, pair_count


class DLRMSettings(Mlp):
    bottom_units: Units = key([64], "The hidden layers that read the dense values")

    def ineffective(self) -> dict[str, str]:
        return {}  # the bottom network always has a layer

    def ineffective_without_numbers(self) -> dict[str, str]:
        reasons = {"bottom_units": "no column has numbers for the bottom network to read"}
        if not self.hidden_units:
            reasons |= dict.fromkeys(HIDDEN_LAYER_KEYS, "the model has no hidden layer")
        return reasons


ENTRY = Entry(
    "DLRM", "Naumov et al. 2019, Deep Learning Recommendation Model", DLRMSettings, check=two_fields, pace=PRODUCTS
)


class DLRM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, dense=False)
        dense_size = sum(field.get("dense_size", 0) for field in self.config.fields)
        self.bottom = self.mlp(dense_size, [*config.bottom_units, self.width]) if dense_size else None
        self.top = self.mlp(pair_count(self.fields + 1) + self.width if dense_size else pair_count(self.fields))
        self.logit = Logit(self.top.output_size, self.outputs)
        self.post_init()

    def run(self, ids: Tensor, values: Tensor | None, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        vectors = self.embedding(ids)
        if self.bottom is None:
            return self.logit(self.top(inner_products(vectors))), None
        dense = self.bottom(values)
        products = inner_products(torch.cat([dense[:, None], vectors], dim=1))
        return self.logit(self.top(torch.cat([dense, products], dim=1))), None
