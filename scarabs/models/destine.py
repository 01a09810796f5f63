"""DESTINE (Xu et al. 2021): attention split into a pure pairwise term and the general weight of a field."""

from typing import Literal

from torch import Tensor, nn

from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Attentive, key
from scarabs.models.attentive import AttentiveModel, InteractingLayer
from scarabs.models.base import TabularConfig
from scarabs.models.layers import SelfAttention


class DESTINESettings(Attentive):
    linear_unary: bool = key(False, "Make the unary term a linear map of each field, with no ReLU after a layer")
    inner_relu: bool = key(False, "With linear_unary, a ReLU on the queries, keys and values")
    residual: Literal["each", "last", "none"] = key("each", "Add to each layer its input, or to the last the fields")

    def ineffective(self) -> dict[str, str]:
        reasons = {} if self.linear_unary else {"inner_relu": "it belongs to model.config.linear_unary"}
        return reasons | super().ineffective()


ENTRY = Entry("DESTINE", "Xu et al. 2021, Disentangled Self-Attentive Neural Networks", DESTINESettings)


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


class LinearUnaryLayer(SelfAttention):
    """softmax((q_m - mean q) . k_n) + softmax(w . e_n), with the unary weights of all heads dealt out in row order."""

    def __init__(self, size: int, config: TabularConfig) -> None:
        super().__init__(size, config.attention_size, config.heads, config.scale)
        self.unary = nn.Linear(size, config.heads, bias=False)
        self.residual = nn.Linear(size, config.attention_size) if config.residual == "each" else None
        self.activation = nn.ReLU() if config.inner_relu else nn.Identity()

    def forward(self, vectors: Tensor, present: Tensor | None = None) -> Tensor:
        maps = self.query, self.key, self.value
        queries, keys, values = (self.by_head(self.activation(linear(vectors))) for linear in maps)
        pairwise = (keys @ (queries - queries.mean(2, keepdim=True)).mT * self.scale).softmax(2)
        unary = self.unary(vectors).softmax(1).reshape(-1, self.heads, vectors.shape[1], 1)
        heads = ((pairwise + unary).mT @ values).transpose(1, 2).flatten(2)
        return heads if self.residual is None else heads + self.residual(vectors)


class DESTINE(AttentiveModel):
    def __init__(self, config: TabularConfig) -> None:
        def layer(size: int) -> nn.Module:
            if config.linear_unary:
                return LinearUnaryLayer(size, config)
            attention = DisentangledAttention(size, config.attention_size, config.heads, config.scale)
            return InteractingLayer(attention, residual=config.residual == "each")

        super().__init__(config, layer)
        self.residual = nn.Linear(self.width, config.attention_size) if config.residual == "last" else None
        self.post_init()

    def attended(self, vectors: Tensor) -> Tensor:
        return self.layers(vectors) if self.residual is None else self.layers(vectors) + self.residual(vectors)
