"""DeepFM (Guo et al. 2017): a factorisation machine and a deep network on the same embeddings."""

from torch import Tensor

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, pairwise_products


class DeepFMConfig(TabularConfig):
    model_type = "scarabs_deepfm"


class DeepFM(TabularModel):
    config_class = DeepFMConfig

    def __init__(self, config: DeepFMConfig) -> None:
        # A row's last column is its first-order weight, so that one lookup serves both orders.
        super().__init__(config, extra_width=1)
        self.deep = self.mlp(self.flat_size)
        self.logit = Logit(self.deep.output_size)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, weights = vectors.split([self.config.embedding_size, 1], dim=2)
        embeddings = embeddings.contiguous()
        fm = weights.sum(1) + pairwise_products(embeddings).sum(1, keepdim=True)  # equation 2
        return fm + self.logit(self.deep(embeddings.flatten(1)))  # equation 1
