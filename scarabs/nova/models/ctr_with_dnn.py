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


class FieldLayer(Layer):
    """One layer of every field's MLP, as one batched product over (fields, batch, size)."""

    def __init__(self, fields: int, size: int, units: int, dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.empty(fields, size, units)),
            nn.Parameter(torch.empty(fields, units)),
        )
        self.norm, self.dropout = BatchNorm(fields * units) if batch_norm else None, Dropout(dropout)

    def reset(self) -> None:
        initialization.normal_(self.weight, std=(2 / sum(self.weight.shape[1:])) ** 0.5)
        initialization.zeros_(self.bias)

    def forward(self, by_field: Tensor) -> Tensor:
        hidden = torch.baddbmm(self.bias[:, None], by_field, self.weight)
        if self.norm is None:
            return self.dropout(hidden.relu_())
        hidden = self.dropout(self.norm(hidden.transpose(0, 1).flatten(1)).relu_())
        return hidden.unflatten(1, self.bias.shape).transpose(0, 1)

    def of_field(self, name: str, at: int) -> Weights:
        found = {f"{name}._linear.weight": self.weight[at].T, f"{name}._linear.bias": self.bias[at]}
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
        return self.logit(self.deep(self.towers(vectors.transpose(0, 1)).transpose(0, 1).flatten(1)))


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
