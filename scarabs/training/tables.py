"""Updates of embedding tables. Their gradients are always kept, and sent between workers, as rows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scarabs.models.layers import Table
from scarabs.world import World


def sum_by_row(rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows and their summed gradients. Several times as fast as `coalesce` or a dense backward."""
    rows, order = rows.sort(stable=True)
    distinct, counts = torch.unique_consecutive(rows, return_counts=True)
    return distinct, F.embedding_bag(order, gradients, counts.cumsum(0) - counts, mode="sum")


class DenseUpdate:
    """Every row is updated and penalised in every step."""

    def __init__(self, table: Table) -> None:
        table.sparse = True
        self.weight = table.weight
        # What the optimizer holds. The table's own `grad` is left to autograd.
        self.parameter = nn.Parameter(table.weight.detach())
        self._pieces: list[tuple[Tensor, Tensor]] = []

    def collect(self) -> None:
        """Take the gradient of one backward pass."""
        if (gradient := self.weight.grad) is not None:
            self._pieces.append((gradient._indices()[0], gradient._values()))
            self.weight.grad = None

    def _summed(self, world: World) -> tuple[Tensor, Tensor]:
        pieces, self._pieces = self._pieces, []
        rows, gradients = pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True))
        rows, gradients = sum_by_row(rows, gradients)
        return (rows, gradients) if world.size == 1 else sum_by_row(*world.join(rows, gradients))

    def before_step(self, world: World, state: dict[str, Tensor]) -> None:
        rows, gradients = self._summed(world)
        self.parameter.grad = torch.zeros_like(self.parameter).index_copy_(0, rows, gradients)

    def after_step(self, state: dict[str, Tensor]) -> None:
        pass

    def whole_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return state


class LazyUpdate(DenseUpdate):
    """Only the rows in use are touched, so a step costs the same however large the table.

    They are copied out with their moments, updated by the same optimizer as every other parameter, and copied back.
    """

    def __init__(self, table: Table, moment_names: list[str]) -> None:
        super().__init__(table)
        self.parameter = nn.Parameter(table.weight.detach()[:1].clone())
        self.moments = {name: torch.zeros_like(table.weight) for name in moment_names}

    def before_step(self, world: World, state: dict[str, Tensor]) -> None:
        self._rows, gradients = self._summed(world)
        self.parameter.data = self.weight.index_select(0, self._rows)
        self.parameter.grad = gradients
        state.update({name: moment.index_select(0, self._rows) for name, moment in self.moments.items()})

    def after_step(self, state: dict[str, Tensor]) -> None:
        self.weight.index_copy_(0, self._rows, self.parameter)
        for name, moment in self.moments.items():
            moment.index_copy_(0, self._rows, state[name])

    def whole_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return state | self.moments
