"""A model for training or for use: loaded or drawn, with any new tokens, any new outputs and any adapter."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from transformers.integrations import is_deepspeed_zero3_enabled

from scarabs.console import warn
from scarabs.errors import InputError, listed, optional, quoted, suggestion
from scarabs.job import Lora
from scarabs.models.loading import in_own_memory
from scarabs.pretrained.heads import Head
from scarabs.pretrained.outputs import added_parts, with_outputs
from scarabs.pretrained.sources import Named, explained


def _keys(config: Any, trusted: bool) -> dict[str, Any]:
    keys = {"dtype": torch.float32, "trust_remote_code": trusted}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return keys | {"attn_implementation": "eager"}  # SDPA would silently leave out the cap
    return keys


def drawn(named: Named, overrides: dict[str, Any]) -> Any:
    config = named.config(overrides)
    with explained("a model with this model.config", "Correct it"):
        return named.head.auto_class.from_config(config, **_keys(config, named.trusted))


def loaded(named: Named, overrides: dict[str, Any], keep_adapter: bool = False, is_verified: bool = False) -> Any:
    """In fp32. An adapter is folded into its model, unless it is to be kept for more training."""
    if not is_verified:
        named.verify()
    if named.has_weights and (base := named.adapted()):
        model = loaded(base, named.over_base(overrides), is_verified=True)
        model = with_outputs(model, named.record().get("outputs", {}))
        if named.has_tokenizer:
            make_room(model, len(named.tokenizer()))
        with named.located() as location, explained(f"the adapter {named.name}"):
            model = optional("peft").PeftModel.from_pretrained(model, location, is_trainable=keep_adapter)
        _name_base(model, base)
        return model if keep_adapter else _merged(model)
    config = named.config(overrides)
    with named.located() as location, explained(f"the model {named.name}"):
        model, report = named.head.auto_class.from_pretrained(
            location,
            config=config,
            revision=named.revision,
            use_safetensors=True,
            output_loading_info=True,
            **_keys(config, named.trusted),
        )
    is_finished = named.record().get("head") == named.head.auto_name
    spared = tuple(f"{name}." for name in added_parts(model)) if named.head.is_added and not is_finished else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(spared)):
        raise InputError(f"{named.name} lacks the weights {listed(missing, 3)}. Check model.config, or copy it again.")
    if unused := sorted(report["unexpected_keys"]) if overrides and not named.head.is_added else []:
        warn(f"With this model.config, the weights {listed(unused, 3)} of {named.name} are left out.")
    return model if is_deepspeed_zero3_enabled() else in_own_memory(model)


def _name_base(adapted: Any, base: Named) -> None:
    """In adapter_config.json, where peft looks for it too."""
    settings = adapted.peft_config["default"]
    settings.base_model_name_or_path, settings.revision = base.location, base.revision


def _merged(adapted: Any) -> Any:
    model = adapted.merge_and_unload().requires_grad_(True)
    vars(model).pop("peft_config", None)
    return model


def make_room(model: Any, tokens: int) -> None:
    if tokens > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(tokens, mean_resizing=False)


@torch.no_grad()
def add_rows(model: Any, new: Sequence[int]) -> None:
    """Each starts as the mean of the old rows, which leaves the other tokens' odds as they were (Hewitt 2021)."""
    make_room(model, max(new) + 1)
    tables = {id(table): table for end in _ends(model) for table in end.parameters()}
    for table in tables.values():
        is_sharded = hasattr(table, "ds_id")
        with optional("deepspeed").zero.GatheredParameters(table, modifier_rank=0) if is_sharded else nullcontext():
            table[list(new)] = table[: min(new)].mean(0)


def _ends(model: Any) -> list[Any]:
    """The layers with a row for each token."""
    return list(filter(None, (model.get_input_embeddings(), model.get_output_embeddings())))


def _adapted_layers(model: Any, whole: Sequence[str]) -> list[str]:
    """Every linear layer of the base, or for want of those every convolution."""
    kept = tuple(f"{name}." for name in whole)
    layers = {name: layer for name, layer in model.named_modules() if not f"{name}.".startswith(kept)}
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear) or _is_transposed(layer)]
    return linear or [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1]


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layer


def with_adapter(model: Any, head: Head, lora: Lora, base: Named, new_tokens: Sequence[int]) -> Any:
    peft, rows = optional("peft"), None
    if new_tokens:
        ends = _ends(model)
        ends = ends[: 1 if ends[0].weight is ends[-1].weight else 2]
        rows = {name: list(new_tokens) for name, module in model.named_modules() if any(module is end for end in ends)}
    whole = added_parts(model) if head.is_added else []
    config = peft.LoraConfig(
        task_type=head.peft_type,
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or (_adapted_layers(model, whole) if head.is_added else "all-linear"),
        modules_to_save=whole or None,
        fan_in_fan_out=any(map(_is_transposed, model.modules())),
        trainable_token_indices=rows,
    )
    parts = [name for name, _ in model.named_modules()]
    for target in lora.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in parts):
            layers = dict.fromkeys(name.rpartition(".")[2] for name in parts if not name[-1:].isdigit())
            raise InputError(f"model.lora.targets names {quoted(target)}. {suggestion(target, layers, 'layers')}")
    with explained("model.lora", "Check model.lora.targets"):
        model = peft.get_peft_model(model, config)
    _name_base(model, base)
    return model
