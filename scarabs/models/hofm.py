"""Higher-order factorisation machine (Blondel et al. 2016): products of up to `order` fields."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import SHALLOW, Entry
from scarabs.core.zoo.needs import two_fields
from scarabs.core.zoo.settings import Embedded, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Intercept, Total, symmetric_polynomials


class HOFMSettings(Embedded):
    order: Annotated[Count, Field(ge=2)] = key(3, "The most fields in one product")
    shared: bool = key(False, "One embedding for all orders")

    def ineffective(self) -> dict[str, str]:
        if self.order == 2:
            return {"shared": "model.config.order is 2, so there is only one embedding"}
        return {}


ENTRY = Entry(
    "HOFM", "Blondel et al. 2016, Higher-Order Factorization Machines", HOFMSettings, check=two_fields, pace=SHALLOW
)


class HOFM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        copies = 1 if config.shared else config.order - 1
        super().__init__(config, copies * config.embedding_size, first_order=True)
        self.total = Total((config.order - 1) * config.embedding_size, self.outputs)
        self.intercept = Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        if self.config.shared:
            kernels = symmetric_polynomials(embeddings, self.config.order)[1:]
        else:
            by_order = enumerate(embeddings.split(self.config.embedding_size, dim=2), start=2)
            kernels = [symmetric_polynomials(own, order)[-1] for order, own in by_order]
        return self.intercept(first_order + self.total(torch.cat(kernels, dim=1)))
