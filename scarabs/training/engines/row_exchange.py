"""One embedding table over all workers. Row `r` lies on worker `r % n`, with its optimizer's state.

Vocabularies are sorted by frequency, so runs of rows would leave all the common ones with one worker.
"""

import torch
from torch import Tensor

from scarabs.models.layers import Table
from scarabs.training.engines.embedding_updates import sum_by_row
from scarabs.training.world import World

_DONE = -1  # in place of a count, from a worker that will ask for no more rows


class RowExchange:
    """Each row travels once for each worker that needs it: its vector there, and its summed gradient back."""

    def __init__(self, own: Table, total_rows: int, world: World) -> None:
        self.own, self.world = own, world
        # A row's key is `owner * stride + its position there`, so that sorted keys are grouped by their owner.
        self._stride = total_rows // world.size + 1
        self._nothing = own.weight.new_zeros(0, dtype=torch.long)
        self._fetched: list[tuple[Tensor, Tensor]] = []  # keys and their vectors, which await a gradient
        self._gradients: list[tuple[Tensor, Tensor]] = []

    def _counts(self, sorted_keys: Tensor) -> list[int]:
        return torch.bincount(sorted_keys // self._stride, minlength=self.world.size).tolist()

    def fetch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors of the distinct rows, and each row's place among them."""
        rows, workers = rows.long(), self.world.size
        keys, places = (rows % workers * self._stride + rows // workers).unique(return_inverse=True)
        wanted = self._counts(keys)
        vectors = self._trade(keys, wanted, self.world.exchange_counts(wanted))
        if torch.is_grad_enabled():
            self._fetched.append((keys, vectors.requires_grad_()))
        return vectors, places

    def serve_until_all_are_done(self) -> None:
        """A model may look up rows more often on one worker than on another, or run on one alone."""
        workers = self.world.size
        while max(asked := self.world.exchange_counts([_DONE] * workers)) != _DONE:
            self._trade(self._nothing, [0] * workers, asked)

    @torch.no_grad()
    def _trade(self, keys: Tensor, wanted: list[int], asked: list[int]) -> Tensor:
        asked = [max(count, 0) for count in asked]
        positions = self.world.exchange(keys % self._stride, wanted, asked)
        return self.world.exchange(self.own.weight.index_select(0, positions), asked, wanted)

    def collect(self) -> None:
        """Take the gradients of one backward pass."""
        for keys, vectors in self._fetched:
            if vectors.grad is not None:
                self._gradients.append((keys[vectors.grad._indices()[0]], vectors.grad._values()))
        self._fetched.clear()

    def of_the_step(self) -> tuple[Tensor, Tensor]:
        """The distinct rows of this worker that any worker has used, and their summed gradients."""
        pieces, self._gradients = self._gradients or [(self._nothing, self.own.weight[:0])], []
        keys, gradients = sum_by_row(*map(torch.cat, zip(*pieces, strict=True)))
        sent = self._counts(keys)
        received = self.world.exchange_counts(sent)
        positions = self.world.exchange(keys % self._stride, sent, received)
        return sum_by_row(positions, self.world.exchange(gradients, sent, received))
