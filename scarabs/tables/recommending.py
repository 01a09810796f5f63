"""What all models of `retrieval` share: from the vectors of users and items to recommendations and their metrics."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.data.cache import Split
from scarabs.data.loader import evaluation_batches
from scarabs.data.source import column_of
from scarabs.tables.encoder import matrix_batch
from scarabs.tables.item_filters import Lists
from scarabs.tables.next_item_encoder import NextItemEncoder
from scarabs.tables.offer import DEFAULT_TOP_K
from scarabs.tables.tower_encoder import TowerEncoder
from scarabs.training.tasks.objective import Batch, Metrics, Objective, Observed

if TYPE_CHECKING:
    from torch import Tensor

    from scarabs.tables.search import Found, Search

RecommendingEncoder = TowerEncoder | NextItemEncoder
FULL_BATCH = 1024
_USERS_TO_TUNE_ON = 256


class RecommendingObjective(Objective):
    """A model has the attribute `search`, which it clears whenever its weights may have changed."""

    encoder: RecommendingEncoder
    metric_signs: Mapping[str, int] = {"recall_at_k": 1, "ndcg_at_k": 1, "coverage": 1}
    scoring_batch_size = FULL_BATCH
    takes_own_metrics = False

    @abstractmethod
    def user_vectors(self, model: Any, batch: Batch) -> Tensor:
        """(rows, width). An item's score is the dot product with its vector."""

    @abstractmethod
    def item_vectors(self, model: Any) -> Tensor | None:
        """(items, width), in the catalogue's order. `None` if a user's vector is itself every item's score."""

    @abstractmethod
    def random_users(self, count: int) -> pa.Table:
        """Seeded, encoded rows. The index is tuned on made-up users, so that it depends on the model alone."""

    def collate(self, table: pa.Table) -> Batch:
        lists = [field.name for field in table.schema if pa.types.is_large_list(field.type)]
        batch = matrix_batch(table.drop_columns(lists))
        return batch | {name: Lists.of_column(column_of(table, name)) for name in lists}

    # Searching

    def earlier_items(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """What the users chose before and are not to be offered, as pairs of a row and an item."""
        earlier = batch.get("earlier", Lists.empty(0))
        if isinstance(earlier, Lists):
            return earlier.rows, earlier.numbers
        matrix = earlier.cpu().numpy()
        return np.repeat(np.arange(len(matrix)), matrix.shape[1]), matrix.ravel()

    def _barred(self, batch: Batch, count: int) -> Lists:
        excluded = self.encoder.offer.excluded
        pairs = [self.earlier_items(batch), (np.repeat(np.arange(count), len(excluded)), np.tile(excluded, count))]
        if "exclude" in batch:
            pairs.append((batch["exclude"].rows, batch["exclude"].numbers))
        rows, numbers = map(np.concatenate, zip(*pairs, strict=True))
        return Lists.of_pairs(rows, numbers, count)

    def _search(self, model: Any) -> tuple[Search, float | None]:
        """With the recall that its index is to reach, if that is to be used."""
        from scarabs.tables.search import Search
        from scarabs.training.world import on_device

        search = model.search = model.search or Search(self.item_vectors(model))
        recall = self.encoder.offer.ranking.index_recall
        if recall in (None, 1) or not self.encoder.offer.is_large or not search.can_index:
            return search, None
        # Built before any row needs it, since workers that share a table must all look its rows up together.
        if not search.index:
            users = on_device(self.collate(self.random_users(_USERS_TO_TUNE_ON)), model.device)
            search.build_index(self.user_vectors(model, users))
        return search, recall

    def prepare_search(self, model: Any) -> None:
        """Does now what the first row would wait for."""
        import torch

        with torch.no_grad():
            self._search(model)

    def _top_k(self) -> int:
        return min(self.encoder.offer.ranking.top_k or DEFAULT_TOP_K, len(self.encoder.offer.catalogue))

    def _best_items(self, model: Any, batch: Batch, is_exact: bool = False) -> Found:
        from scarabs.tables.popularity import most_popular
        from scarabs.tables.search import Found

        (search, recall), users = self._search(model), self.user_vectors(model, batch)
        top_k, has_among, is_unknown = (
            batch[name][:, 0].cpu().numpy() if name in batch else np.zeros(len(users), np.int64)
            for name in ("top_k", "has_among", "is_unknown")
        )
        top_k, barred = np.where(top_k > 0, top_k, self._top_k()), self._barred(batch, len(users))
        among = batch["among"].split() if has_among.any() else []

        alike: dict[tuple[int, bool, bytes | None], list[int]] = {}  # rows that one search can answer
        for row, (k, unknown, limited) in enumerate(zip(top_k.tolist(), is_unknown, has_among, strict=True)):
            alike.setdefault((k, bool(unknown), among[row].tobytes() if limited else None), []).append(row)
        found = Found.nothing(len(users), int(top_k.max()))
        for (k, unknown, own_list), members in alike.items():
            rows, allowed = np.array(members), self.encoder.offer.allowed
            if own_list is not None:
                allowed = among[rows[0]] if allowed is None else np.intersect1d(among[rows[0]], allowed)
            if unknown:
                found.put(rows, most_popular(self.encoder.offer.catalogue, k, barred.take(rows), allowed))
            elif recall and allowed is None and not is_exact:
                found.put(rows, search.approximate(users[rows], k, barred.take(rows), recall))
            else:
                found.put(rows, search.exact(users[rows], k, barred.take(rows), allowed))
        return found

    # Scoring

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        found = self._best_items(model, batch)
        if "numbers" in batch:
            return _judged(found, batch)
        is_item = found.scores > -np.inf
        return {"scores": _ragged(found.scores, is_item), "numbers": _ragged(found.numbers, is_item)}

    def probe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        found = self._best_items(model, batch)
        judged = _judged(found, batch)
        del judged["offered"]  # rounding may swap two items, which their scores forgive
        return {"scores": found.scores} | judged

    def metrics(self, observed: Observed) -> Metrics:
        """Each row is a query with one right item. An item that the catalogue lacks is a miss."""
        gain, weights, offered = observed["gain"], observed.get("weights"), observed["offered"]
        return {
            "recall_at_k": metrics.mean(gain > 0, weights),
            "ndcg_at_k": metrics.mean(gain, weights),
            "coverage": np.count_nonzero(np.bincount(offered[offered >= 0])) / len(self.encoder.offer.catalogue),
        }

    def baseline(self, train: Split, valid: Split) -> Metrics:
        """Every user is given the most popular items, less those that are passed over."""
        from scarabs.tables.popularity import most_popular

        parts = []
        for examples in evaluation_batches(valid, self.scoring_batch_size, 0, 1):
            batch = self.collate(examples.table)
            found = most_popular(self.encoder.offer.catalogue, self._top_k(), self._barred(batch, len(examples)))
            parts.append(_judged(found, batch))
        return self.metrics({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    def measure_index(self, model: Any, batch: Batch) -> dict[str, Any] | None:
        """The share of the exact search's items that the index finds for these rows."""
        if not (target := self._search(model)[1]):
            return None
        exact, found = self._best_items(model, batch, is_exact=True), self._best_items(model, batch)
        is_wanted = exact.scores > -np.inf
        if "is_unknown" in batch:
            is_wanted &= batch["is_unknown"].cpu().numpy() == 0
        # Items with the same score are as good as each other.
        least = np.where(is_wanted, exact.scores, np.inf).min(1, keepdims=True)
        is_found = is_wanted & ((found.scores >= least) | np.isclose(found.scores, least, rtol=1e-6, atol=0))
        recall = metrics.mean(is_found[is_wanted])
        return {"recall": recall, "target": target, "rows": int(is_wanted.any(1).sum())}

    def predictions(self, observed: Observed) -> pa.Table:
        offsets = np.cumsum([0, *map(len, observed["scores"])], dtype=np.int32)
        items = self.encoder.offer.catalogue.typed_names.take(np.concatenate(list(observed["numbers"])))
        columns = {"prediction": items, "scores": pa.array(np.concatenate(list(observed["scores"])))}
        return pa.table({name: pa.ListArray.from_arrays(offsets, flat) for name, flat in columns.items()})


def _judged(found: Found, batch: Batch) -> dict[str, np.ndarray]:
    offered = np.where(found.scores > -np.inf, found.numbers, -1).astype(np.int32)
    hits = (offered == batch["numbers"].cpu().numpy()) & (offered >= 0)
    observed = {"gain": hits @ (1 / np.log2(np.arange(hits.shape[1]) + 2, dtype=np.float32)), "offered": offered}
    return observed | ({"weights": batch["weights"][:, 0].cpu().numpy()} if "weights" in batch else {})


def _ragged(matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """An array of arrays, since rows may ask for different numbers of items."""
    return np.fromiter(np.split(matrix[kept], np.cumsum(kept.sum(1))[:-1]), object, len(matrix))
