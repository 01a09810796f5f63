"""Dropout with a cheap mask. On a CPU, torch's own takes longer to draw than the layer's matrix product."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from scarabs.core.hashing import shuffled

# A mask is copied together from runs of one fixed random pool, each from a random place in it.
_POOL, _RUN = 1 << 18, 256


def _scale(rate: float) -> float:
    return _POOL / max(_POOL - round(rate * _POOL), 1)


@lru_cache(maxsize=8)
def _runs(rate: float, dtype: torch.dtype) -> Tensor:
    """The pool is a ring, so that each of a run's elements is dropped at exactly the rate."""
    pool = torch.from_numpy(shuffled(_POOL, 0) >= round(rate * _POOL)).to(dtype)
    return torch.cat([pool, pool[: _RUN - 1]]).unfold(0, _RUN, 1)


def _mask(like: Tensor, rate: float) -> Tensor:
    places = torch.randint(_POOL, (-(-like.numel() // _RUN),))
    return _runs(rate, like.dtype).index_select(0, places).flatten()[: like.numel()].view(like.shape)


def _dropped(layer: nn.Dropout, values: Tensor) -> Tensor:
    if not (layer.training and layer.p and values.is_cpu) or torch.compiler.is_compiling():
        return nn.Dropout.forward(layer, values)
    return (values * _mask(values, layer.p)).mul_(_scale(layer.p))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return _dropped(self, input)


def cheapen_dropout(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Dropout:
            layer.forward = partial(_dropped, layer)  # type: ignore[method-assign]


class _Rectified(torch.autograd.Function):
    """The gradient passes where the output is positive, so the mask need not be kept.

    Half-precision numbers are kept or zeroed as integers, which have the same sign. That spares widening each to fp32.
    """

    @staticmethod
    def forward(context: Any, values: Tensor, rate: float) -> Tensor:
        context.scale = _scale(rate)
        bits = values.view(torch.int16) if values.element_size() == 2 else values
        bits.clamp_min_(0)
        if rate:
            bits.mul_(_mask(bits, rate))
            values.mul_(context.scale)
        context.mark_dirty(values)
        context.save_for_backward(values)
        return values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (output,) = context.saved_tensors
        if output.element_size() == 2:
            passed = output.view(torch.int16).clamp(0, 1).mul_(gradient.view(torch.int16)).view(output.dtype)
        else:
            passed = torch.ops.aten.threshold_backward(gradient, output, 0)
        return passed if context.scale == 1 else passed.mul_(context.scale), None


class ReLUDropout(nn.Dropout):
    """A ReLU in place, and then dropout."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input.relu_())
        return _Rectified.apply(input, self.p)
