"""A linear layer that trains through oneDNN where that is faster.

oneDNN adds the bias inside the product. In fp32 it gains only on AMD's processors with AVX-512, which torch's own
products leave unused: there it takes a little over half the time. On Intel's, its copies make a step a fifth slower.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_ROWS = 256  # below this, setting up the product costs more than it saves


@cache
def _is_faster(dtype: torch.dtype) -> bool:
    needed = {torch.float32: ["avx512_f", "sse4a"], torch.bfloat16: ["avx512_bf16"]}.get(dtype)  # only AMD has SSE4a
    return bool(needed and torch.backends.mkldnn.is_available() and all(map(torch.cpu.get_capabilities().get, needed)))


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of matrices that need no gradient."""
    if rows.is_cpu and rows.dtype == torch.float32 and len(rows) >= _FEWEST_ROWS and _is_faster(rows.dtype):
        return _product(rows, weight, bias)
    return nn.functional.linear(rows, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, weight = context.saved_tensors
        if rows.dtype == torch.bfloat16:  # torch gives these to oneDNN itself
            return gradient @ weight, gradient.T @ rows, gradient.sum(0)
        return _product(gradient, weight.T), _product(gradient.T, rows.T), gradient.sum(0)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.is_cpu and not torch.compiler.is_compiling() and input.dim() == 2:
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
            if len(input) >= _FEWEST_ROWS and _is_faster(dtype):
                return _Product.apply(input.to(dtype).contiguous(), self.weight.to(dtype), self.bias.to(dtype))
        return super().forward(input)
