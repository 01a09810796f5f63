"""Dense layers."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from scarabs.models.layers.layer import Layer


class BatchNorm(nn.BatchNorm1d):
    """An epoch's last batch may leave a worker one row, which has no statistics of its own."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and len(input) == 1:
            return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(input)


class Dropout(nn.Dropout):
    """On a CPU, torch draws a double for each element, which takes longer than the layer's matrix product.

    Here one 64-bit draw serves four elements, so the rate is rounded to a multiple of 1/65536.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p) or input.device.type != "cpu":
            return super().forward(input)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        words = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: input.numel()].view(input.shape)
        mask = torch.ge(draws, dropped - 2**15, out=torch.empty(input.shape, dtype=torch.bool))
        return input * mask.view(torch.uint8).to(input.dtype).mul_(2**16 / (2**16 - dropped))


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
    "relu": lambda size: nn.ReLU(inplace=True),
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
            self.add_module(f"linear{index}", nn.Linear(size, units))
            if batch_norm:
                self.add_module(f"norm{index}", BatchNorm(units))
            self.add_module(f"{activation}{index}", ACTIVATIONS[activation](units))
            if dropout:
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
