"""0.1.2's AutoInt, which always adds first-order weights and a deep network, and maps a residual only to fit."""

from typing import Any

from pydantic import Field
from torch import Tensor, nn

from scarabs.core.settings.base import Count
from scarabs.core.zoo.settings import Units
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Dropout, Logit, SelfAttention
from scarabs.nova.config import NovaConfig, RegularisedKeys, must_divide
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layers, mlp


class AutoIntKeys(RegularisedKeys):
    batch_norm: bool = True
    dnn_hidden_units: Units = Field([64, 64, 64])
    attention_layers: Count = 2
    attention_dim: Count = 8
    num_heads: Count = 1
    use_residual: bool = True
    use_scale: bool = False
    layer_norm: bool = False


class Interacting(SelfAttention):
    def __init__(self, size: int, keys: AutoIntKeys) -> None:
        width = keys.attention_dim
        super().__init__(size, width, keys.num_heads, keys.use_scale)
        fitting = nn.Identity() if size == width else nn.Linear(size, width, bias=False)
        self.residual = fitting if keys.use_residual else None
        self.norm, self.dropout = nn.LayerNorm(width) if keys.layer_norm else nn.Identity(), Dropout(keys.dropout_rates)

    def weights(self, vectors: Tensor, present: Tensor | None) -> Tensor:
        return self.dropout(super().weights(vectors, present))

    def forward(self, vectors: Tensor, present: Tensor | None = None) -> Tensor:
        heads = super().forward(vectors)
        return self.norm(heads if self.residual is None else heads + self.residual(vectors)).relu()


class ThreeLogits(Network):
    def __init__(self, config: TabularConfig, keys: AutoIntKeys) -> None:
        super().__init__(config, first_order=True)
        sizes = [self.width, *[keys.attention_dim] * (keys.attention_layers - 1)]
        self.attention, self.deep = (
            nn.Sequential(*(Interacting(size, keys) for size in sizes)),
            self.mlp(self.flat_size),
        )
        self.logit, self.deep_logit = Logit(self.fields * keys.attention_dim), Logit(self.deep.output_size)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        deep = self.deep_logit(self.deep(embeddings.flatten(1)))
        return self.logit(self.attention(embeddings).flatten(1)) + first_order + deep


class CtrWithAutoIntConfig(NovaConfig):
    model_type = "CtrWithAutoInt"
    settings = AutoIntKeys


class CtrWithAutoInt(NovaModel):
    config_class = CtrWithAutoIntConfig
    is_flat = True

    def build(self, keys: AutoIntKeys) -> TabularModel:
        must_divide(keys.num_heads, "attention_dim", keys.attention_dim)
        return self.network(ThreeLogits, keys, embedding_size=keys.embedding_dim, hidden_units=keys.dnn_hidden_units)

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | self.first_order("lr_layer") | mlp("mlp_layer", net.deep)
        for at, own in enumerate(net.attention):
            found |= layers(
                f"self_attention.{at}.",
                W_q=own.query,
                W_k=own.key,
                W_v=own.value,
                W_res=own.residual,
                layer_norm=own.norm,
            )
        return found | layers("", out=net.logit, mlp_layer_out=net.deep_logit)
