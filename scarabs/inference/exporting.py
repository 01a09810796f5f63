"""What the exports of transformers' models share: finding the model, reading its weights, and their types."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job_paths import located
from scarabs.core.task_registry import PRETRAINED_TASKS
from scarabs.inference.foreign import find_any_model
from scarabs.pretrained.heads import CAUSAL, HEADS, Head
from scarabs.pretrained.named import ADAPTER_FILE, Named, explained

TORCH_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_SPELLINGS = {"fp32": "f32", "fp16": "f16"} | {long: short for short, long in TORCH_TYPES.items()}


def checked_dtype(given: str, format: str, choices: Sequence[str]) -> str:
    """GGUF's name for a type, which may be given as in `train.precision` or in torch too."""
    name = _SPELLINGS.get(given.lower(), given.lower())
    if name not in choices:
        raise InputError(f"--format {format} has no --dtype {quoted(given)}. Choose from {listed(choices)}.")
    return name


def find_transformer(location: str, trusted: bool, original_base: bool = False) -> Named:
    """With the head that it was saved with. A whole model on the hub is not downloaded yet."""
    named = Named(located(location), trusted)
    if named.is_on_hub and named.file(ADAPTER_FILE):
        named = Named(str(find_any_model(location)), trusted)
    named.refuse_pickled_on_hub()
    record = named.record()
    if record and record.get("task") not in PRETRAINED_TASKS and "head" not in record:
        raise InputError(
            f"{location} is a model for {quoted(record.get('task'))}, and this format is for the models of "
            "transformers. Use --format onnx."
        )
    named.require_weights()
    if original_base and not named.has_quantized_base():
        raise InputError(f"--original-base has no effect: {location} is no adapter on a 4-bit base. Remove it.")
    head = HEADS[record.get("head", CAUSAL.auto_name)] if record else _foreign_head(named)
    return replace(named, head=head, on_original_base=original_base)


def _foreign_head(named: Named) -> Head:
    from transformers import AutoConfig

    with named.located() as location, explained(f"the model {named.name}"):
        if file := named.file(ADAPTER_FILE):
            task_type = file.read_json().get("task_type")
            return next((head for head in HEADS.values() if task_type and head.peft_type == task_type), CAUSAL)
        config = AutoConfig.from_pretrained(location, trust_remote_code=named.trusted)
    if not config.architectures or getattr(config, "auto_map", None) or named.multimodal_class(config):
        return CAUSAL
    for head in HEADS.values():
        model_class = head.auto_class._model_mapping.get(type(config), None)
        if getattr(model_class, "__name__", None) in config.architectures:
            return head
    raise InputError(
        f"{named.name} is a {quoted(config.architectures[0])}, a kind of model that scarabs cannot export."
    )


def unread_model(named: Named) -> Any:
    """A verified model whose matrices are still in their files. It cannot run: `read_weight` gives their values."""
    from scarabs.pretrained.building import drafted
    from scarabs.pretrained.frozen import Frozen

    return drafted(named, {}, text_only=False, frozen=Frozen())


def read_weight(parameter: Any) -> Any:
    """In fp32, with any adapter folded in. The parameter holds these values from then on."""
    from torch.nn import ParameterList

    from scarabs.pretrained.frozen import expand

    expand(ParameterList([parameter]))
    return parameter.data


def in_rotary_pairs(weight: Any, head_size: int) -> Any:
    """transformers rotates a head's row i with row i + head_size / 2. llama.cpp and llama2.c rotate neighbours."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def stored_dtype(named: Named) -> str:
    """The type of most of the weights in a model's files, or for an adapter in those of its base."""
    from safetensors import safe_open

    if base := named.adapted():
        return stored_dtype(base)
    counts = Counter[str]()
    with named.located(with_weights=True) as location, explained(f"the weights of {named.name}"):
        for file in replace(named, name=location).shards():
            with safe_open(file.path, "pt") as weights:
                for part in map(weights.get_slice, weights.keys()):
                    counts[part.get_dtype().lower()] += math.prod(part.get_shape())
    return max(TORCH_TYPES, key=counts.__getitem__)


def refuse_overflow(name: str, weight: Any, largest: float, dtype: str) -> None:
    """A narrow type would turn a weight beyond `largest` into infinity."""
    if not weight.numel():
        return
    low, high = (bound.item() for bound in weight.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError(f"{name} has values that are not finite. Export a checkpoint from before they arose.")
    if max(-low, high) > largest:
        raise InputError(f"{name} has values up to {max(-low, high):.3g}, too large for {dtype}. Use --dtype bf16.")
