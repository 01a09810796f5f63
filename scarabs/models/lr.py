"""Logistic regression (Richardson et al. 2007): a weight for each value."""

from torch import Tensor

from scarabs.core.zoo.entry import SHALLOW, Entry
from scarabs.core.zoo.settings import ModelSettings
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Intercept

ENTRY = Entry("LR", "Richardson et al. 2007, Predicting Clicks", ModelSettings, pace=SHALLOW)


class LR(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, width=0, first_order=True)
        self.intercept = Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        return self.intercept(vectors.sum(1))
