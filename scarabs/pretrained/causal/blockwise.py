"""Causal attention from plain matrix products, a block of queries at a time, for training in bf16 on AMD's CPUs.

There torch's own kernel takes twice as long, since only its plain products use the processor's bf16 instructions.
Scores are rounded to bf16 before the softmax, as in transformers' eager attention.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from scarabs.pretrained.causal.attention import replace_cpu_attention

_NAME = "sdpa_in_blocks"
BLOCK = 128  # tokens. A block skips the keys after it


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each block: its rows of `query`, the keys that it sees, and its attention to them."""
    length, group = key.shape[1], query.shape[1] // key.shape[1]
    later = query.new_full((BLOCK, BLOCK), -torch.inf).triu(1).repeat_interleave(group, 0)
    for start in range(0, length, BLOCK):
        end = min(start + BLOCK, length)
        rows, seen = slice(start * group, end * group), slice(end)
        scores = query[:, rows] @ key[:, seen].mT
        scores[:, :, start:] += later[: scores.shape[1], : end - start]
        yield rows, seen, scores.softmax(2)


class _Causal(torch.autograd.Function):
    """The backward pass computes the attention again, so that memory grows only with the length."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.save_for_backward(query, key, value)
        return torch.cat([attention @ value[:, seen] for _, seen, attention in _blocks(query, key)], 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = context.saved_tensors
        to_query, gradient = torch.empty_like(query), gradient.contiguous()
        to_key, to_value = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))
        for rows, seen, attention in _blocks(query, key):
            to_attention = gradient[:, rows] @ value[:, seen].mT
            to_scores = torch.ops.aten._softmax_backward_data(to_attention, attention, 2, attention.dtype)
            to_query[:, rows] = to_scores @ key[:, seen]
            to_key[:, seen] += to_scores.mT @ query[:, rows]
            to_value[:, seen] += attention.mT @ gradient[:, rows]
        return to_query, to_key, to_value


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """From (batch, heads, tokens, width) to (batch, tokens, heads, width). Heads may share their keys and values."""
    batch, key_heads, length, _ = key.shape
    # The heads that share a key take turns along the rows, so that one product serves them all.
    by_key = (query * scale).unflatten(1, (key_heads, -1)).transpose(2, 3).flatten(2, 3)
    output = _Causal.apply(*(states.to(value.dtype).flatten(0, 1).contiguous() for states in (by_key, key, value)))
    return output.view(batch, key_heads, length, -1, value.shape[3]).transpose(1, 2).flatten(2, 3).contiguous()


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keys: Any) -> Any:
    is_causal = getattr(module, "is_causal", True) if keys.get("is_causal") is None else keys["is_causal"]
    is_plain = attention_mask is None and keys.get("position_bias") is None
    is_plain = is_plain and not (keys.get("dropout") or keys.get("softcap"))
    if module.training and is_causal and is_plain and query.shape[2] == key.shape[2] and value.dtype == torch.bfloat16:
        return causal_attention(query, key, value, keys.get("scaling") or query.shape[3] ** -0.5), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **keys)


@cache
def _is_faster() -> bool:
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_bf16") and has.get("sse4a"))  # only AMD has SSE4a


def attend_in_blocks(model: Any) -> None:
    """If this model can, and its device gains by it."""
    if _is_faster():
        replace_cpu_attention(model, _NAME, _attend)
