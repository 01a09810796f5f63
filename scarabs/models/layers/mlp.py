"""Dense layers."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from scarabs.models.layers.dropout import Dropout, ReLUDropout
from scarabs.models.layers.layer import Layer
from scarabs.models.layers.linear import Linear


class BatchNorm(nn.BatchNorm1d):
    """An epoch's last batch may leave a worker one row, which has no statistics of its own."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and len(input) == 1:
            return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(input)


class PReLU(Layer):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.empty(size))

    def reset(self) -> None:
        initialization.constant_(self.slope, 0.25)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input.flatten(0, -2), self.slope.to(input.dtype)).view_as(input)


class Dice(PReLU):
    """A PReLU whose bend is smooth and lies at the mean of its input (Zhou et al. 2018, equation 9)."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.norm = BatchNorm(size, eps=1e-8, affine=False)

    def forward(self, input: Tensor) -> Tensor:
        chance = self.norm(input).sigmoid()
        return input * (chance + (1 - chance) * self.slope)


ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "leaky_relu": lambda size: nn.LeakyReLU(inplace=True),
    "prelu": PReLU,
    "dice": Dice,
}


class MLP(nn.Sequential):
    """Each layer is linear, then batch norm if asked for, the activation and dropout."""

    def __init__(
        self,
        size: int,
        hidden_units: Sequence[int],
        dropout: float = 0.0,
        batch_norm: bool = False,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        # Named by layer, so that the weights' names do not shift with the dropout rate.
        for index, units in enumerate(hidden_units):
            self.add_module(f"linear{index}", Linear(size, units))
            if batch_norm:
                self.add_module(f"norm{index}", BatchNorm(units))
            if activation == "relu":
                self.add_module(f"relu{index}", ReLUDropout(dropout))
            else:
                self.add_module(f"{activation}{index}", ACTIVATIONS[activation](units))
                self.add_module(f"dropout{index}", Dropout(dropout))
            size = units
        self.output_size = size


class Tower(nn.Module):
    """Hidden layers, and then a linear one of the last width."""

    def __init__(self, size: int, units: Sequence[int], dropout: float = 0.0, batch_norm: bool = False) -> None:
        super().__init__()
        self.hidden = MLP(size, units[:-1], dropout, batch_norm)
        self.out = nn.Linear(self.hidden.output_size, units[-1])

    def forward(self, input: Tensor) -> Tensor:
        return self.out(self.hidden(input))
