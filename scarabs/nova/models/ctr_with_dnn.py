"""0.1.2's feed-forward network, in which each field first passes through layers of its own."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.settings.base import Count
from scarabs.core.zoo.settings import Units
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import BatchNorm, Dropout, Layer
from scarabs.nova.config import MlpKeys, NovaConfig
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layer, merged, mlp

# Below this, one batched product over the fields is faster than sorting out their distinct ids.
DISTINCT_FROM_ROWS = 512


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
        self.towers: Any = nn.Sequential(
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

    def run(self, ids: Tensor, values: Tensor | None, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        is_plain = not (self.config.batch_norm or (self.training and self.config.dropout))
        is_worth_it = ids.is_cpu and len(ids) >= DISTINCT_FROM_ROWS and self.config.hidden_units
        if not (is_plain and is_worth_it):
            return super().run(ids, values, with_loss)
        hidden = self._first_shared_layer(ids, values)
        for module in list(self.deep)[1:]:
            hidden = module(hidden)
        return self.logit(hidden), None

    def _first_shared_layer(self, ids: Tensor, values: Tensor | None) -> Tensor:
        """A field's part of this sum depends on its value alone, so it is computed once for each distinct id.

        Most fields have far fewer of those than a batch has rows.
        """
        embedding, first = self.embedding, cast(nn.Linear, self.deep[0])
        layers = [list(zip(own.weight.unbind(), own.bias.unbind(), strict=True)) for own in self.towers]
        parts, places, count = [], [], 0
        for at, into_shared in enumerate(first.weight.unflatten(1, (self.fields, -1)).unbind(1)):
            own, which = ids[:, slice(*embedding.slots[at : at + 2])], torch.arange(len(ids))
            numbers = None if values is None else values[:, slice(*embedding.dense_starts[at : at + 2])]
            if own.shape[1] == 1 and "dense_size" not in embedding.fields[at]:
                distinct, which = own[:, 0].unique(return_inverse=True)
                own = distinct[:, None]
            hidden = embedding(own, numbers, slice(at, at + 1))[:, 0]
            for by_field in layers:
                hidden = _Rectify.apply(F.linear(hidden, *by_field[at]))
            parts.append(F.linear(hidden, into_shared))
            places.append(which + count)
            count += len(hidden)
        return F.embedding_bag(torch.stack(places, 1), torch.cat(parts).to(first.bias.dtype), mode="sum") + first.bias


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
