"""The entries of `model.config` that a model of transformers takes, but that change nothing in it."""

import inspect
import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from scarabs.core.errors import nearest
from scarabs.pretrained.heads import ANSWERS, CAUSAL, ENCODER, SEQ2SEQ, TEXTS
from scarabs.pretrained.named import Named

_FROM_THE_LABELS = "the model's outputs follow the task and its labels"
_NEVER_READ = {
    **dict.fromkeys(("dtype", "torch_dtype"), "train.precision and model.quantize set the types of passes and weights"),
    **dict.fromkeys(("num_labels", "id2label", "label2id", "problem_type"), _FROM_THE_LABELS),
    **dict.fromkeys(("architectures", "model_type"), "the model's class follows model.name and the task"),
    **dict.fromkeys(("transformers_version", "_name_or_path"), "transformers writes it when the model is saved"),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "return_dict"), "scarabs asks for what it needs"),
    "gradient_checkpointing": "train.gradient_checkpointing decides that",
    "pretraining_tp": "it only records how the model was first trained",
    "use_cache": "training needs no cache, and generation always has one",
}
_BALANCE_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")
_AUXILIARY_TERMS = (*_BALANCE_COEFFICIENTS, "router_z_loss_coef", "output_router_logits")
# Beside a model's own files, these modules of transformers read its config.
_SHARED_MODULES = (
    *("configuration_utils", "modeling_utils", "modeling_layers", "modeling_rope_utils", "masking_utils"),
    *("cache_utils", "pytorch_utils", "backbone_utils", "generation.utils", "generation.configuration_utils"),
)
# A config holds the settings of all its model's heads.
_OF_ONE_HEAD = {"qa_dropout": ANSWERS, "seq_classif_dropout": TEXTS}


