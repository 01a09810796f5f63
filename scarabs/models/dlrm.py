"""DLRM (Naumov et al. 2019): the dense values make one more vector, and a network reads all the dot products."""

import torch
from torch import Tensor

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, inner_products, pair_count


class DLRMConfig(TabularConfig):
    model_type = "scarabs_dlrm"


class DLRM(TabularModel):
    config_class = DLRMConfig

    def __init__(self, config: DLRMConfig) -> None:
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
