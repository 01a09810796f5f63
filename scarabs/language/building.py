"""A language model for training or for use: loaded or drawn, with any new tokens and any adapter."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import is_flash_attn_2_available

from scarabs.console import warn
from scarabs.errors import InputError, listed, optional, quoted, suggestion
from scarabs.job import Lora
from scarabs.language.sources import Named, explained
from scarabs.models.loading import in_own_memory


def _keys(config: Any, trusted: bool, flash: bool) -> dict[str, Any]:
    keys = {"dtype": torch.float32, "trust_remote_code": trusted}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None) and not flash:
        return keys | {"attn_implementation": "eager"}  # SDPA would silently leave out the cap
    return keys | ({"attn_implementation": "flash_attention_2"} if flash else {})


def has_flash_attention(precision: str) -> bool:
    return precision != "fp32" and is_flash_attn_2_available()


def drawn(config: Any, trusted: bool, flash: bool) -> Any:
    with explained("a model with this model.config", "Correct it"):
        return AutoModelForCausalLM.from_config(config, **_keys(config, trusted, flash))


def loaded(named: Named, overrides: dict[str, Any], flash: bool = False, keep_adapter: bool = False) -> Any:
    """In fp32. An adapter is folded into its model, unless it is to be kept for more training."""
    if named.has_weights and (base := named.adapted()):
        model = loaded(base, named.over_base(overrides), flash)
        make_room(model, len(named.tokenizer()) if named.has_tokenizer else 0)
        with named.located() as location, explained(f"the adapter {named.name}"):
            model = optional("peft").PeftModel.from_pretrained(model, location, is_trainable=keep_adapter)
        return model if keep_adapter else _merged(model)
    config = named.config(overrides)
    with named.located() as location, explained(f"the model {named.name}"):
        model, report = AutoModelForCausalLM.from_pretrained(
            location,
            config=config,
            use_safetensors=True,
            output_loading_info=True,
            **_keys(config, named.trusted, flash),
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{named.name} lacks the weights {listed(missing, 3)}. Check model.config, or copy it again.")
    if unused := sorted(report["unexpected_keys"]) if overrides else []:
        warn(f"With this model.config, the weights {listed(unused, 3)} of {named.name} are left out.")
    return model if is_deepspeed_zero3_enabled() else in_own_memory(model)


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
    head = model.get_output_embeddings()
    tables = {id(x): x for x in (model.get_input_embeddings().weight, head.weight, head.bias) if x is not None}
    for table in tables.values():
        is_sharded = hasattr(table, "ds_id")
        with optional("deepspeed").zero.GatheredParameters(table, modifier_rank=0) if is_sharded else nullcontext():
            table[list(new)] = table[: min(new)].mean(0)


def with_adapter(model: Any, lora: Lora, base: str, new_tokens: Sequence[int]) -> Any:
    peft, rows = optional("peft"), None
    if new_tokens:
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
        ends = ends[: 1 if ends[0].weight is ends[1].weight else 2]
        rows = {name: list(new_tokens) for name, module in model.named_modules() if any(module is end for end in ends)}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
        trainable_token_indices=rows,
    )
    parts = [name for name, _ in model.named_modules()]
    for target in lora.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in parts):
            layers = dict.fromkeys(name.rpartition(".")[2] for name in parts if not name[-1:].isdigit())
            raise InputError(f"model.lora.targets names {quoted(target)}. {suggestion(target, layers, 'layers')}")
    with explained("model.lora", "Check model.lora.targets"):
        model = peft.get_peft_model(model, config)
    model.peft_config["default"].base_model_name_or_path = base
    return model
