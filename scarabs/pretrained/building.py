"""A model for training or for use: loaded or drawn, with any new tokens, any new outputs and any adapter."""

import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from scarabs.core.console import warn
from scarabs.core.errors import InputError, listed, optional, quoted, suggestion
from scarabs.core.job import Lora
from scarabs.core.machine import memory_at_hand
from scarabs.core.node_copies import keeping_copies
from scarabs.core.storage import Place
from scarabs.models.loading import with_cloned_weights
from scarabs.models.tensor_files import StoredTensors
from scarabs.pretrained.frozen import (
    Frozen,
    add_update,
    as_draft,
    compact,
    expand,
    is_drafted,
    matrices_as_stored,
    token_table,
)
from scarabs.pretrained.heads import CAUSAL, HEADS, MASKED, Head
from scarabs.pretrained.libraries import import_peft
from scarabs.pretrained.multimodal import freeze_all_but_text, is_multimodal, text_layers
from scarabs.pretrained.named import ADAPTER_FILE, ADAPTER_WEIGHTS, GENERATION_FILE, Named, explained
from scarabs.pretrained.outputs import added_parts, with_outputs
from scarabs.pretrained.tying import is_target, tied_layers, token_layers, untie, untie_for_adapter
from scarabs.training.model_folder import optimizer_files


def _keys(config: Any, trusted: bool) -> dict[str, Any]:
    keys = {"dtype": torch.float32, "trust_remote_code": trusted}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return keys | {"attn_implementation": "eager"}  # SDPA would silently leave out the cap
    return keys


def drawn(named: Named, overrides: dict[str, Any]) -> Any:
    config = named.config(overrides)
    with explained("a model with this model.config", "Correct it"):
        model = named.head.auto_class.from_config(config, **_keys(config, named.trusted))
    if named.head == CAUSAL:
        freeze_all_but_text(model)
    return model


@keeping_copies()
def loaded(
    named: Named,
    overrides: dict[str, Any],
    is_verified: bool = False,
    text_only: bool = False,
    frozen: Frozen | None = None,
) -> Any:
    """With any adapter folded in. `text_only` leaves out the other parts of a multimodal model.

    It is in fp32 and can be trained, unless `frozen` says how to store it, as in `Frozen(torch.bfloat16)`.
    """
    if not is_verified:
        named.verify()
    if frozen:
        return compact(drafted(named, overrides, text_only, frozen), frozen.dtype).requires_grad_(False).eval()
    if named.has_quantized_base():
        return expand(drafted(named, overrides, text_only, Frozen()))
    return _assembled(named, overrides, text_only, None)


@keeping_copies()
def drafted(named: Named, overrides: dict[str, Any], text_only: bool, frozen: Frozen) -> Any:
    """A verified model as a draft, for `compact` or `expand` to finish."""
    return _assembled(named, overrides, text_only, frozen)


def _assembled(named: Named, overrides: dict[str, Any], text_only: bool, frozen: Frozen | None) -> Any:
    is_adapter = named.has_weights and named.adapted()
    own_head = HEADS.get(named.record().get("head", ""), named.head) if is_adapter else named.head
    if own_head != named.head and (own_head == CAUSAL or MASKED in (own_head, named.head)):
        model = _under_another_head(named, own_head, overrides, frozen)
    elif is_adapter:
        model = _merged(with_stored_adapter(beneath(named, overrides, text_only, frozen), named, is_trainable=False))
    else:
        model = _from_files(named, overrides, text_only, frozen)
    if named.head == CAUSAL:
        freeze_all_but_text(model)
    return model


def _under_another_head(adapter: Named, own_head: Head, overrides: dict[str, Any], frozen: Frozen | None) -> Any:
    """An adapter finds its layers by names that depend on the head. So it is folded in under its own."""
    base = adapter.adapted()
    assert base
    model = _assembled(base, adapter.over_base(overrides), False, frozen)
    adapted = _assembled(replace(adapter, head=own_head), overrides, False, frozen)
    make_room(model, adapted.config.vocab_size)
    for name, part in adapted.base_model.named_children():
        if getattr(model.base_model, name, None) is not None:  # a pooler comes with some heads only
            setattr(model.base_model, name, part)
    model.tie_weights()
    return model


