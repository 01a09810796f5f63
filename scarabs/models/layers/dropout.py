"""Dropout with a cheaper mask. On a CPU torch draws a double for every element, in one thread."""

from functools import partial

import torch
from torch import Tensor, nn


def _dropped(layer: nn.Dropout, values: Tensor) -> Tensor:
    """Sixteen bits decide each element."""
    if not (layer.training and values.is_cpu and 0 < layer.p < 0.99):
        return nn.Dropout.forward(layer, values)
    words = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    is_kept = words.view(torch.int16)[: values.numel()].view(values.shape) >= round(layer.p * 2**16) - 2**15
    return (values * is_kept.view(torch.uint8).to(values.dtype)).mul_(1 / (1 - layer.p))


def cheapen_dropout(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Dropout:
            layer.forward = partial(_dropped, layer)  # type: ignore[method-assign]
