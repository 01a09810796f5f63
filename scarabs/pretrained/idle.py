"""The entries of `model.config` that a model of transformers takes, but that change nothing in it."""

from collections.abc import Iterator, Mapping
from typing import Any

from scarabs.errors import nearest
from scarabs.pretrained.heads import ANSWERS, SEQ2SEQ, TEXTS
from scarabs.pretrained.sources import Named

_FROM_THE_LABELS = "the model's outputs follow the task and its labels"
_NEVER_READ = {
    **dict.fromkeys(("dtype", "torch_dtype"), "weights are kept in fp32, and train.precision sets that of the passes"),
    **dict.fromkeys(("num_labels", "id2label", "label2id", "problem_type"), _FROM_THE_LABELS),
    **dict.fromkeys(("architectures", "model_type"), "the model's class follows model.name and the task"),
    **dict.fromkeys(("transformers_version", "_name_or_path"), "transformers writes it when the model is saved"),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "return_dict"), "scarabs asks for what it needs"),
    "gradient_checkpointing": "train.gradient_checkpointing decides that",
    "router_aux_loss_coef": "a mixture of experts is trained without its load-balancing loss",
}
# A config holds the settings of all its model's heads.
_OF_ONE_HEAD = {"qa_dropout": ANSWERS, "seq_classif_dropout": TEXTS}


def idle_entries(named: Named, entries: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each with the reason. `Named.config` refuses those that the config has never heard of."""
    own, config = named.config({}), named.config(dict(entries))
    for key, value in entries.items():
        if value == getattr(own, key, None):
            continue
        if reason := _never_read(named, own, key):
            yield key, reason
        elif not _holds(config, key, value) and _is_same_without(named, entries, key, config):
            yield key, f"{config.model_type} discards it under the rest of its config"
        elif isinstance(value, Mapping) and key in own.sub_configs and (inner := getattr(own, key)) is not None:
            known = sorted({*inner.to_dict(), *inner.attribute_map, "rope_theta"})
            for name in [name for name in value if name not in known]:
                close = nearest(name, known)
                yield f"{key}.{name}", f"{key} has no such key" + (f", though it has {close!r}" if close else "")


def _never_read(named: Named, own: Any, key: str) -> str | None:
    if key == "id2label" and named.has_weights and "Classification" in "".join(own.architectures or ()):
        return None  # it says which of the trained outputs belongs to which label
    if key in _OF_ONE_HEAD and named.head != _OF_ONE_HEAD[key]:
        return f"it belongs to a model's head, and this model is {named.head.what}"
    if key == "initializer_range" and named.has_weights and not named.head.is_added:
        return f"all weights come from {named.name}"
    if key == "decoder_start_token_id" and named.head != SEQ2SEQ and not own.is_encoder_decoder:
        return f"{own.model_type} is no encoder-decoder"
    if key == "rope_theta" and not (hasattr(own, "rope_theta") or getattr(own, "rope_parameters", None)):
        return f"{own.model_type} has no rotary positions of its own"
    return _NEVER_READ.get(key)


def _holds(config: Any, key: str, value: Any) -> bool:
    if key == "rope_theta" and getattr(config, "rope_parameters", None):
        return config.rope_parameters.get(key) == value
    return getattr(config, key, None) == value


def _is_same_without(named: Named, entries: Mapping[str, Any], key: str, config: Any) -> bool:
    """A config may keep an entry under another name, or in another form."""
    others = {name: value for name, value in entries.items() if name != key}
    return named.config(others).to_dict() == config.to_dict()