def storage_for_use(named: Named) -> Frozen | None:
    """fp32 is fastest, since a compact matrix is expanded for every token. Both give the same scores."""
    if named.head == CAUSAL and named.has_quantized_base():
        return Frozen()
    room = memory_at_hand()
    if torch.cuda.is_available():
        room = min(room, torch.cuda.get_device_properties().total_memory)
    # fp32 doubles a file in half precision, and loading it and running it take as much again.
    return Frozen() if 4 * named.bytes_of_weights() > room else None


def loaded_for_use(named: Named, frozen: Frozen | None = None) -> Any:
    """A finished model whose folder has been verified."""
    model = loaded(named, {}, is_verified=True, frozen=frozen or storage_for_use(named))
    if named.head == CAUSAL and named.record().get("format_version") == 1:
        # A model stored in that format answers greedily, whatever settings it took over from its base.
        model.generation_config = GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
    return model


def unfreeze_trained(model: Any, checkpoint: Place) -> None:
    """A whole model goes on training every weight that its optimizer has a state for."""
    if isinstance(model, PreTrainedModel) and is_multimodal(model.config):
        trained = {key.rpartition("/")[0] for key in StoredTensors(optimizer_files(checkpoint)).names}
        for name, parameter in model.named_parameters():
            parameter.requires_grad |= name in trained


def _from_files(named: Named, overrides: dict[str, Any], text_only: bool, frozen: Frozen | None) -> Any:
    config = named.config(overrides)
    whole = None if text_only and named.head.fits(config) else named.multimodal_class(config)
    reading = matrices_as_stored() if frozen else nullcontext()
    with named.located(with_weights=True) as location, explained(f"the model {named.name}"), reading:
        model, report = (whole or named.head.auto_class).from_pretrained(
            location,
            config=config,
            revision=named.revision,
            use_safetensors=True,
            output_loading_info=True,
            **_keys(config, named.trusted),
        )
        if named.head == CAUSAL and not text_only:
            _carry_unused(model, replace(named, name=location).shards(), () if overrides else report["unexpected_keys"])
    is_finished = named.record().get("head") == named.head.auto_name
    spared = tuple(f"{name}." for name in added_parts(model)) if named.head.is_added and not is_finished else ()
    if named.head == MASKED and not named.head.was_saved_with(config):  # sentence encoders come without one
        spared = tuple(f"{name}." for name, part in model.named_children() if part is not model.base_model)
        model.has_new_head = any(key.startswith(spared) for key in report["missing_keys"])
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(spared)):
        raise InputError(f"{named.name} lacks the weights {listed(missing, 3)}. Check model.config, or copy it again.")
    if unused := sorted(report["unexpected_keys"]) if overrides and not named.head.is_added else []:
        warn(f"With this model.config, the weights {listed(unused, 3)} of {named.name} are left out.")
    if is_deepspeed_zero3_enabled():
        # On saving, transformers would also undo the renamings that it never made, and so garble Qwen3.5's names.
        model._weight_conversions = [one for one in getattr(model, "_weight_conversions", None) or () if one.was_used()]
    if frozen:
        return as_draft(model, added_parts(model) if named.head.is_added else (), frozen.quantize)
    return model if is_deepspeed_zero3_enabled() else with_cloned_weights(model)


def _carry_unused(model: Any, files: Iterable[Place], unexpected: Collection[str]) -> None:
    """Have weights that the class does not load saved again with the model, since inference engines use them.

    Qwen3.5's layers for multi-token prediction are such. `unexpected` is what transformers reported, which leaves out
    those that the class is known to pass over.
    """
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
        model.register_state_dict_post_hook(partial(_add_to_state, unused))


def _add_to_state(
    unused: dict[str, torch.Tensor], model: Any, state: dict[str, torch.Tensor], prefix: str, _: Any
) -> None:
    state.update({prefix + key: tensor for key, tensor in unused.items()})


