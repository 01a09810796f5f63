"""Layers whose frozen matrix is stored in half precision or in 4 bits, and is expanded for each use.

They compute what a layer with the expanded matrix would, in autocast's type or else in fp32, and alike in training and
evaluation. bitsandbytes' own layer does not: on a CPU its first pass in evaluation repacks the matrix, and all later
gradients are wrong.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from scarabs.pretrained.libraries import import_bitsandbytes

BLOCK = 64  # weights that share a scale, as in QLoRA (Dettmers et al. 2023)
_WEIGHTS_IN_A_TILE = 1 << 20  # which a CPU's cache holds
_FEW_TOKENS = 256  # up to which expanding a matrix costs more than the product


def quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Its NF4 codes, two to a byte, and each block's scale. A tile at a time, since that takes 20 bytes a weight."""
    quantize, flat = import_bitsandbytes().functional.quantize_4bit, matrix.reshape(-1)
    codes = flat.new_empty(len(flat) // 2, dtype=torch.uint8)
    scales = flat.new_empty(len(flat) // BLOCK, dtype=torch.float32)
    for start in range(0, len(flat), _WEIGHTS_IN_A_TILE):
        end = start + _WEIGHTS_IN_A_TILE
        own, state = quantize(flat[start:end], blocksize=BLOCK, quant_type="nf4")
        codes[start // 2 : end // 2], scales[start // BLOCK : end // BLOCK] = own.flatten(), state.absmax
    return codes, scales


def dequantized(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Flat."""
    functional = import_bitsandbytes().functional
    state = functional.QuantState(
        scales, torch.Size((len(scales), BLOCK)), blocksize=BLOCK, quant_type="nf4", dtype=dtype
    )
    return functional.dequantize_4bit(codes[:, None], state).view(-1)


def pass_dtype(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


class CompactLinear(nn.Linear):
    """A linear layer becomes one in place, so that any adapter or hook on it stays."""

    scales: Tensor | None  # if the parameter holds 4-bit codes
    # Earlier adapters, which add `up @ down`. Rounding would erase much of so small a change to the matrix itself.
    down: Tensor | None
    up: Tensor | None

    @property
    def stored(self) -> Any:
        return self._parameters["weight"]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A copy, for models that read a layer's weight themselves."""
        dtype = pass_dtype(self.stored.device)
        if self.up is None or self.down is None:
            return self.rows(dtype)
        return (self.rows(torch.float32) + self.up @ self.down).to(dtype)

    def rows(self, dtype: torch.dtype, start: int = 0, end: int | None = None) -> Tensor:
        """Of the (outputs, inputs) matrix, without earlier adapters. `start` is a multiple of `BLOCK`."""
        if self.scales is None:
            return self.stored[start:end].to(dtype)
        first, last = start * self.in_features, (end or self.out_features) * self.in_features
        codes, scales = self.stored[first // 2 : last // 2], self.scales[first // BLOCK : last // BLOCK]
        return dequantized(codes, scales, dtype).view(-1, self.in_features)

    def forward(self, states: Tensor) -> Tensor:
        dtype = pass_dtype(states.device)
        states, bias = states.to(dtype), None if self.bias is None else self.bias.to(dtype)
        if self.stored.dtype == dtype:
            output = nn.functional.linear(states, self.stored, bias)
        elif torch.is_grad_enabled() and states.requires_grad:
            output = _FrozenProduct.apply(states, bias, self)
        else:
            output = self.product(states, bias)
        if self.up is None or self.down is None:
            return output
        return output + states @ self.down.T @ self.up.T

    def product(self, states: Tensor, bias: Tensor | None) -> Tensor:
        size = max(_WEIGHTS_IN_A_TILE // self.in_features // BLOCK, 1) * BLOCK
        if size >= self.out_features or not states.is_cpu or states.numel() > _FEW_TOKENS * self.in_features:
            return nn.functional.linear(states, self.rows(states.dtype), bias)
        output = states.new_empty(*states.shape[:-1], self.out_features)
        for start in range(0, self.out_features, size):
            tile = self.rows(states.dtype, start, start + size)
            output[..., start : start + size] = nn.functional.linear(states, tile)
        return output if bias is None else output + bias


class CompactConv1D(CompactLinear):
    """In place of GPT-2's linear layer, whose matrix is stored transposed and turned here."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return super().weight.T


class _FrozenProduct(torch.autograd.Function):
    """Expands the matrix again for the backward pass, where autograd would keep every layer's until then."""

    @staticmethod
    def forward(context: Any, states: Tensor, bias: Tensor | None, layer: CompactLinear) -> Tensor:
        context.layer = layer
        return layer.product(states, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ context.layer.rows(gradient.dtype), None, None


def plain_matrix(layer: nn.Module) -> Tensor | None:
    """That of a layer which only multiplies by it and adds its bias, as it is stored."""
    if type(layer) is CompactLinear and layer.scales is None and layer.up is None:
        return layer.stored
    return layer.weight if type(layer) is nn.Linear else None


def make_linear_compact(layer: Any, scales: Tensor | None, updates: list[tuple[Tensor, Tensor]]) -> None:
    """Its parameter holds the stored form already. Each update is a pair of `up` and `down`."""
    if isinstance(layer, Conv1D):
        layer.in_features, layer.out_features = layer.nx, layer.nf
    layer.__class__ = CompactConv1D if isinstance(layer, Conv1D) else CompactLinear
    _add_buffers(layer, "", scales, updates)


def _add_buffers(layer: nn.Module, prefix: str, scales: Tensor | None, updates: list[tuple[Tensor, Tensor]]) -> None:
    up = torch.cat([up for up, _ in updates], -1) if updates else None
    down = torch.cat([down for _, down in updates], -2) if updates else None
    for name, tensor in {"scales": scales, "up": up, "down": down}.items():
        layer.register_buffer(prefix + name, tensor, persistent=False)


def make_embedding_compact(layer: nn.Module) -> None:
    """The states that pass from layer to layer stay in fp32, as with any other model under autocast."""
    layer.register_forward_hook(_in_fp32)


def _in_fp32(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()


class CompactExperts:
    """Takes the place of the forward method of a mixture's experts, and lends them their matrices for each call."""

    def __init__(self, experts: nn.Module, outermost: nn.Module) -> None:
        """`outermost` is the adapter around them, which reads those matrices too, or else the experts themselves."""
        self.experts, self.forward = experts, outermost.forward
        self.shapes: dict[str, torch.Size] = {}
        outermost.forward = self

    def add(self, name: str, shape: torch.Size, scales: Tensor | None, updates: list[tuple[Tensor, Tensor]]) -> None:
        """A parameter that holds its stored form already."""
        self.shapes[name] = shape
        _add_buffers(self.experts, f"{name}_", scales, updates)

    def __call__(self, *inputs: Any, **keys: Any) -> Any:
        if torch.is_grad_enabled():  # autograd would keep the expanded matrices
            return checkpoint(self._run, *inputs, use_reentrant=False, **keys)
        return self._run(*inputs, **keys)

    def _run(self, *inputs: Any, **keys: Any) -> Any:
        parameters = self.experts._parameters
        stored = {name: parameters[name] for name in self.shapes}
        parameters.update({name: nn.Parameter(self._expanded(name), requires_grad=False) for name in self.shapes})
        try:
            return self.forward(*inputs, **keys)
        finally:
            parameters.update(stored)

    def _expanded(self, name: str) -> Tensor:
        stored, scales, up, down = (getattr(self.experts, name + end) for end in ("", "_scales", "_up", "_down"))
        dtype = pass_dtype(stored.device)
        matrices = stored.to(dtype) if scales is None else dequantized(stored, scales, dtype).view(self.shapes[name])
        return matrices if up is None else torch.baddbmm(matrices, up, down)
