"""Retrieval: from rows in which users chose items, to each user's best items in the whole catalogue."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.core.hashing import seeded
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.loader import Examples, evaluation_batches
from scarabs.tables.encoder import FeatureObjective
from scarabs.tables.model_source import Zoo
from scarabs.tables.retrieval_encoder import RetrievalEncoder
from scarabs.tables.vectors import VectorEncoder, VectorObjective
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    import torch


FULL_BATCH = 1024


def retrieval() -> Task:
    return Task("retrieval", RetrievalEncoder(), Zoo(FULL_BATCH), RetrievalObjective())


class RetrievalObjective(FeatureObjective):
    encoder: RetrievalEncoder
    metric_signs: Mapping[str, int] = {"recall_at_k": 1, "ndcg_at_k": 1}
    scoring_batch_size = FULL_BATCH
    takes_own_metrics = False

    def needs_whole_batch(self, job: Job) -> bool:
        return "negatives" not in job.model.config

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        import torch

        drop = self.encoder.id_dropout(job)
        catalogue = self.encoder.catalogue
        negatives = job.model.config.get("negatives")
        log_shares = torch.tensor(np.log(catalogue.counts.clip(1) / max(catalogue.counts.sum(), 1))).float()

        def collate(examples: Examples, epoch: int) -> Batch:
            whole, start = (examples.whole, examples.start) if examples.whole else (examples, 0)
            wanted = [name for name in whole.table.column_names if name not in ("users", "earlier")]
            batch = self.collate(whole.table.select(wanted))
            drop(batch["ids"].numpy(), whole.rows, epoch)
            numbers = batch["numbers"] = batch["numbers"][:, 0]
            batch["own"] = torch.arange(start, start + len(examples))
            if not negatives:
                return batch | {"log_shares": log_shares[numbers]}
            # Any item but the row's own, by a draw that depends on the row and not on its worker.
            draws = seeded(examples.rows[:, None] * negatives + np.arange(negatives), job.seed, epoch, 1)
            steps = 1 + (draws % np.uint64(max(len(catalogue) - 1, 1))).astype(np.int64)
            drawn = ((numbers.numpy()[:, None] + steps) % len(catalogue)).ravel()
            ids, dense = torch.from_numpy(catalogue.ids[drawn]), torch.from_numpy(catalogue.dense[drawn])
            return batch | {"negative_ids": ids, "negative_values": dense}

        return collate

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return model(**batch).loss * len(batch["own"])

    def _best_items(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        from scarabs.tables.search import best_items

        users = model.split(batch["ids"], batch.get("values"))[0]
        return best_items(model, self.encoder.catalogue, users, self.encoder.ranking.top_k or 1, self._barred(batch))

    def _barred(self, batch: Batch) -> tuple[np.ndarray, np.ndarray] | None:
        if "users" not in batch:
            return None
        chosen = batch["numbers"][:, 0].cpu().numpy() if "numbers" in batch else None
        rows, items = self.encoder.choices.barred(batch["users"].cpu().numpy().view(np.uint64)[:, 0], chosen)
        if "earlier" not in batch:
            return rows, items
        earlier = batch["earlier"].cpu().numpy()
        return np.append(rows, np.indices(earlier.shape)[0]), np.append(items, earlier)

    def probe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        return {"scores": self._best_items(model, batch)[0].cpu().numpy()} | self.observe(model, batch)

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        scores, numbers = self._best_items(model, batch)
        if "numbers" not in batch:
            return {"scores": scores.cpu().numpy(), "numbers": numbers.cpu().numpy()}
        hits = ((numbers == batch["numbers"]) & (scores > -np.inf)).cpu().numpy()
        observed = {"gain": hits @ (1 / np.log2(np.arange(hits.shape[1]) + 2, dtype=np.float32))}
        return observed | ({"weights": batch["weights"][:, 0].cpu().numpy()} if "weights" in batch else {})

    def metrics(self, observed: Observed) -> Metrics:
        """Each row is a query with one right item. An item that the catalogue lacks is a miss."""
        gain, weights = observed["gain"], observed.get("weights")
        return {"recall_at_k": metrics.mean(gain > 0, weights), "ndcg_at_k": metrics.mean(gain, weights)}

    def baseline(self, train: Split, valid: Split) -> Metrics:
        """Every user is given the most popular items, less those that are passed over."""
        places = np.argsort(np.argsort(-self.encoder.catalogue.counts, kind="stable"))
        parts = []
        for examples in evaluation_batches(valid, self.scoring_batch_size, 0, 1):
            batch = self.collate(examples.table)
            chosen = batch["numbers"][:, 0].numpy()
            ranks = np.where(chosen >= 0, places[chosen], np.inf)
            if barred := self._barred(batch):
                rows, items = (side[barred[1] >= 0] for side in barred)
                rows, items = np.divmod(np.unique(rows * len(places) + items), len(places))
                ranks -= np.bincount(rows, places[items] < ranks[rows], len(ranks))
                ranks[rows[items == chosen[rows]]] = np.inf
            gain = np.where(ranks < (self.encoder.ranking.top_k or 1), 1 / np.log2(ranks + 2), 0)
            parts.append({"gain": gain} | ({"weights": batch["weights"][:, 0].numpy()} if "weights" in batch else {}))
        return self.metrics({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    def predictions(self, observed: Observed) -> pa.Table:
        kept = observed["scores"] > -np.inf
        offsets = np.cumsum([0, *kept.sum(1)], dtype=np.int32)
        items, scores = self.encoder.catalogue.typed_names.take(observed["numbers"][kept]), observed["scores"][kept]
        columns = {"prediction": items, "scores": pa.array(scores)}
        return pa.table({name: pa.ListArray.from_arrays(offsets, flat) for name, flat in columns.items()})

    def vector_task(self, side: str, has_input: bool) -> Task:
        encoder = VectorEncoder(self.encoder, side, has_input)
        return Task("retrieval", encoder, copy(self.model_source), VectorObjective())
