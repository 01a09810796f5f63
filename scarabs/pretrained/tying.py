"""Adapters on embeddings that share their weight with the head.

Each of the two layers gets an update of its own. Folded into the shared weight, both updates would act on both layers.
"""

from collections.abc import Collection
from typing import Any

from torch import nn


def token_layers(model: Any) -> dict[str, Any]:
    """The embeddings and any head, which have a row for each token, by name."""
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    names = {layer: name for name, layer in model.named_modules()}
    return {names[end]: end for end in ends}


def is_target(name: str, targets: Collection[str] | None) -> bool:
    """By peft's rule."""
    return any(f".{name}".endswith(f".{target}") for target in targets or ())


def says_tied(config: Any) -> bool:
    return any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))


def tied_layers(model: Any) -> dict[str, Any]:
    """Those that share the weight of the token embeddings, by name. Empty if no two do."""
    if not says_tied(model.config) or model.get_output_embeddings() is None:
        return {}
    shared = model.get_input_embeddings().weight
    layers = {name: layer for name, layer in model.named_modules() if layer._parameters.get("weight") is shared}
    return layers if len(layers) > 1 else {}


def untie(model: Any) -> None:
    """Give each layer a copy of the weight. The model computes what it did."""
    for layer in list(tied_layers(model).values())[1:]:
        layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
    for part in model.modules():
        if hasattr(part, "all_tied_weights_keys"):
            part.all_tied_weights_keys = {}
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False


def untie_for_adapter(model: Any, targets: Collection[str] | None, trains_rows: bool) -> None:
    """Where an adapter is to change the tied layers apart. peft's own merge is then right too."""
    tied = tied_layers(model)
    if any(hasattr(layer.weight, "ds_id") for layer in tied.values()):
        return  # ZeRO-3 has spread the weight over the workers. It is untied when the adapter is folded in.
    # peft trains a token's row in both layers only if the outermost config says that they are tied.
    is_unnoticed = trains_rows and not getattr(model.config, "tie_word_embeddings", False)
    if tied and (is_unnoticed or any(is_target(name, targets) for name in tied)):
        untie(model)
