"""Every field's vector from one lookup in one table."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from scarabs.models.layers.table import ShardedTable, Table, tables_are_sharded


def table_starts(tables: list[dict[str, Any]]) -> list[int]:
    """Where each table starts in the fused one, and where the last ends. Row 0 is for padding."""
    return list(accumulate((table["rows"] for table in tables), initial=1))


class FieldEmbedding(nn.Module):
    """Maps `ids` (batch, slots) and `values` (batch, dense) to (batch, fields, width).

    A field's vector sums one row from each of its tables, or pools a sequence, and adds a linear map of its
    dense values. Ids count from 0 within each table, and -1 is padding.
    """

    table: Table | ShardedTable
    offsets: Tensor
    slot_fields: Tensor
    field_starts: Tensor
    averaged: Tensor
    rooted: Tensor
    dense_fields: Tensor

    def __init__(self, tables: list[dict[str, Any]], fields: list[dict[str, Any]], width: int) -> None:
        super().__init__()
        self.fields, self.width, self.starts = fields, width, table_starts(tables)
        penalties = [
            (slice(start, start + table["rows"]), table["penalty"])
            for table, start in zip(tables, self.starts, strict=False)
            if "penalty" in table
        ]
        self.table = (ShardedTable if tables_are_sharded() else Table)(self.starts[-1], width, penalties)
        self.has_padding = any("length" in field for field in fields)
        # Where each field starts among a row's ids, and where the last ends.
        self.slots = list(accumulate((len(field["tables"]) * field.get("length", 1) for field in fields), initial=0))
        self.dense_starts = list(accumulate((field.get("dense_size", 0) for field in fields), initial=0))
        self.dense = nn.Parameter(torch.empty(self.dense_starts[-1], width)) if self.dense_starts[-1] else None
        for name, constant in self._constants().items():
            self.register_buffer(name, constant, persistent=False)

    def _constants(self) -> dict[str, Tensor]:
        slots = [field["tables"] * field.get("length", 1) for field in self.fields]
        sizes = [field.get("dense_size", 0) for field in self.fields]
        return {
            "offsets": torch.tensor([self.starts[table] for tables in slots for table in tables]),
            "slot_fields": torch.tensor([index for index, tables in enumerate(slots) for _ in tables]),
            "field_starts": torch.tensor(self.slots[:-1]),
            "averaged": torch.tensor([field.get("pooling") == "mean" for field in self.fields]),
            "rooted": torch.tensor([field.get("pooling") == "root" for field in self.fields]),
            "dense_fields": torch.tensor([index for index, size in enumerate(sizes) for _ in range(size)]).long(),
        }

    def reset(self, deviation: float) -> None:
        self.table.reset(torch.initial_seed(), deviation)
        if self.dense is not None:
            initialization.normal_(self.dense, std=deviation)
        # `from_pretrained` builds the model without memory, and leaves these to be filled again.
        for name, constant in self._constants().items():
            getattr(self, name).copy_(constant)

    def rows_of(self, ids: Tensor, field: int) -> Tensor:
        """One field's rows of the fused table, with 0 for padding."""
        slots = slice(*self.slots[field : field + 2])
        return (ids[:, slots] + self.offsets[slots]) * (ids[:, slots] >= 0)

    def forward(self, ids: Tensor, values: Tensor | None = None, fields: slice = slice(None)) -> Tensor:
        """`ids` and `values` may be those of a run of the fields alone."""
        first, end, _ = fields.indices(len(self.fields))
        (batch, slots), count, own = ids.shape, end - first, slice(self.slots[first], self.slots[end])
        rows, weights = ids + self.offsets[own], None
        if slots == count and not self.has_padding:
            vectors = self.table(rows)
        else:
            if self.has_padding:
                rows, weights = self._without_padding(rows, ids >= 0, self.slot_fields[own])
            if torch.compiler.is_exporting():  # ONNX would loop over the bags
                each = self.table(rows) if weights is None else self.table(rows) * weights.view(-1, slots, 1)
                vectors = F.one_hot(self.slot_fields[own] - first, count).T.to(each.dtype) @ each
            else:
                starts = torch.arange(batch, device=ids.device)[:, None] * slots + self.field_starts[fields] - own.start
                vectors = self.table.sums(rows.flatten(), starts.flatten(), weights).view(batch, count, self.width)
        dense = slice(self.dense_starts[first], self.dense_starts[end])
        if self.dense is None or dense.start == dense.stop:
            return vectors
        if values is None:
            raise ValueError("This model has dense features, so it needs `values` beside `ids`.")
        # One product with a block matrix, so that a wide vector never becomes (batch, dense, width).
        blocks = F.one_hot(self.dense_fields[dense] - first, count)[:, :, None] * self.dense[dense, None, :]
        with torch.autocast(ids.device.type, enabled=False):
            return torch.addmm(vectors.flatten(1), values.to(blocks.dtype), blocks.flatten(1)).view_as(vectors)

    def _without_padding(self, rows: Tensor, present: Tensor, slot_fields: Tensor) -> tuple[Tensor, Tensor]:
        weights = present.to(self.table.dtype)
        if torch.compiler.is_exporting():
            counts = weights @ F.one_hot(slot_fields, len(self.fields)).to(weights.dtype)
        else:
            counts = weights.new_zeros(len(rows), len(self.fields)).index_add_(1, slot_fields, weights)
        counts = counts.clamp(min=1)
        divisors = torch.where(self.averaged, counts, torch.where(self.rooted, counts.sqrt(), 1))
        return rows * present, (weights / divisors.index_select(1, slot_fields)).flatten()
