"""The last layers, which give the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Logit(nn.Linear):
    """The model's outputs from number `first` on. The bias starts at what the labels' rates alone predict."""

    def __init__(self, size: int, outputs: int = 1, first: int = 0) -> None:
        super().__init__(size, outputs)
        self.first = first

    def forward(self, input: Tensor) -> Tensor:
        # The bias joins in full precision: near a logit of -4, bf16 has steps of 0.03.
        return F.linear(input, self.weight).to(self.bias.dtype) + self.bias


class Intercept(nn.Module):
    """That bias alone, for a model without a last layer."""

    first = 0

    def __init__(self, outputs: int = 1) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, input: Tensor) -> Tensor:
        return input + self.bias


class Total(nn.Module):
    """The sum of a paper's terms. Several outputs each learn weights for them instead (Blondel et al. 2017)."""

    def __init__(self, size: int, outputs: int = 1, weighted: bool = False) -> None:
        super().__init__()
        self.mix = nn.Linear(size, outputs, bias=False) if weighted or outputs > 1 else None

    def forward(self, terms: Tensor) -> Tensor:
        return terms.sum(1, keepdim=True) if self.mix is None else self.mix(terms)
