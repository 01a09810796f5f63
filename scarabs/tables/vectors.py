"""A retrieval model's vectors in place of its predictions, for an index of the user's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.data.cache import matrix_column
from scarabs.data.known import Known
from scarabs.tables.parts import matrix_table
from scarabs.tables.retrieval import RetrievalTask

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from scarabs.training.tasks.task import Batch


class VectorsTask(RetrievalTask):
    def __init__(self, task: RetrievalTask, side: str, has_input: bool) -> None:
        if side not in task.rows.sides:
            raise InputError(f"The side cannot be {quoted(side)}. It is 'user' or 'item'.")
        if side == "user" and not has_input:
            raise InputError("A model keeps no list of its users. Name an input with a row for each.")
        super().__init__(task.targets, task.rows, task.catalogue, task.choices, task.ranking)
        self.side, self.has_input, self._known = side, has_input, task.known()

    def known(self) -> Known:
        """A file without a header may hold this side alone, or be one that `predict` takes."""
        own = super().known()
        return replace(self._known, names=own.names, orders=[*own.orders, *self._known.orders])

    def own_rows(self) -> pa.Table:
        return pa.table({self.rows.item: self.catalogue.typed_names})

    def with_options(self, options: dict[str, Any]) -> Self:
        return self

    def columns(self, labelled: bool) -> list[str]:
        return self.encoder.names[self.rows.sides[self.side]] if self.has_input else [self.rows.item]

    def encode(self, table: pa.Table, labelled: bool) -> pa.Table:
        if self.has_input:
            ids, dense = self.encoder.encode(table, self.rows.sides[self.side])
        else:
            numbers = self.catalogue.numbers(self.rows.item_names(table))
            ids, dense = self.catalogue.ids[numbers], self.catalogue.dense[numbers]
        return matrix_table({"ids": ids, "values": dense})

    def observe(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        from scarabs.models.towers import Side

        return {"vectors": model.vectors(self.side, Side(batch["ids"], batch.get("values"))).cpu().numpy()}

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        return pa.table({"vector": matrix_column(observed["vectors"])})
