"""Weights that a checkpoint has and its class does not load, such as Qwen3.5's layers for multi-token prediction.

Inference engines use them, so they are saved again with the model.
"""

import re
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from safetensors import safe_open
from torch import Tensor

from scarabs.core.storage import Place


def carry_unused(model: Any, files: Iterable[Place], unexpected: Collection[str]) -> None:
    """`unexpected` is what transformers reported. It does not report those that the class is known to pass over."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    if not (patterns or unexpected):
        return
    layers, unused = [f".{name}" for name, _ in model.named_modules()], {}
    for file in files:
        with safe_open(file.path, "pt") as weights:
            for key in weights.keys():  # noqa: SIM118
                is_unused = key in unexpected or any(re.search(pattern, key) for pattern in patterns)
                # What lies in one of the model's layers is a buffer of an old release, such as GPT-2's mask.
                owner = f".{key.rpartition('.')[0]}"
                if is_unused and not any(layer.endswith(owner) for layer in layers):
                    unused[key] = weights.get_tensor(key).clone()
    if unused:
        model.register_state_dict_post_hook(partial(_add, unused))


def _add(unused: dict[str, Tensor], model: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    state.update({prefix + key: tensor for key, tensor in unused.items()})
