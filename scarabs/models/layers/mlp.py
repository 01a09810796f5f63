"""Dense layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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
        if not self.training or input.device.type != "cpu":
            return super().forward(input)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        words = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: input.numel()].view(input.shape)
        mask = torch.ge(draws, dropped - 2**15, out=torch.empty(input.shape, dtype=torch.bool))
        return input * mask.view(torch.uint8).to(input.dtype).mul_(2**16 / (2**16 - dropped))


class MLP(nn.Sequential):
    """Each layer is linear, then batch norm if asked for, ReLU and dropout."""

    def __init__(self, size: int, hidden_units: Sequence[int], dropout: float = 0.0, batch_norm: bool = False) -> None:
        super().__init__()
        # Named by layer, so that the weights' names do not shift with the dropout rate.
        for index, units in enumerate(hidden_units):
            self.add_module(f"linear{index}", nn.Linear(size, units))
            if batch_norm:
                self.add_module(f"norm{index}", BatchNorm(units))
            self.add_module(f"relu{index}", nn.ReLU(inplace=True))
            if dropout:
                self.add_module(f"dropout{index}", Dropout(dropout))
            size = units
        self.output_size = size


class Logit(nn.Linear):
    """The last layer. Its bias starts at the log odds of the label."""

    def __init__(self, size: int) -> None:
        super().__init__(size, 1)

    def forward(self, input: Tensor) -> Tensor:
        # The bias joins in full precision: near a logit of -4, bf16 has steps of 0.03.
        return F.linear(input, self.weight).to(self.bias.dtype) + self.bias
