"""EASE (Steck 2019): a ridge regression of each item on all the others, solved in closed form."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scarabs.core.arrays import distinct, owners_of
from scarabs.core.machine import memory_at_hand, require_memory
from scarabs.core.settings.base import Count, Positive
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import ModelSettings, key
from scarabs.models.base import TabularConfig
from scarabs.models.baseline import Baseline


class EASESettings(ModelSettings):
    l2: Positive = key(500.0, "The penalty on the weights, λ")
    max_items: Count = key(10_000, "So many of the most chosen items get weights. Memory grows with its square")


ENTRY = Entry("EASE", "Steck 2019, Embarrassingly Shallow Autoencoders", EASESettings, group="baseline")

_CELLS_AT_ONCE = 1 << 22  # of the matrix of users and items
_BYTES_FOR_A_PAIR = 12  # the Gram matrix, its factor and its inverse


class EASE(Baseline):
    weights: Tensor  # the paper's B
    items: Tensor  # the catalogue's number for each of its rows and columns

    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        size = min(self.config.max_items, self.config.catalogue_size)
        self.register_buffer("weights", torch.empty(size, size))
        self.register_buffer("items", torch.empty(size, dtype=torch.long))
        self.post_init()

    def solve(self, choices: Iterable[tuple[np.ndarray, np.ndarray]], by_popularity: np.ndarray) -> None:
        size = len(self.items)
        what, fix = f"ease on {size:,} items", "Lower model.config.max_items."
        require_memory(_BYTES_FOR_A_PAIR * size**2, memory_at_hand(), what, fix)
        self.items.copy_(torch.tensor(by_popularity[:size]))
        gram, at_once = self.weights.zero_(), max(_CELLS_AT_ONCE // size, 1)
        for lengths, numbers in choices:
            users, places = self._pairs(lengths, numbers)
            edges = torch.searchsorted(users, torch.arange(0, len(lengths), at_once)[1:])
            for pairs in torch.stack([places, users % at_once]).tensor_split(edges, dim=1):
                ones = torch.ones(pairs.shape[1])
                chosen = torch.sparse_coo_tensor(pairs, ones, (size, at_once), check_invariants=False)
                gram.addmm_(chosen, chosen.t().to_dense())
        gram.diagonal().add_(self.config.l2)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        torch.div(inverse, -inverse.diagonal(), out=self.weights).fill_diagonal_(0)  # equation 8

    def _pairs(self, lengths: np.ndarray, numbers: np.ndarray) -> tuple[Tensor, Tensor]:
        """The distinct pairs of a user and a row of the weights, in order."""
        size = len(self.items)
        places = np.full(self.config.catalogue_size, -1)
        places[self.items.cpu().numpy()] = np.arange(size)
        pairs = owners_of(lengths) * size + places[numbers]
        kept = torch.as_tensor(distinct(pairs[places[numbers] >= 0]), device=self.items.device)
        return kept // size, kept % size

    def scores(self, lengths: np.ndarray, numbers: np.ndarray) -> Tensor:
        """(users, catalogue), for users with so many of these items each. An item without weights scores 0."""
        users, places = self._pairs(lengths, numbers)
        starts = torch.searchsorted(users, torch.arange(len(lengths), device=users.device))
        sums = F.embedding_bag(places, self.weights, starts, mode="sum")
        return sums.new_zeros(len(lengths), self.config.catalogue_size).index_copy_(1, self.items, sums)