def beneath(adapter: Named, overrides: dict[str, Any], text_only: bool = False, frozen: Frozen | None = None) -> Any:
    """The model that a stored adapter was trained on: its base, with what its job changed in that.

    With `frozen`, it is a draft.
    """
    base, record = adapter.adapted(), adapter.record()
    assert base and adapter.folder
    settings = (adapter.folder / ADAPTER_FILE).read_json()
    text_only = text_only or _is_for_text_only(adapter, settings)
    if frozen:
        frozen = replace(frozen, quantize=frozen.quantize or adapter.quantizes_its_base())
        model = drafted(base, adapter.over_base(overrides), text_only, frozen)
    else:
        model = loaded(base, adapter.over_base(overrides), is_verified=True, text_only=text_only)
    model = with_outputs(model, record.get("outputs", {}))
    if record.get("new_tokens"):
        add_rows(model, record["new_tokens"])
    if adapter.has_tokenizer:
        make_room(model, len(adapter.tokenizer()))
    trains_rows = bool(settings.get("trainable_token_indices"))
    if frozen:
        expand_changed_layers(model, settings.get("target_modules"), trains_rows, settings.get("modules_to_save"))
    if record:  # another program's adapter may rely on the tie
        untie_for_adapter(model, settings["target_modules"], trains_rows)
    if adapter.head == CAUSAL and adapter.file(GENERATION_FILE):
        with adapter.located() as location, explained(f"{GENERATION_FILE} of {adapter.name}"):
            model.generation_config = GenerationConfig.from_pretrained(location)
    return model


def expand_changed_layers(
    model: Any, targets: Collection[str] | None, trains_rows: bool, whole: Collection[str] | None = None
) -> None:
    """Those of a draft whose weights peft copies or merges in their own type, which must therefore be fp32."""
    for name, layer in model.named_modules():
        if name.endswith(tuple(whole or ())):
            expand(layer)
    if token_table(model) is not None:
        for name, layer in token_layers(model).items():
            if trains_rows or is_target(name, targets):
                expand(layer)


def _is_for_text_only(adapter: Named, settings: dict[str, Any]) -> bool:
    """Whether it is for the part of a multimodal base that `AutoModelForCausalLM` loads, under other names."""
    if settings.get("auto_mapping") or not adapter.multimodal_class(adapter.config({})):
        return False
    with (
        adapter.located(with_weights=True) as location,
        explained(f"the adapter {adapter.name}"),
        safe_open(f"{location}/{ADAPTER_WEIGHTS}", "pt") as weights,
    ):
        return not any(".language_model." in key or ".text_model." in key for key in weights.keys())  # noqa: SIM118


def with_stored_adapter(model: Any, adapter: Named, is_trainable: bool) -> Any:
    with adapter.located(with_weights=True) as location, explained(f"the adapter {adapter.name}"):
        return import_peft().PeftModel.from_pretrained(model, location, is_trainable=is_trainable)


def name_base(adapted: Any, location: str, revision: str | None) -> None:
    """In adapter_config.json, where peft looks for it."""
    settings = adapted.peft_config["default"]
    settings.base_model_name_or_path, settings.revision = location, revision


def _merged(adapted: Any) -> Any:
    model, tuners = adapted.get_base_model(), import_peft().tuners
    tied = set(tied_layers(model).values())
    for name, layer in reversed(list(model.named_modules())):  # inner adapters first
        if not isinstance(layer, tuners.tuners_utils.BaseTunerLayer):
            continue
        if layer.get_base_layer() not in tied and _moved_to_draft(layer):
            model.set_submodule(name, layer.get_base_layer())
        else:
            expand(layer.get_base_layer())
    inner = {layer.get_base_layer() for layer in model.modules() if isinstance(layer, tuners.lora.LoraLayer)}
    if inner.intersection(tied_layers(model).values()):
        untie(model)
    model = adapted.merge_and_unload().requires_grad_(True)
    vars(model).pop("peft_config", None)
    return model


def _moved_to_draft(layer: Any) -> bool:
    """Notes a plain adapter with a draft's matrix, which so stays as it is. peft must merge any other."""
    lora = import_peft().tuners.lora
    if type(layer) not in (lora.Linear, lora.ParamWrapper) or layer.lora_variant or layer.lora_bias["default"]:
        return False
    matrix = layer.get_param() if type(layer) is lora.ParamWrapper else layer.get_base_layer().weight
    if not is_drafted(matrix) or (type(layer) is lora.ParamWrapper and matrix.ndim < 3):
        return False
    up, down = layer.lora_B["default"].weight, layer.lora_A["default"].weight
    if matrix.ndim == 3:  # of experts
        with patch.object(layer, "get_param", lambda: up):  # peft would round the factors to the matrix's type
            up, down, _ = layer.get_delta_factors("default")
    add_update(matrix, up * layer.scaling["default"], down)
    return True


