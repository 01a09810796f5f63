"""Stochastic rounding of the weights that half-precision passes read.

A model that was published in bf16 has every weight on bf16's grid. Autocast rounds to the nearest point of it, so the
passes would see no update until a weight had moved by half the spacing, and the optimizer would overshoot. Here a
weight that has gone a tenth of the way to the next point is rounded to that point one time in ten.

Each weight's random threshold follows from its tensor's name and its index there. It is the same in every step, on
every worker and under every engine, so that equal weights always give equal scores, as DPO's reference needs.
"""

import zlib
from functools import cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from scarabs.training.engines.shapes import whole_shape

_DROPPED_BITS = {"bf16": 16, "fp16": 13}  # of fp32's mantissa
_PERIOD = 262_139  # after which the thresholds repeat: a prime, so that no two rows of a matrix have the same


@cache
def _threshold_pool(precision: str, device: torch.device) -> Tensor:
    """Two periods, so that a whole one can start anywhere."""
    generator = torch.Generator().manual_seed(0)
    period = torch.randint(1 << _DROPPED_BITS[precision], (_PERIOD,), generator=generator, dtype=torch.int32)
    return period.repeat(2).to(device)


def is_from_transformers(module: nn.Module) -> bool:
    """A hub model's own code lies in `transformers_modules`."""
    return isinstance(module, PreTrainedModel) and type(module).__module__.startswith("transformers")


def _published_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trained matrices of transformers' models, with their biases. Autocast leaves norms and embeddings in fp32."""
    layers = [layer for part in filter(is_from_transformers, model.modules()) for layer in part.modules()]
    cast = set[int]()
    for layer in layers:
        own = list(layer.parameters(recurse=False))
        has_matrix = any(len(whole_shape(parameter)) > 1 for parameter in own)
        if has_matrix and not isinstance(layer, nn.Embedding):
            cast.update(map(id, own))
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if id(parameter) in cast
        and parameter.requires_grad
        and not hasattr(parameter, "rate_factor")  # a new head, which may be kept in full precision
        and parameter.dtype == torch.float32
        and "lora_" not in name  # an adapter's weights start off the grid
    }


class Rounding:
    """Rounds a model's weights where they lie. They stay fp32 tensors, which autocast then casts without loss."""

    def __init__(self, model: nn.Module, precision: str, rank: int = 0) -> None:
        self.precision, self.rank = precision, rank
        self.weights = {} if precision == "fp32" else _published_weights(model)
        self.is_applied = False
        self._low_halves: dict[str, Tensor] = {}

    def apply(self, is_reversible: bool = True) -> None:
        """Being reversible takes two bytes a weight, until `restore`."""
        for name in self.weights:
            bits = self._bits(name)
            self._add_thresholds(name, bits, sign=1)
            if is_reversible:
                self._low_halves[name] = bits.to(torch.int16)
            bits.bitwise_and_(-1 << _DROPPED_BITS[self.precision])
        self.is_applied = True

    def restore(self) -> None:
        """Exactly, since it is all integer arithmetic."""
        while self._low_halves:
            name, low_halves = self._low_halves.popitem()
            bits = self._bits(name)
            bits.view(torch.int16)[::2].copy_(low_halves)
            self._add_thresholds(name, bits, sign=-1)
        self.is_applied = False

    def _bits(self, name: str) -> Tensor:
        """The weight as flat integers. Under ZeRO-3, this worker's shard of it."""
        held = getattr(self.weights[name], "ds_tensor", self.weights[name]).data
        return held.as_strided((held.numel(),), (1,)).view(torch.int32)

    def _add_thresholds(self, name: str, bits: Tensor, sign: int) -> None:
        first_index = self.rank * len(bits) if hasattr(self.weights[name], "ds_tensor") else 0
        start = (zlib.crc32(name.encode()) + first_index) % _PERIOD
        thresholds = _threshold_pool(self.precision, bits.device)[start : start + _PERIOD]
        periods, rest = divmod(len(bits), _PERIOD)
        bits[: periods * _PERIOD].view(periods, _PERIOD).add_(thresholds, alpha=sign)
        bits[periods * _PERIOD :].add_(thresholds[:rest], alpha=sign)
