"""A feed-forward network over the joined embeddings (Covington et al. 2016)."""

from torch import Tensor

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit


class DNNConfig(TabularConfig):
    model_type = "scarabs_dnn"


class DNN(TabularModel):
    config_class = DNNConfig

    def __init__(self, config: DNNConfig) -> None:
        super().__init__(config)
        self.deep = self.mlp(self.flat_size)
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        return self.logit(self.deep(vectors.flatten(1)))
