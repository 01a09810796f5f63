"""Log-probabilities of the next tokens, a few rows at a time, so that the logits of a batch never exist at once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scarabs.models.layers.linear import linear
from scarabs.models.layers.sums import add_at

# Logits held at once. Fewer rows would spend their time reading the head's weights and adding to its gradient.
CHUNK_LOGITS = {"cpu": 5 << 23, "cuda": 1 << 28}
# On a CPU they lie in tiles of this many tokens of the vocabulary, which its cache holds and its allocator reuses.
TILE = 4096
# The powers of logits within this of zero, their sums and the inverses of those are all well within bf16's range.
_SMALL_LOGIT = 40


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: `cap` * tanh(`scale` * x / `cap`), or without a cap `scale` * x."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        return logits * self.scale if self.cap is None else (logits * (self.scale / self.cap)).tanh() * self.cap

    def cooled(self, temperature: float) -> "Squash":
        """Followed by a division."""
        return Squash(self.scale / temperature, self.cap and self.cap / temperature)

    def slope(self, squashed: Tensor) -> Tensor | float:
        return self.scale if self.cap is None else self.scale * (1 - (squashed / self.cap).square())


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    rows = CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["cuda"]) // vocabulary
    return min(max(rows - rows % 64, 64), 1024 if device.type == "cpu" else 8192)


class _Tile(NamedTuple):
    tokens: slice
    peaks: Tensor | float  # (rows, 1): the highest logit. Or 0, where all logits are small
    totals: Tensor  # (rows, 1): the sum of exp(logit - peak), without the row's target
    powers: Tensor | None  # those terms, times the squash's slope


def _has_small_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, squash: Squash) -> bool:
    """By Cauchy and Schwarz. Finding and subtracting the peaks takes an eighth of a narrow head's time."""
    if not hidden.is_cpu or len(hidden) < hidden.shape[1]:  # then asking would cost more than it saves
        return False
    bound = hidden.norm(dim=1).max() * weight.norm(dim=1).max() + (0 if bias is None else bias.abs().max())
    return bool(squash(bound).abs() < _SMALL_LOGIT)


def _tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash, keep: bool, shift: bool
) -> tuple[list[_Tile], Tensor]:
    """Also gives the targets' logits, as the tiles rounded them."""
    tiles, wanted = [], hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
    size, rows = TILE if hidden.is_cpu else len(weight), torch.arange(len(hidden), device=hidden.device)[:, None]
    for tokens in (slice(start, start + size) for start in range(0, len(weight), size)):
        logits = linear(hidden, weight[tokens].to(hidden.dtype), None if bias is None else bias[tokens])
        # bf16 has fp32's range, so its terms lose no more than its logits have.
        if squash != Squash() or logits.dtype == torch.float16:
            logits = squash(logits.float())
        places = targets[:, None] - tokens.start
        inside = places.clamp(0, logits.shape[1] - 1)
        wanted = logits.gather(1, inside).where(places == inside, wanted)
        slope, peaks = squash.slope(logits), logits.amax(1, keepdim=True) if shift else None
        powers = (logits if peaks is None else logits.sub_(peaks)).exp_()
        powers[rows, inside] *= places != inside  # `scatter_` would copy the whole tile to fp32 and back
        totals = powers.sum(1, keepdim=True).float()
        if keep and squash != Squash():
            powers.mul_(slope)
        kept = powers.to(hidden.dtype) if keep else None
        tiles.append(_Tile(tokens, 0.0 if peaks is None else peaks.float(), totals, kept))
    return tiles, wanted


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
    inputs, found = (hidden, weight, bias), hidden.new_empty(len(hidden), dtype=torch.float32)
    gradients = [torch.zeros_like(x) if x is not None and need else None for x, need in zip(inputs, needs, strict=True)]
    to_hidden, to_weight, to_bias = gradients
    # A frozen head in half precision is widened a tile at a time.
    weight, bias = weight if dtype == torch.float32 else weight.to(dtype), None if bias is None else bias.to(dtype)
    # Scores that a loss compares must be rounded alike in any batch, so only a sum's may go without the shift.
    is_summed = any(needs) and shares is None
    size, shares = chunk_rows(len(weight), hidden.device), torch.ones_like(found) if shares is None else shares
    with torch.autocast(hidden.device.type, enabled=False):
        shift = not (is_summed and dtype != torch.float16 and _has_small_logits(hidden, weight, bias, squash))
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            own, share = hidden[rows].to(dtype), shares[rows, None]
            tiles, wanted = _tiles(own, weight, bias, targets[rows], squash, any(needs), shift)
            normaliser = torch.stack([wanted, *(tile.peaks + tile.totals.log() for tile in tiles)]).logsumexp(0)
            found[rows] = (wanted - normaliser)[:, 0]
            # The small factors go on the narrow side of each product, which spares a pass over the tile.
            for tokens, peaks, _, powers in tiles:
                if powers is None:
                    break
                factors = -share * (peaks - normaliser).exp()
                if to_hidden is not None:
                    to_hidden[rows].addcmul_(linear(powers, weight[tokens].to(dtype).T), factors)
                if to_weight is not None:
                    to_weight[tokens] += linear(powers.T, (own * factors).to(dtype).T)
                if to_bias is not None:
                    to_bias[tokens] += (factors.T.to(dtype) @ powers)[0]
            del tiles, powers
            # The target's own term, 1 - p, in full precision: for a token that is well learnt it is nearly nothing.
            factors = -share * found[rows, None].expm1() * squash.slope(wanted)
            if to_hidden is not None:
                to_hidden[rows].addcmul_(weight[targets[rows]], factors)
            if to_weight is not None:
                add_at(to_weight, targets[rows], own * factors)
            if to_bias is not None:
                add_at(to_bias, targets[rows], factors[:, 0])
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
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    if summed and torch.is_grad_enabled():
        return _Sum.apply(hidden, weight, bias, targets, squash, dtype)
    found = _Each.apply(hidden, weight, bias, targets, squash, dtype)
    return found.sum(0, keepdim=True) if summed else found
