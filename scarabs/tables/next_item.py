"""Retrieval from a user's history: the next-item models, and the baselines `ease` and `popular`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.arrays import starts_of
from scarabs.core.errors import InputError
from scarabs.core.hashing import seeded
from scarabs.core.job import Job
from scarabs.core.zoo import reads_histories
from scarabs.data.cache import matrix_column
from scarabs.data.loader import Examples
from scarabs.data.source import column_of
from scarabs.tables.item_filters import Lists
from scarabs.tables.next_item_encoder import NextItemEncoder
from scarabs.tables.next_item_rivals import Rivals
from scarabs.tables.next_item_source import NextItemZoo
from scarabs.tables.next_item_windows import Sequences, Windows, cut_windows
from scarabs.tables.recommending import FULL_BATCH, RecommendingObjective
from scarabs.tables.vectors import VectorEncoder, VectorObjective
from scarabs.training.tasks.objective import Batch
from scarabs.training.tasks.task import Task, Variant

if TYPE_CHECKING:
    from torch import Tensor

_STEPS_AT_ONCE = {"cpu": 4096, "cuda": 1 << 17}  # on a CPU, few enough for its cache
_SCORES_AT_ONCE = 1 << 25
# Under `ease`, so much of an item's share of all choices is added to its score, which orders the items that tie at 0.
_TIE_BREAK = 1e-6
_NEGATIVES_STREAM = 1 << 31  # of the seed's random numbers. The loop takes one for each worker's rank


def next_item() -> Task:
    return Task("retrieval", NextItemEncoder(), NextItemZoo(FULL_BATCH), NextItemObjective())


NEXT_ITEM = Variant(
    build=next_item,
    is_named_by=lambda job: reads_histories(job.zoo_model),
    suits_rows=lambda task, job, shares: False,
    is_stored_in=lambda described: "next_item" in described,
)


class NextItemObjective(RecommendingObjective):
    encoder: NextItemEncoder
    defaults: Mapping[str, Any] = {"metric": "ndcg_at_k"}

    @property
    def scoring_batch_size(self) -> int:  # type: ignore[override]
        if self.encoder.architecture != "ease":
            return FULL_BATCH
        return min(max(_SCORES_AT_ONCE // len(self.encoder.offer.catalogue), 1), FULL_BATCH)

    def starts_trained(self, job: Job) -> bool:
        """A baseline is computed anew."""
        return bool(self.encoder.max_history) and super().starts_trained(job)

    # Training

    def configure(self, model: Any, job: Job | None) -> None:
        if job:
            self.seed = job.seed

    def _windows(self, examples: Examples) -> Windows:
        return cut_windows(examples.table, self.encoder.max_history or 1, self.seed, examples.epoch)

    def loss_terms(self, examples: Examples) -> int:
        return len(self._windows(examples).targets)

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        import torch

        catalogue, drop = self.encoder.offer.catalogue, self.encoder.id_dropout(job)
        rivals = Rivals(catalogue.counts, job.model.config.get("negatives", 1))

        def collate(examples: Examples, epoch: int) -> Batch:
            windows = self._windows(examples)
            draw = int(seeded(np.array([examples.step]), job.seed, _NEGATIVES_STREAM)[0])
            drawn, log_weights = rivals.draw(draw)
            named = windows.inputs.numbers, windows.targets, drawn
            numbers, places = np.unique(np.concatenate(named), return_inverse=True)
            items, targets, others = np.split(places, np.cumsum([len(own) for own in named[:2]]))
            columns = np.full(len(numbers), -1)
            columns[others] = np.arange(len(others))
            barred = columns[targets, None]
            if self.encoder.offer.ranking.exclude_history:  # they will not be offered, so nothing need push them down
                barred = np.hstack([barred, _read_so_far(windows, columns[items])])
            ids = catalogue.ids[numbers]
            drop(ids, numbers, draw)
            arrays = {"ids": ids, "values": catalogue.dense[numbers], "items": items, "gaps": windows.inputs.gaps}
            arrays |= {"sources": windows.sources, "targets": targets, "rivals": others}
            arrays |= {"log_weights": log_weights, "barred": barred}
            return {name: torch.from_numpy(own) for name, own in arrays.items()} | {"lengths": windows.inputs.lengths}

        return collate

    def loss(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        return model(**batch)

    # Scoring

    def collate(self, table: pa.Table) -> Batch:
        names = table.column_names
        batch = super().collate(table.select([name for name in names if name not in ("history", "gaps", "earlier")]))
        if "earlier" in names:
            batch["earlier"] = Lists.of_column(column_of(table, "earlier"))
        return batch | ({"history": Sequences.in_table(table)} if "history" in names else {})

    def _embedded(self, model: Any, numbers: np.ndarray | slice) -> Tensor:
        import torch

        matrices = self.encoder.offer.catalogue.ids[numbers], self.encoder.offer.catalogue.dense[numbers]
        return model.embed(*(torch.tensor(matrix, device=model.device) for matrix in matrices))

    def item_vectors(self, model: Any) -> Tensor | None:
        from scarabs.tables.search import stacked

        if not self.encoder.max_history:
            return None
        return stacked(lambda span: self._embedded(model, span), len(self.encoder.offer.catalogue))

    def user_vectors(self, model: Any, batch: Batch) -> Tensor:
        """Zero for a user without a history."""
        import torch

        from scarabs.models.next_item import Histories

        if "history" not in batch:
            return batch["is_unknown"].float()
        sequences: Sequences = batch["history"]
        on_device = lambda array: torch.as_tensor(array, device=model.device)  # noqa: E731
        if self.encoder.architecture == "ease":
            ties = on_device((self.encoder.offer.catalogue.shares * _TIE_BREAK).astype(np.float32))
            return model.scores(sequences.lengths, sequences.numbers).add_(ties)
        # One lookup for the whole batch, since workers that share a table must make equally many.
        numbers, places = np.unique(sequences.numbers, return_inverse=True)
        embedded, sequences = self._embedded(model, np.append(numbers, 0)), sequences._replace(numbers=places)
        vectors = torch.zeros(len(sequences.lengths), model.width, device=model.device)
        rows, starts = np.argsort(sequences.lengths, kind="stable"), starts_of(sequences.lengths)
        rows = rows[sequences.lengths[rows] > 0]
        passes = starts_of(sequences.lengths[rows]) // _STEPS_AT_ONCE[model.device.type]
        for own in (rows[passes == number] for number in np.unique(passes)):
            lengths, items, gaps = sequences.spans(starts[own], sequences.lengths[own])
            steps = model.step_vectors(embedded, Histories(lengths, on_device(items), on_device(gaps)))
            vectors[own] = steps[np.cumsum(lengths) - 1].float()
        return vectors

    def random_users(self, count: int) -> pa.Table:
        catalogue, draws = self.encoder.offer.catalogue, seeded(np.arange(count), 0)
        lengths = 1 + (draws % np.uint64(min(self.encoder.max_history or 1, 20))).astype(np.int64)
        totals = np.cumsum(catalogue.counts + 1)
        numbers = totals.searchsorted(seeded(np.arange(lengths.sum()), 1) % np.uint64(totals[-1]), "right")
        return pa.table(Sequences(lengths, numbers, np.ones(len(numbers), np.float32)).columns())

    def vector_task(self, side: str, has_input: bool) -> Task:
        if not self.encoder.max_history:
            raise InputError(f"{self.encoder.architecture} has no vectors. Train hstu, sasrec or two_tower for those.")
        items = VectorEncoder(self.encoder, side, has_input)
        if side == "item":
            return Task("retrieval", items, copy(self.model_source), _ItemVectors())
        return Task("retrieval", copy(self.encoder), copy(self.model_source), _UserVectors())


def _read_so_far(windows: Windows, values: np.ndarray) -> np.ndarray:
    """For each target, the `values` of its window's steps up to its source, padded with -1."""
    lengths, owners = windows.inputs.lengths, windows.inputs.owners
    positions = np.arange(len(owners)) - starts_of(lengths)[owners]
    grid = np.full((len(lengths), lengths.max()), -1)
    grid[owners, positions] = values
    return np.where(np.arange(grid.shape[1]) <= positions[windows.sources, None], grid[owners[windows.sources]], -1)


class _ItemVectors(VectorObjective):
    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        return {"vectors": model.embed(batch["ids"], batch.get("values")).cpu().numpy()}


class _UserVectors(NextItemObjective):
    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        return {"vectors": self.user_vectors(model, batch).cpu().numpy()}

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        return pa.table({"vector": matrix_column(observed["vectors"])})
