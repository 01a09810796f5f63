"""0.1.2's feed-forward network, in which each field first passes through layers of its own."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import initialization

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import BatchNorm, Dropout, Layer
from scarabs.nova.config import MlpKeys, NovaConfig
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layer, merged, mlp
from scarabs.settings import Count
from scarabs.zoo.settings import Units


class DnnKeys(MlpKeys):
    embedding_size: Count = 64
    feature_hidden_units: Units = Field([64, 64])
    mlp_hidden_units: Units = Field([64, 64])


class _Rectify(torch.autograd.Function):
    """ReLU in place. On a CPU, torch's own backward pass can take longer than the layer's matrix products."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor) -> Tensor:
        ctx.mark_dirty(hidden.relu_())
        ctx.save_for_backward(hidden)
        return hidden

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0].sign().mul_(gradient)


class FieldLayer(Layer):
    """One layer of every field's MLP, as one batched product over (fields, size, batch).

    With the batch last, the fields' outputs are one matrix as they lie, and no layer has to copy them.
    """

    def __init__(self, fields: int, size: int, units: int, dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.empty(fields, units, size)),
            nn.Parameter(torch.empty(fields, units)),
        )
        self.norm, self.dropout = BatchNorm(fields * units) if batch_norm else None, Dropout(dropout)

    def reset(self) -> None:
        initialization.normal_(self.weight, std=(2 / sum(self.weight.shape[1:])) ** 0.5)
        initialization.zeros_(self.bias)

    def forward(self, by_field: Tensor) -> Tensor:
        hidden = torch.bmm(self.weight, by_field).add_(self.bias[..., None])
        if self.norm is None:
            return self.dropout(_Rectify.apply(hidden))
        return self.dropout(_Rectify.apply(self.norm(hidden.flatten(0, 1).T)).T.unflatten(0, self.bias.shape))

    def of_field(self, name: str, at: int) -> Weights:
        found = {f"{name}._linear.weight": self.weight[at], f"{name}._linear.bias": self.bias[at]}
        norm = layer(f"{name}._bn", self.norm)
        return found | {key: own.view_as(self.bias)[at] if own.ndim else own for key, own in norm.items()}


class FieldTowers(Network):
    def __init__(self, config: TabularConfig, units: list[int], outputs: int) -> None:
        super().__init__(config)
        sizes = [self.width, *units]
        self.towers = nn.Sequential(
            *(
                FieldLayer(self.fields, size, own, config.dropout, config.batch_norm)
                for size, own in zip(sizes, units, strict=False)
            )
        )
        self.deep = self.mlp(self.fields * sizes[-1])
        self.logit = nn.Linear(self.deep.output_size, outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        return self.logit(self.deep(self.towers(vectors.permute(1, 2, 0)).flatten(0, 1).T))


class CtrWithDNNConfig(NovaConfig):
    model_type = "CtrWithDNN"
    settings = DnnKeys


class CtrWithDNN(NovaModel):
    config_class = CtrWithDNNConfig
    was_penalised = False

    def build(self, keys: DnnKeys, outputs: int = 1) -> TabularModel:
        return self.network(
            FieldTowers,
            keys.feature_hidden_units,
            outputs,
            embedding_size=keys.embedding_size,
            hidden_units=keys.mlp_hidden_units,
        )

    def weights(self, net: Any) -> Weights:
        towers = [
            own.of_field(f"feature_mlp_layers.{column.name}.hidden_layers.{depth}", at)
            for at, column in enumerate(self.encoder.columns)
            for depth, own in enumerate(net.towers)
        ]
        return self.embeddings() | merged(towers) | mlp("mlp_layer", net.deep) | layer("out", net.logit)
