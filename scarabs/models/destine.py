"""DESTINE (Xu et al. 2021): attention split into a pure pairwise term and the general weight of a field."""

from torch import Tensor, nn

from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Attentive
from scarabs.models.attentive import AttentiveModel, InteractingLayer
from scarabs.models.base import TabularConfig
from scarabs.models.layers import SelfAttention

ENTRY = Entry("DESTINE", "Xu et al. 2021, Disentangled Self-Attentive Neural Networks", Attentive)


class DisentangledAttention(SelfAttention):
    """softmax((q_m - mean q) . (k_n - mean k)) + softmax(mean q' . k_n), both over n."""

    def __init__(self, size: int, width: int, heads: int, scale: bool) -> None:
        super().__init__(size, width, heads, scale)
        self.unary_query = nn.Linear(size, width, bias=False)

    def weights(self, vectors: Tensor, present: Tensor | None) -> Tensor:
        # The maps are linear, so their input can be centred instead. Centring the keys would not move the softmax.
        mean, keys = vectors.mean(1, keepdim=True), self.by_head(self.key(vectors))
        pairwise = keys @ self.by_head(self.query(vectors - mean) * self.scale).mT
        unary = keys @ self.by_head(self.unary_query(mean) * self.scale).mT
        return pairwise.softmax(2) + unary.softmax(2)


class DESTINE(AttentiveModel):
    def __init__(self, config: TabularConfig) -> None:
        def layer(size: int) -> InteractingLayer:
            return InteractingLayer(DisentangledAttention(size, config.attention_size, config.heads, config.scale))

        super().__init__(config, layer)
