"""Changes to any model that is built from torch's own layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel


def disable_fused_layers(model: nn.Module) -> None:
    """Outside training, torch's encoder layers run one kernel on their weights, which passes over any adapter.

    That kernel also fails under ZeRO-3, and gives zeros for padding where training does not.
    """
    for layer in model.modules():
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
        elif isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0  # it only chooses that kernel


def checkpoint_blocks(model: Any) -> None:
    """Recompute each repeated block in the backward pass. A model without such blocks is recomputed whole."""
    for block in dict.fromkeys(list(_blocks(model)) or [model]):
        if block is not model and checkpoints_itself(block):
            block.activation_checkpointing_enable()
        else:
            block.forward = partial(_checkpointed, block, block.forward)


def checkpoints_itself(module: nn.Module) -> bool:
    """As a model of transformers must, since it has to turn off its cache."""
    return isinstance(module, PreTrainedModel) and module.supports_gradient_checkpointing


def _blocks(module: nn.Module) -> Iterator[Any]:
    """The outermost members of lists and sequences that have layers of their own. One layer alone saves nothing."""
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        is_callable = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        is_adapted_layer = hasattr(child, "base_layer") or hasattr(child, "original_module")
        is_block = is_member and is_callable and list(child.children()) and not is_adapted_layer
        if is_block or checkpoints_itself(child):
            yield child
        else:
            yield from _blocks(child)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keys: Any) -> Any:
    if not (block.training and torch.is_grad_enabled()):
        return forward(*arguments, **keys)
    return checkpoint(
        partial(forward, **keys),
        *arguments,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _keeping_statistics(block)),
    )


@contextmanager
def _keeping_statistics(block: nn.Module) -> Iterator[None]:
    """Or batch norm would count each batch twice."""
    norms = [layer for layer in block.modules() if getattr(layer, "track_running_stats", False)]
    kept = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    try:
        yield
    finally:
        for buffer, values in kept:
            buffer.data.copy_(values)
