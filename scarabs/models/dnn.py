"""A feed-forward network over the joined embeddings (Covington et al. 2016)."""

from torch import Tensor

from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit

ENTRY = Entry("DNN", "Covington et al. 2016, Deep Neural Networks for YouTube Recommendations", Mlp)


class DNN(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.deep = self.mlp(self.flat_size)
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        return self.logit(self.deep(vectors.flatten(1)))
