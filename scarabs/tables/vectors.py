"""A retrieval model's vectors in place of its predictions, for an index of the user's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.data.cache import matrix_column
from scarabs.data.known import KnownColumns
from scarabs.data.source import Chunk
from scarabs.data.splits import Mapper, Share
from scarabs.tables.encoder import FeatureEncoder, FeatureObjective, matrix_table
from scarabs.tables.recommending import RecommendingEncoder
from scarabs.training.tasks.encoder import Findings, Use
from scarabs.training.tasks.objective import Batch, Metrics, Observed

if TYPE_CHECKING:
    import torch


class VectorEncoder(FeatureEncoder):
    """Encodes one side of a retrieval model's rows."""

    def __init__(self, fitted: RecommendingEncoder, side: str, has_input: bool) -> None:
        if side not in fitted.offer.rows.sides:
            raise InputError(f"The side cannot be {quoted(side)}. It is 'user' or 'item'.")
        if side == "user" and not has_input:
            raise InputError("A model keeps no list of its users. Name an input with a row for each.")
        self.features, self.targets, self.events = fitted.features, fitted.targets, fitted.events
        self.rows, self.catalogue, self._known = fitted.offer.rows, fitted.offer.catalogue, fitted.known_columns()
        self.side, self.has_input = side, has_input

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        raise TypeError("Only a trained model has vectors.")

    def known_columns(self) -> KnownColumns:
        """A file without a header may hold this side alone, or be one that `predict` takes."""
        own = super().known_columns()
        return replace(self._known, names=own.names, orders=[*own.orders, *self._known.orders])

    def own_rows(self) -> pa.Table:
        return pa.table({self.rows.item: self.catalogue.typed_names})

    def columns(self, labelled: bool) -> list[str]:
        return self.features.names[self.rows.sides[self.side]] if self.has_input else [self.rows.item]

    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        with chunk.blame():
            if self.has_input:
                ids, dense = self.features.encode(chunk.table, self.rows.sides[self.side])
            else:
                numbers = self.catalogue.numbers(self.rows.item_names(chunk.table))
                ids, dense = self.catalogue.ids[numbers], self.catalogue.dense[numbers]
        return matrix_table({"ids": ids, "values": dense})


class VectorObjective(FeatureObjective):
    encoder: VectorEncoder
    scoring_batch_size = 1024

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        raise TypeError("Vectors are not trained.")

    def metrics(self, observed: Observed) -> Metrics:
        return {}

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        from scarabs.models.towers import Side

        return {"vectors": model.vectors(self.encoder.side, Side(batch["ids"], batch.get("values"))).cpu().numpy()}

    def predictions(self, observed: Observed) -> pa.Table:
        return pa.table({"vector": matrix_column(observed["vectors"])})
