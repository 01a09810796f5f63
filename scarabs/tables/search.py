"""Each user's best items: from the whole catalogue, exactly or through an index, or from a list."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scarabs.core.errors import disk_errors
from scarabs.tables.features import mapped_catalogue
from scarabs.tables.item_filters import Lists

if TYPE_CHECKING:
    from scarabs.tables.item_index import ItemIndex

_ITEMS_AT_ONCE = 8192
_CANDIDATES_AT_ONCE = 1 << 16
_MOST_INDEXED_DEPTH = 1024  # a row whose `top_k` and exclusions add up to more is searched exactly
_LEAST_INDEXED_WIDTH = 8


class Found(NamedTuple):
    """Both are (rows, k), best first. Where a row has fewer items, its last scores are minus infinity."""

    scores: np.ndarray
    numbers: np.ndarray

    @staticmethod
    def nothing(rows: int, k: int) -> Found:
        return Found(np.full((rows, k), -np.inf, np.float32), np.full((rows, k), -1, np.int32))

    def put(self, rows: np.ndarray, part: Found) -> None:
        width = part.scores.shape[1]
        self.scores[rows, :width], self.numbers[rows, :width] = part


def stacked(vectors_of: Callable[[slice], Tensor], items: int) -> Tensor:
    """Every item's vector. On a CPU, those of a large catalogue are mapped from a file that has no name."""
    first = vectors_of(slice(_ITEMS_AT_ONCE))
    starts = range(_ITEMS_AT_ONCE, items, _ITEMS_AT_ONCE)
    blocks = chain([first], (vectors_of(slice(start, start + _ITEMS_AT_ONCE)) for start in starts))
    if items < mapped_catalogue.MAPPED_FROM_ITEMS or first.device.type != "cpu":
        return torch.cat(list(blocks))
    with disk_errors("a node's temporary folder"), tempfile.TemporaryFile() as file:
        for block in blocks:  # written, since a full disk under a mapping would kill the process
            file.write(block.float().contiguous().numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(items, first.shape[1])))


class Search:
    """Items that are `barred` for a row are never found. Without `items`, a user's vector is every item's score."""

    def __init__(self, items: Tensor | None) -> None:
        self.items = items
        self.index: ItemIndex | None = None
        self.can_index = items is not None and items.shape[1] >= _LEAST_INDEXED_WIDTH and bool(items.sum().isfinite())

    def build_index(self, users: Tensor) -> None:
        """`users` are those to tune it on."""
        from scarabs.tables.item_index import ItemIndex

        assert self.items is not None
        nothing = Lists.empty(len(users))
        self.index = ItemIndex(self.items, users, self.exact(users, _MOST_INDEXED_DEPTH, nothing).numbers)

    def exact(self, users: Tensor, k: int, barred: Lists, allowed: np.ndarray | None = None) -> Found:
        """`allowed` has the only items to search, in rising order."""
        catalogue = users.shape[1] if self.items is None else len(self.items)
        rows, places = barred.rows, barred.numbers
        if allowed is not None:
            is_allowed = np.isin(places, allowed)
            rows, places = rows[is_allowed], np.searchsorted(allowed, places[is_allowed])
        scores, found = users[:, :0], users[:, :0].long()
        for start in range(0, catalogue if allowed is None else len(allowed), _ITEMS_AT_ONCE):
            span = slice(start, start + _ITEMS_AT_ONCE)
            chosen = span if allowed is None else torch.from_numpy(allowed[span]).to(users.device)
            block = users[:, chosen].clone() if self.items is None else users @ self.items[chosen].T
            within = (places >= span.start) & (places < span.stop)
            block[rows[within], places[within] - start] = -torch.inf
            best, at = block.topk(min(k, block.shape[1]))
            scores, found = torch.cat([scores, best], 1), torch.cat([found, at + start], 1)
            scores, at = scores.topk(min(k, scores.shape[1]))
            found = found.gather(1, at)
        numbers = found.cpu().numpy()
        return Found(scores.cpu().numpy(), numbers if allowed is None else allowed[numbers])

    def approximate(self, users: Tensor, k: int, barred: Lists, recall: float) -> Found:
        """A row's search depends on that row alone. One for which the index finds too few items is searched exactly."""
        from scarabs.tables.item_index import depths_for

        assert self.index
        found, depths = Found.nothing(len(users), k), depths_for(k + barred.lengths)
        for depth in np.unique(depths).tolist():
            if effort := self.index.effort(depth, recall):
                alike, at_once = np.flatnonzero(depths == depth), max(_CANDIDATES_AT_ONCE // effort.candidates, 1)
                for rows in np.split(alike, range(at_once, len(alike), at_once)):
                    candidates = self.index.candidates(users[rows], depth, effort)
                    found.put(rows, self._best_of(users[rows], candidates, k, barred.take(rows)))
        if len(short := np.flatnonzero(found.scores[:, -1] == -np.inf)):
            found.put(short, self.exact(users[short], k, barred.take(short)))
        return found

    def _best_of(self, users: Tensor, candidates: Tensor, k: int, barred: Lists) -> Found:
        assert self.items is not None
        scores = torch.bmm(self.items[candidates], users[:, :, None])[:, :, 0].cpu()
        numbers = candidates.cpu().numpy()
        scores[torch.from_numpy((numbers < 0) | barred.has(numbers))] = -torch.inf
        best, at = scores.topk(k)
        return Found(best.numpy(), np.take_along_axis(numbers, at.numpy(), axis=1))
