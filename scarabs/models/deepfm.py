"""DeepFM (Guo et al. 2017): a factorisation machine and a deep network on the same embeddings."""

from torch import Tensor, nn

from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit, Total, pairwise_products


class DeepFMSettings(Mlp):
    weighted_products: bool = key(False, "Learn a weight for each dimension of the products, as several outputs do")
    input_norm: bool = key(False, "Layer norm on the deep network's input, so that small embeddings still move it")


ENTRY = Entry("DeepFM", "Guo et al. 2017, DeepFM", DeepFMSettings)


class DeepFM(TabularModel):
    muon_rate = 10 / 3

    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, first_order=True)
        self.deep, self.total = self.mlp(self.flat_size), Total(self.width, self.outputs, config.weighted_products)
        self.input_norm = nn.LayerNorm(self.flat_size) if config.input_norm else nn.Identity()
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        fm = first_order + self.total(pairwise_products(embeddings))  # equation 2
        return fm + self.logit(self.deep(self.input_norm(embeddings.flatten(1))))  # equation 1
