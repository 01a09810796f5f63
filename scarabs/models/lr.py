"""Logistic regression (Richardson et al. 2007): a weight for each value."""

from torch import Tensor

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Intercept


class LRConfig(TabularConfig):
    model_type = "scarabs_lr"


class LR(TabularModel):
    config_class = LRConfig

    def __init__(self, config: LRConfig) -> None:
        super().__init__(config, width=0, first_order=True)
        self.intercept = Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        return self.intercept(vectors.sum(1))
