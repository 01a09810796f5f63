"""Log-probabilities of the next tokens, a few rows at a time, so that the logits of a batch never exist at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Logits in one chunk. Fewer rows would spend their time reading the head's weights and adding to its gradient.
CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: `cap` * tanh(`scale` * x / `cap`), or without a cap `scale` * x."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        return logits * self.scale if self.cap is None else (logits * (self.scale / self.cap)).tanh() * self.cap


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    return max(CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["cuda"]) // vocabulary, 64)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    squash: Squash,
    dtype: torch.dtype,
    needs: tuple[bool, ...] = (False, False, False),
    shares: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The log-probabilities; and of their sum, weighted by `shares`, the gradients that `needs` asks for."""
    inputs = hidden, weight, bias
    found = hidden.new_empty(len(hidden), dtype=torch.float32)
    gradients = [
        torch.zeros_like(x) if x is not None and needed else None for x, needed in zip(inputs, needs, strict=True)
    ]
    to_hidden, to_weight, to_bias = gradients
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    size = chunk_rows(len(weight), hidden.device)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            own, wanted = hidden[rows].to(dtype), targets[rows, None]
            logits = torch.nn.functional.linear(own, weight, bias)
            logits = logits if squash == Squash() else squash(logits.float())
            if logits.dtype == torch.bfloat16:
                # bf16 has fp32's range, so the probabilities themselves lose no more than the logits have.
                errors = logits.softmax(1)
                found[rows] = errors.gather(1, wanted)[:, 0].float().clamp(min=1e-37).log()
            else:
                errors = logits.log_softmax(1, dtype=torch.float32)
                found[rows] = errors.gather(1, wanted)[:, 0]
                errors = errors.exp_() if any(needs) else errors
            if not any(needs):
                continue
            errors.scatter_(1, wanted, found[rows, None].expm1().to(errors.dtype))
            if squash.cap:
                errors *= 1 - (logits / squash.cap).square_()
            # The small factors go on the narrow side of each product, which spares a pass over the errors.
            errors, factors = errors.to(dtype), found.new_full((len(own), 1), -squash.scale)
            factors = factors if shares is None else factors * shares[rows, None]
            if to_hidden is not None:
                to_hidden[rows] = (errors @ weight) * factors
            if to_weight is not None:
                to_weight += errors.T @ (own * factors).to(dtype)
            if to_bias is not None:
                to_bias += (factors.T.to(dtype) @ errors)[0]
    return found, gradients


class _Each(torch.autograd.Function):
    """Each token's log-probability. Their shares in the loss are not known yet, so the logits are computed again."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        context.save_for_backward(hidden, weight, bias)
        context.rest = rest
        return _sweep(hidden, weight, bias, *rest)[0]

    @staticmethod
    def backward(context: Any, shares: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), (targets, squash, dtype) = context.saved_tensors, context.rest
        gradients = _sweep(hidden, weight, bias, targets, squash, dtype, context.needs_input_grad[:3], shares)[1]
        return *gradients, None, None, None


class _Sum(torch.autograd.Function):
    """Their sum, whose gradient is taken while each chunk of logits is at hand."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        targets, squash, dtype = rest
        found, context.gradients = _sweep(hidden, weight, bias, targets, squash, dtype, context.needs_input_grad[:3])
        return found.sum(0, keepdim=True)

    @staticmethod
    def backward(context: Any, share: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *(None if gradient is None else gradient.mul_(share) for gradient in gradients), None, None, None


def log_probabilities(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash, summed: bool
) -> Tensor:
    """Of `targets` under the head, for (tokens, width) states: (tokens,), or if `summed` (1,)."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    if summed and torch.is_grad_enabled():
        return _Sum.apply(hidden, weight, bias, targets, squash, dtype)
    found = _Each.apply(hidden, weight, bias, targets, squash, dtype)
    return found.sum(0, keepdim=True) if summed else found
