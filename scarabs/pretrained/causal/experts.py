"""Runs the experts of a mixture in autocast's precision.

transformers multiplies them with `grouped_mm`, which autocast does not cover, in the type that their weights have.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from scarabs.training.engines.shapes import whole_shape

_NAME = "grouped_mm_under_autocast"
_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_ALIGNMENT = 8  # `grouped_mm` takes rows of a multiple of 16 bytes


class _CastExperts:
    """Stands for a module of experts, with its matrices in another type."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self._experts, self._dtype = experts, dtype

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._experts, name)
        return found.to(self._dtype) if name in _PROJECTIONS else found


def _forward(experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    device = hidden_states.device.type
    if not torch.is_autocast_enabled(device):
        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    dtype = torch.get_autocast_dtype(device)
    cast: Any = _CastExperts(experts, dtype)
    return grouped_mm_experts_forward(cast, hidden_states.to(dtype), top_k_index, top_k_weights).to(hidden_states.dtype)


def _is_aligned(experts: nn.Module) -> bool:
    # Under ZeRO-3, a parameter's shape is kept beside it.
    shapes = [whole_shape(parameter) for parameter in experts.parameters()]
    return all(size % _ALIGNMENT == 0 for shape in shapes if len(shape) == 3 for size in shape[1:])


def autocast_experts(model: nn.Module) -> None:
    ExpertsInterface.register(_NAME, _forward)
    # transformers' `use_experts_implementation` gives a module these attributes.
    found: list[Any] = [part for part in model.modules() if hasattr(part, "has_gate") and hasattr(part, "config")]
    # The loop over experts is slower, but takes any width, and autocast covers it.
    implementation = _NAME if all(map(_is_aligned, found)) else "eager"
    for experts in found:
        if experts.config._experts_implementation in ("auto", "grouped_mm"):
            experts.config._experts_implementation = implementation
