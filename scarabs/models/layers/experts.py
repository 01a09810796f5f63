"""The parts of models for several labels."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from scarabs.models.layers.mlp import MLP
from scarabs.models.layers.outputs import Logit


class Gate(nn.Module):
    """Mixes experts' outputs by a softmax of its input."""

    def __init__(self, size: int, experts: int) -> None:
        super().__init__()
        self.linear = nn.Linear(size, experts, bias=False)

    def forward(self, input: Tensor, outputs: list[Tensor]) -> Tensor:
        return (self.linear(input).softmax(1)[:, :, None] * torch.stack(outputs, dim=1)).sum(1)


class LabelTowers(nn.Module):
    """For each label, a network from its own input to its logits."""

    def __init__(self, heads: Sequence[Mapping[str, Any]], network: Callable[[], MLP]) -> None:
        super().__init__()
        sizes, networks = [head["size"] for head in heads], [network() for _ in heads]
        self.networks = nn.ModuleList(networks)
        self.logits = nn.ModuleList(
            Logit(networks[0].output_size, size, first)
            for size, first in zip(sizes, accumulate(sizes, initial=0), strict=False)
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        towers = zip(self.networks, self.logits, inputs, strict=True)
        return torch.cat([logit(network(input)) for network, logit, input in towers], dim=1)
