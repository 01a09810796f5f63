"""Attention within each of the examples that share a row: flash attention's on a GPU, and our own on a CPU.

So a pass needs no padding, and attention costs what the examples would cost alone.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils import is_flash_attn_2_available

_NAME, _FLASH = "sdpa_by_example", "flash_attention_2"
BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def _edges(mask: Tensor | None) -> list[int]:
    """Where each example starts and the last ends. Empty unless the mask is that of one row of several."""
    if mask is None or mask.dtype != torch.bool or not mask.is_cpu or mask.shape[:3] != (1, 1, mask.shape[3]):
        return []
    sees = mask[0, 0]
    breaks = (~sees.diagonal(-1)).nonzero()[:, 0] + 1
    # An answer that shares its prompt does not see the token before it either, but is no example of its own.
    edges = [0, *breaks[sees[breaks].count_nonzero(1) <= 1].tolist(), len(sees)]
    return [] if len(edges) == 2 or any(sees[end - 1, :start].any() for start, end in pairwise(edges)) else edges


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keys: Any) -> Any:
    if keys.get("position_bias") is not None or not (edges := _edges(attention_mask)):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **keys)
    outputs, lengths = [], [end - start for start, end in pairwise(edges)]
    examples = zip(*(states.split(lengths, 2) for states in (query, key, value)), strict=True)
    for (start, end), (own_query, own_key, own_value) in zip(pairwise(edges), examples, strict=True):
        own = attention_mask[:, :, start:end, start:end]
        # Where the last token sees them all, no window cuts in, and the causal kernel skips half the work.
        mask = None if own[0, 0, -1].all() else own
        outputs.append(sdpa_attention_forward(module, own_query, own_key, own_value, mask, **keys)[0])
    return torch.cat(outputs, 1), None


def replace_cpu_attention(model: Any, name: str, attend: Callable[..., Any]) -> bool:
    """In place of torch's own, with the same masks. Returns whether this model can."""
    if model.device.type != "cpu" or model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return False
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, sdpa_mask)
    model.config._attn_implementation = name
    return True


def attend_by_example(model: Any) -> bool:
    return replace_cpu_attention(model, _NAME, _attend)


def uses_flash(model: Any) -> bool:
    """Its passes must then be in half precision."""
    return "flash" in str(model.config.get_text_config()._attn_implementation)


def attend_with_flash(model: Any) -> None:
    """If this model and its device can."""
    is_ampere = model.device.type == "cuda" and torch.cuda.get_device_capability(model.device)[0] >= 8
    # For a model that needs another kernel, as gpt-oss does for its sinks, transformers would fetch code from the hub.
    suits = model._supports_flash_attn and _FLASH in (model._compatible_flash_implementations or [_FLASH])
    if is_ampere and suits and is_flash_attn_2_available():
        model.set_attn_implementation(_FLASH)


def attend_like(model: Any, other: Any) -> None:
    """So that it takes the other's batches as quickly."""
    if uses_flash(other):
        attend_with_flash(model)
    attend_by_example(model)


def boundaries(positions: np.ndarray) -> dict[str, Any]:
    """The keywords that tell flash attention where the examples of one row lie.

    It gets no mask, and some models keep the positions from it too.
    """
    edges = np.append(np.flatnonzero(positions == 0), positions.size)
    cumulative, longest = torch.tensor(edges, dtype=torch.int32), int(np.diff(edges).max())
    return dict(zip(BOUNDARY_KEYS, (cumulative, cumulative, longest, longest), strict=True))
