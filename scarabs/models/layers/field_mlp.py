"""A small network for each field, all computed together."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from scarabs.models.layers.dropout import ReLUDropout
from scarabs.models.layers.embedding import FieldEmbedding
from scarabs.models.layers.layer import Layer
from scarabs.models.layers.mlp import BatchNorm


class FieldLayer(Layer):
    """One layer of every field's network, as one batched product over (fields, size, batch).

    With the batch last, the fields' outputs are one matrix as they lie, and no layer has to copy them.
    """

    def __init__(self, fields: int, size: int, units: int, dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(fields, units, size))
        self.bias = nn.Parameter(torch.empty(fields, units))
        self.norm = BatchNorm(fields * units) if batch_norm else None
        self.relu = ReLUDropout(dropout)

    def reset(self) -> None:
        initialization.normal_(self.weight, std=(2 / sum(self.weight.shape[1:])) ** 0.5)
        initialization.zeros_(self.bias)

    def forward(self, by_field: Tensor) -> Tensor:
        hidden = torch.bmm(self.weight, by_field).add_(self.bias[..., None])
        if self.norm is None:
            return self.relu(hidden)
        return self.relu(self.norm(hidden.flatten(0, 1).T)).T.unflatten(0, self.bias.shape)


class FieldMLP(nn.Module):
    """From (batch, fields, width) to the fields' outputs, joined: (batch, output_size)."""

    def __init__(self, fields: int, width: int, units: list[int], dropout: float, batch_norm: bool) -> None:
        super().__init__()
        sizes = [width, *units]
        layers = (FieldLayer(fields, size, out, dropout, batch_norm) for size, out in zip(sizes, units, strict=False))
        self.layers: Any = nn.Sequential(*layers)
        self.output_size = fields * sizes[-1]

    def forward(self, vectors: Tensor) -> Tensor:
        return self.layers(vectors.permute(1, 2, 0)).flatten(0, 1).T

    def into_linear(self, linear: Any, embedding: FieldEmbedding, ids: Tensor, values: Tensor | None) -> Tensor:
        """`linear(self(embedding(ids, values)))`, for layers without batch norm or dropout.

        A field's part of that sum depends on its value alone, so it is computed once for each distinct id. Most
        fields have far fewer of those than a batch has rows.
        """
        weights = [list(zip(layer.weight.unbind(), layer.bias.unbind(), strict=True)) for layer in self.layers]
        parts, places, count = [], [], 0
        for field, columns in enumerate(linear.weight.unflatten(1, (len(embedding.fields), -1)).unbind(1)):
            field_ids = ids[:, slice(*embedding.slots[field : field + 2])]
            numbers = None if values is None else values[:, slice(*embedding.dense_starts[field : field + 2])]
            place = torch.arange(len(ids))
            if field_ids.shape[1] == 1 and not embedding.fields[field].get("dense_size"):
                distinct, place = field_ids[:, 0].unique(return_inverse=True)
                field_ids = distinct[:, None]
            hidden = embedding(field_ids, numbers, slice(field, field + 1))[:, 0]
            for layer, by_field in zip(self.layers, weights, strict=True):
                hidden = layer.relu(F.linear(hidden, *by_field[field]))
            parts.append(F.linear(hidden, columns))
            places.append(place + count)
            count += len(hidden)
        return F.embedding_bag(torch.stack(places, 1), torch.cat(parts).to(linear.bias.dtype), mode="sum") + linear.bias
