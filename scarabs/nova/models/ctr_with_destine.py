"""0.1.2's DESTINE, with a unary term of its own, no activation after a layer, and first-order weights."""

from typing import Any, Literal

from pydantic import Field
from torch import Tensor, nn

from scarabs.core.settings.base import Count
from scarabs.core.zoo.settings import Units
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Dropout, Logit, SelfAttention
from scarabs.nova.config import DeepKeys, NovaConfig, must_divide
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layers, merged, mlp


class DestineKeys(DeepKeys):
    dnn_hidden_units: Units = Field([])
    attention_layers: Count = 2
    attention_dim: Count = 16
    num_heads: Count = 2
    relu_before_att: bool = False
    use_scale: bool = False
    residual_mode: Literal["each_layer", "last_layer", "none"] | None = "each_layer"


class Disentangled(SelfAttention):
    def __init__(self, size: int, keys: DestineKeys) -> None:
        super().__init__(size, keys.attention_dim, keys.num_heads, keys.use_scale)
        self.unary = nn.Linear(size, keys.num_heads, bias=False)
        self.residual = nn.Linear(size, keys.attention_dim) if keys.residual_mode == "each_layer" else None
        self.activation, self.dropout = (
            nn.ReLU() if keys.relu_before_att else nn.Identity(),
            Dropout(keys.dropout_rates),
        )

    def forward(self, vectors: Tensor, present: Tensor | None = None) -> Tensor:
        query, key, value = (self.by_head(self.activation(own(vectors))) for own in (self.query, self.key, self.value))
        pairwise = (key @ (query - query.mean(2, keepdim=True)).mT * self.scale).softmax(2)
        # Reshaped where a transpose was meant, but within each row: 0.1.2 also mixed the rows of a batch.
        unary = self.unary(vectors).softmax(1).reshape(len(vectors), self.heads, -1, 1)
        heads = (self.dropout(pairwise + unary).mT @ value).transpose(1, 2).flatten(2)
        return heads if self.residual is None else heads + self.residual(vectors)


class LinearStack(Network):
    def __init__(self, config: TabularConfig, keys: DestineKeys) -> None:
        super().__init__(config, first_order=True)
        width = keys.attention_dim
        self.attention = nn.Sequential(
            *(Disentangled(width if at else self.width, keys) for at in range(keys.attention_layers))
        )
        self.residual = nn.Linear(self.width, width) if keys.residual_mode == "last_layer" else None
        self.logit, self.deep = Logit(self.fields * width), self.mlp(self.flat_size)
        self.deep_logit = Logit(self.deep.output_size) if config.hidden_units else None
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, logits = self.with_first_order(vectors)
        attended = self.attention(embeddings)
        logits = logits + self.logit(
            (attended if self.residual is None else attended + self.residual(embeddings)).flatten(1)
        )
        return logits if self.deep_logit is None else logits + self.deep_logit(self.deep(embeddings.flatten(1)))


class CtrWithDESTINEConfig(NovaConfig):
    model_type = "CtrWithDESTINE"
    settings = DestineKeys


class CtrWithDESTINE(NovaModel):
    config_class = CtrWithDESTINEConfig

    def build(self, keys: DestineKeys) -> TabularModel:
        must_divide(keys.num_heads, "attention_dim", keys.attention_dim)
        return self.network(LinearStack, keys, embedding_size=keys.embedding_dim, hidden_units=keys.dnn_hidden_units)

    def weights(self, net: Any) -> Weights:
        attention = [
            layers(
                f"self_attns.{at}.", W_q=own.query, W_k=own.key, W_v=own.value, W_unary=own.unary, W_res=own.residual
            )
            for at, own in enumerate(net.attention)
        ]
        last = layers("", W_res=net.residual, attn_out=net.logit, dnn_out=net.deep_logit)
        return self.embeddings() | self.first_order() | merged(attention) | mlp("dnn_layer", net.deep) | last