def idle_entries(named: Named, entries: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each with the reason. `Named.config` refuses those that the config has never heard of."""
    own, config = named.config({}), named.config(dict(entries))
    for key, value in entries.items():
        if value == getattr(own, key, None):
            continue
        if reason := _never_read(named, own, key) or _idle_in_the_loss(named, own, entries, key):
            yield key, reason
        elif _is_discarded(named, entries, key, config):
            yield key, f"{config.model_type} discards it under the rest of its config"
        elif isinstance(value, Mapping) and (known := _inner_keys(own, key)):
            for name in [name for name in value if name not in known]:
                close = nearest(name, sorted(known))
                yield f"{key}.{name}", f"{key} has no such key" + (f", though it has {close!r}" if close else "")
            if key in own.sub_configs:
                yield from _idle_in_part(named, getattr(own, key), key, value)


def _idle_in_part(named: Named, own: Any, part: str, entries: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Of a config within the config, such as `text_config`."""
    for key, value in entries.items():
        if value == getattr(own, key, None):
            continue
        if reason := _NEVER_READ.get(key) or _idle_in_the_loss(named, own, entries, key):
            yield f"{part}.{key}", reason


def _idle_in_the_loss(named: Named, own: Any, entries: Mapping[str, Any], key: str) -> str | None:
    """To turn an auxiliary term off is never refused."""
    if key not in _AUXILIARY_TERMS or not entries[key]:
        return None
    if named.head != CAUSAL:
        return "only pretrain, sft and dpo add a model's auxiliary terms to their loss"
    if (source := _model_source(own)) and "aux_loss" not in source:
        return f"transformers gives {own.model_type} no load-balancing loss"
    if entries.get("output_router_logits") is False:
        return "model.config.output_router_logits=false turns the load-balancing loss off"
    coefficients = [entries.get(name, getattr(own, name)) for name in _BALANCE_COEFFICIENTS if hasattr(own, name)]
    return "the load-balancing loss has a coefficient of 0" if coefficients == [0] else None


def _inner_keys(own: Any, key: str) -> set[str]:
    """Of an entry that is a mapping. Empty where any key may do."""
    from transformers.modeling_rope_utils import RopeParameters

    inner = getattr(own, key, None)
    if key == "rope_parameters":
        of_the_model = [*(inner or ()), *own.ignore_keys_at_rope_validation, *(getattr(own, "layer_types", None) or ())]
        return {*RopeParameters.__annotations__, "type", *of_the_model}
    if key in own.sub_configs and inner is not None:
        return {*inner.to_dict(), *inner.attribute_map, "rope_theta"}
    return set()


def _never_read(named: Named, own: Any, key: str) -> str | None:
    if key == "id2label" and named.has_weights and "Classification" in "".join(own.architectures or ()):
        return None  # it says which of the trained outputs belongs to which label
    if key in _OF_ONE_HEAD and named.head != _OF_ONE_HEAD[key]:
        return f"it belongs to a model's head, and this model is {named.head.what}"
    if key == "classifier_dropout" and named.head == ENCODER and not own.is_encoder_decoder:
        return "it belongs to a model's head, and this job uses the encoder alone"
    if key == "tie_word_embeddings" and named.head.is_added and not own.is_encoder_decoder:
        return "this job's model predicts no tokens"
    if key == "pad_token_id" and named.head == TEXTS:
        return "it follows the tokenizer"
    if key == "initializer_range" and named.has_weights and not named.head.is_added:
        return f"all weights come from {named.name}"
    if key == "decoder_start_token_id" and named.head != SEQ2SEQ and not own.is_encoder_decoder:
        return f"{own.model_type} is no encoder-decoder"
    if key == "rope_theta" and not (hasattr(own, "rope_theta") or getattr(own, "rope_parameters", None)):
        return f"{own.model_type} has no rotary positions of its own"
    if key not in _NEVER_READ and _is_left_over(own, key):
        return f"it stands in the model's config.json, but {own.model_type} does not read it"
    if key not in _NEVER_READ and key not in _AUXILIARY_TERMS and _is_only_declared(own, key):
        return f"transformers declares it for {own.model_type}, but does not read it"
    return _NEVER_READ.get(key)


def _model_source(own: Any) -> str | None:
    """The code of the config's model, if that is transformers' own."""
    module = type(own).__module__.replace(".configuration_", ".modeling_")
    is_known = module.startswith("transformers.models.") and find_spec(module) is not None
    return inspect.getsource(import_module(module)) if is_known else None


def _is_only_declared(own: Any, key: str) -> bool:
    """Such as the `router_jitter_noise` that a config took over from the family that it was copied from."""
    is_read_by_scarabs = key == "image_size" or key.endswith("_token_id")
    if is_read_by_scarabs or key in own.sub_configs or not (of_the_model := _model_source(own)):
        return False
    modules = [type(own).__module__, *(f"transformers.{name}" for name in _SHARED_MODULES)]
    sources = [of_the_model, *(inspect.getsource(import_module(name)) for name in modules)]
    stored = own.attribute_map.get(key, key)
    names = {stored, *(alias for alias, name in own.attribute_map.items() if name == stored)}
    return not any(re.search(rf'[."]{re.escape(name)}\b', source) for name in names for source in sources)


def _is_left_over(own: Any, key: str) -> bool:
    """A config.json keeps whatever the release that wrote it had, such as BERT's `position_embedding_type`."""
    kind = type(own)
    is_declared = key in inspect.signature(kind.__init__).parameters or key in own.attribute_map or hasattr(kind, key)
    if is_declared or key not in own.to_dict() or not kind.__module__.startswith("transformers.models."):
        return False
    modules = (kind.__module__, kind.__module__.replace(".configuration_", ".modeling_"))
    return not any(re.search(rf'[."]{re.escape(key)}\b', inspect.getsource(import_module(name))) for name in modules)


def _is_discarded(named: Named, entries: Mapping[str, Any], key: str, config: Any) -> bool:
    value = entries[key]
    if key == "rope_theta" and (rope := getattr(config, "rope_parameters", None)):
        of_layer_types = [part for part in rope.values() if isinstance(part, Mapping)]
        return all(part.get(key) != value for part in of_layer_types or [rope])
    if value is None or getattr(config, key, None) == value:  # `None` asks the config to derive it
        return False
    # A config may keep an entry under another name, or in another form.
    others = {name: other for name, other in entries.items() if name != key}
    return named.config(others).to_dict() == config.to_dict()
