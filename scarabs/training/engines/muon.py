"""Muon (Jordan et al. 2024), at the step size of Liu et al. 2025, "Muon is Scalable for LLM Training"."""

from typing import Any

import torch
from torch import Tensor, nn

from scarabs.core.errors import InputError
from scarabs.training.hardware import is_native

_MOMENTUM = 0.95
# The paper has 5. In a small network they take half of a step, and 3 train it as well.
ITERATIONS = 3
# Of the quintic that takes every singular value to between about 0.7 and 1.2 in the fewest iterations.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ADAM_STEP = 0.2  # the root mean square of a typical step of Adam, so that one learning rate suits both


def _layer_matrices(model: nn.Module) -> list[Tensor]:
    """The trained matrices in a transformer's stacks of layers. Embeddings and heads lie outside those."""
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList)]
    return [
        weight
        for stack in stacks
        for layer in stack.modules()
        # GPT-2's linear layers are called Conv1D, and a mixture holds its experts' matrices as one tensor.
        if isinstance(layer, nn.Linear) or type(layer).__name__.endswith(("Conv1D", "Experts"))
        for name, weight in layer.named_parameters(recurse=False)
        if weight.requires_grad and "bias" not in name and weight.dim() > 1 and min(weight.shape[-2:]) > 1
    ]


def mark_layer_matrices(model: nn.Module, precision: str) -> None:
    if not (matrices := _layer_matrices(model)):
        raise InputError("train.optimizer is muon, and the model trains no matrix in a stack of layers. Use adamw.")
    for matrix in matrices:
        mark_matrix(matrix, precision)


def mark_matrix(matrix: Tensor, precision: str) -> None:
    """Has `Muon` take it.

    Orthogonalising in bf16 is three times as fast, but magnifies the last bits in which the sums of one and of several
    workers differ. So it is only for gradients that come from bf16 passes, and differ by as much already.
    """
    in_bf16 = precision == "bf16" and is_native("bf16", matrix.device)
    vars(matrix).update(is_hidden=True, orthogonalised_in=torch.bfloat16 if in_bf16 else torch.float32)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of (count, rows, columns) with its singular values near 1, by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), wide, beta=_LINEAR)
    return wide.mT if is_tall else wide


class Muon(torch.optim.AdamW):
    """AdamW, except that the parameters marked `is_hidden` move along their orthogonalised momentum.

    torch's own Muon takes no other parameters and no stack of matrices, and works in bf16, which most CPUs emulate.
    """

    def __init__(self, *arguments: Any, **keys: Any) -> None:
        super().__init__(*arguments, **keys)
        # The loss scaler would leave it to fused AdamW to skip a step that overflowed, and the matrices would take it.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if getattr(parameter, "is_hidden", False) and parameter.grad is not None:
                    self._step_matrix(parameter, parameter.grad, group["lr"], group["weight_decay"])
                    parameter.grad = None  # so that AdamW passes over it
        super().step()

    def _step_matrix(self, weight: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        momentum, shape = self.state[weight]["momentum_buffer"], weight.shape[-2:]
        momentum.lerp_(gradient, 1 - _MOMENTUM)
        ahead = gradient.lerp(momentum, _MOMENTUM).view(-1, *shape)  # Nesterov's momentum
        direction = orthogonalised(ahead.to(getattr(weight, "orthogonalised_in", ahead.dtype)))
        weight.mul_(1 - rate * decay).sub_(direction.reshape_as(weight), alpha=rate * _ADAM_STEP * max(shape) ** 0.5)
