"""Updates of embedding tables. Their gradients are always kept, and sent between workers, as rows.

The number of distinct rows is known only to the device. Where the host runs ahead of it, as of a GPU, asking would
make it wait in every step, so there a row stays as often as the batch names it.
"""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scarabs.models.layers import Table
from scarabs.models.layers.sums import add_at
from scarabs.training.world import World


def sum_by_row(rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows and their summed gradients. Several times as fast as `coalesce` or a dense backward."""
    rows, order = rows.sort(stable=True)
    distinct, counts = torch.unique_consecutive(rows, return_counts=True)
    return distinct, F.embedding_bag(order, gradients, counts.cumsum(0) - counts, mode="sum")


class Prior(NamedTuple):
    """What a trained model brings to a run. The penalty pulls each row back to it, instead of to zero."""

    weights: Tensor
    # (rows, 1), from 1 for a new row upwards. It multiplies the row's penalty, and its root divides the row's steps.
    firmness: Tensor


class RowGradients(Protocol):
    def collect(self) -> None:
        """Take the gradient of one backward pass."""

    def of_the_step(self) -> tuple[Tensor, Tensor]:
        """The rows that this worker is to update, and their gradients from all workers."""


class ReplicatedGradients:
    """Of a table that every worker holds whole, and so updates for the whole batch."""

    def __init__(self, table: Table, world: World, runs_ahead: bool) -> None:
        table.sparse = True
        self.weight, self.world, self.runs_ahead = table.weight, world, runs_ahead
        self._pieces: list[tuple[Tensor, Tensor]] = []

    def collect(self) -> None:
        if (gradient := self.weight.grad) is not None:
            if not gradient.is_sparse:  # a user's model has read the weight itself
                gradient = gradient.to_sparse(1)
            self._pieces.append((gradient._indices()[0], gradient._values()))
            self.weight.grad = None

    def of_the_step(self) -> tuple[Tensor, Tensor]:
        pieces, self._pieces = self._pieces, []
        pieces = pieces or [(self.weight.new_zeros(0, dtype=torch.long), self.weight[:0])]  # no pass used the table
        rows, gradients = pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True))
        if not self.runs_ahead:
            rows, gradients = sum_by_row(rows, gradients)
        if self.world.size == 1:
            return rows, gradients
        rows, gradients = self.world.join(rows, gradients)
        return (rows, gradients) if self.runs_ahead else sum_by_row(rows, gradients)


class DenseUpdate:
    """Every row is updated and penalised in every step. With a prior, only those that the run has met so far."""

    def __init__(self, table: Table, gradients: RowGradients, runs_ahead: bool, prior: Prior | None) -> None:
        self.weight, self.gradients, self.runs_ahead, self.prior = table.weight, gradients, runs_ahead, prior
        self.penalty_factors = table.penalty_factors()
        # What the optimizer holds. The table's own `grad` is left to autograd.
        self.parameter = nn.Parameter(table.weight.detach())
        self.parameter.is_table = True  # type: ignore[attr-defined]

    def before_step(self, state: dict[str, Tensor]) -> None:
        self._rows, gradients = self.gradients.of_the_step()
        self.parameter.grad = add_at(torch.zeros_like(self.parameter), self._rows, gradients)
        if self.prior:
            self._before = self.weight.clone()

    def in_step(self, whole: Tensor) -> Tensor:
        """The rows of a tensor that match those of `parameter`."""
        return whole

    def penalise(self, strength: float) -> None:
        pull: Tensor = self.parameter
        if self.prior:
            pull = (pull - self.in_step(self.prior.weights)) * self.in_step(self.prior.firmness)
        if self.penalty_factors is not None:
            pull = pull * self.in_step(self.penalty_factors)
        if self.parameter.grad is not None:
            self.parameter.grad.add_(pull, alpha=strength)

    def each_row_once(self, gradient: Tensor) -> Tensor:
        return gradient

    def after_step(self, state: dict[str, Tensor]) -> None:
        if self.prior:
            # Weight decay and an inherited momentum have also moved the rows that no batch has named. That is undone.
            is_met = (self._before != self.prior.weights).any(1).index_fill_(0, self._rows, True)
            self.weight.copy_(self._before.lerp_(self.weight, is_met[:, None] * self.prior.firmness.rsqrt()))

    def whole_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return state


class LazyUpdate(DenseUpdate):
    """Only the rows in use are touched, so a step costs the same however large the table.

    They are copied out with their moments, updated by the same optimizer as every other parameter, and copied back.
    """

    def __init__(
        self, table: Table, gradients: RowGradients, runs_ahead: bool, prior: Prior | None, moments: dict[str, Tensor]
    ) -> None:
        super().__init__(table, gradients, runs_ahead, prior)
        self.parameter.data, self.moments = table.weight.detach()[:1].clone(), moments

    def before_step(self, state: dict[str, Tensor]) -> None:
        self._rows, gradients = self.gradients.of_the_step()
        if self.runs_ahead:  # each copy of a row gets the whole sum, so all write back the same
            self._rows, order = self._rows.sort(stable=True)
            firsts = torch.searchsorted(self._rows, self._rows)
            gradients = add_at(torch.zeros_like(gradients), firsts, gradients[order])[firsts]
            self._is_first = firsts == torch.arange(len(firsts), device=firsts.device)
        self.parameter.data = self.weight.index_select(0, self._rows)
        self.parameter.grad = gradients
        state.update({name: moment.index_select(0, self._rows) for name, moment in self.moments.items()})

    def in_step(self, whole: Tensor) -> Tensor:
        return whole.index_select(0, self._rows)

    def each_row_once(self, gradient: Tensor) -> Tensor:
        return gradient * self._is_first[:, None] if self.runs_ahead else gradient

    def after_step(self, state: dict[str, Tensor]) -> None:
        updated: Tensor = self.parameter
        if self.prior:
            updated = self.in_step(self.weight).lerp_(updated, self.in_step(self.prior.firmness).rsqrt())
        self.weight.index_copy_(0, self._rows, updated)
        for name, moment in self.moments.items():
            moment.index_copy_(0, self._rows, state[name])

    def whole_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return state | self.moments