def accept_generation_config(model: Any) -> None:
    """transformers saves settings that it finds odd, such as a temperature without sampling, only as it read them."""
    if getattr(model, "generation_config", None):
        with tempfile.TemporaryDirectory() as folder, explained("the model's generation settings"):
            model.generation_config.to_json_file(f"{folder}/{GENERATION_FILE}")
            model.generation_config = GenerationConfig.from_pretrained(folder)


def make_room(model: Any, tokens: int) -> None:
    if tokens > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(tokens, mean_resizing=False)


@torch.no_grad()
def add_rows(model: Any, new: Sequence[int]) -> None:
    """Each starts as the mean of the old rows, which leaves the other tokens' odds as they were (Hewitt 2021)."""
    for end in token_layers(model).values():
        expand(end)
    make_room(model, max(new) + 1)
    tables = {id(table): table for end in token_layers(model).values() for table in end.parameters()}
    for table in tables.values():
        is_sharded = hasattr(table, "ds_id")
        with optional("deepspeed").zero.GatheredParameters(table, modifier_rank=0) if is_sharded else nullcontext():
            table[list(new)] = table[: min(new)].mean(0)


def _adapted_layers(model: Any, whole: Sequence[str]) -> list[str]:
    """Every linear layer of the base, or for want of those every convolution."""
    kept = tuple(f"{name}." for name in whole)
    layers = {name: layer for name, layer in model.named_modules() if not f"{name}.".startswith(kept)}
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear) or _is_transposed(layer)]
    return linear or [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1]


def _routers(model: Any) -> list[str]:
    """Linear layers of a mixture of experts that return their choice of experts, to which no update can be added."""
    layers = model.named_modules()
    return [name for name, layer in layers if isinstance(layer, nn.Linear) and "Router" in type(layer).__name__]


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layer


def check_targets(model: Any, head: Head, lora: Lora) -> None:
    parts = list(text_layers(model) if head == CAUSAL else dict(model.named_modules()))
    for target in lora.targets or ():
        if not any(is_target(name, [target]) for name in parts):
            layers = dict.fromkeys(name.rpartition(".")[2] for name in parts if not name[-1:].isdigit())
            where = ", which is not in the model's text part" if is_multimodal(model.config) else ""
            hint = suggestion(target, layers, "layers")
            raise InputError(f"model.lora.targets names {quoted(target)}{where}. {hint}")


def _targets(model: Any, head: Head, lora: Lora, whole: Sequence[str]) -> list[str] | str:
    if head == CAUSAL and is_multimodal(model.config):  # by their full names, since a vision tower has a q_proj too
        layers, ends = text_layers(model), token_layers(model)
        if lora.targets:
            return [name for name in layers if is_target(name, lora.targets)]
        return [name for name in _adapted_layers(model, ()) if name in layers and name not in ends]
    if head == MASKED and not lora.targets:  # other tasks will take the encoder alone
        return [name for name in _adapted_layers(model, ()) if name.startswith(f"{model.base_model_prefix}.")]
    return lora.targets or (_adapted_layers(model, whole) if head.is_added else "all-linear")


def _trained_rows(model: Any, lora: Lora, tokens: Sequence[int]) -> dict[str, list[int]] | None:
    """By layer. One that has an adapter learns the rows through that, and peft lets a tied head follow by itself."""
    ends = token_layers(model) if tokens else {}
    names = list(ends)[:1] if tied_layers(model) else list(ends)
    return {name: list(tokens) for name in names if not is_target(name, lora.targets)} or None


def with_adapter(model: Any, head: Head, lora: Lora, new_tokens: Sequence[int]) -> Any:
    """The model has been through `check_targets` and `untie_for_adapter`."""
    peft = import_peft()
    whole = added_parts(model) if head.is_added else []
    config = peft.LoraConfig(
        # Without a task, peft notes the model's class, and its auto classes then load a multimodal base whole.
        task_type=None if head == CAUSAL and is_multimodal(model.config) else head.peft_type,
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, head, lora, whole),
        exclude_modules=_routers(model) or None,
        modules_to_save=whole or None,
        fan_in_fan_out=any(map(_is_transposed, model.modules())),
        trainable_token_indices=_trained_rows(model, lora, new_tokens),
    )
    with explained("model.lora", "Check model.lora.targets"):
        return peft.get_peft_model(model, config)
