"""Giving a model the outputs that a job's labels call for."""

from typing import Any

import torch
from torch import nn

from scarabs.core.errors import InputError
from scarabs.models.extractor import SpanExtractor
from scarabs.pretrained.heads import kept_rows


def added_parts(model: Any) -> list[str]:
    """The modules that a task puts on top of a base, which may never have had a pooler either."""
    base = model.base_model
    parts = [name for name, part in model.named_children() if base not in (model, part) and list(part.parameters())]
    pooler: Any = getattr(base, "pooler", None)
    return parts + [name for name, part in model.named_modules() if part is pooler and list(part.parameters())]


def last_layer(model: Any) -> tuple[str, nn.Linear]:
    found = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    found = [(name, layer) for name, layer in found if layer.out_features == model.config.num_labels]
    if not found:
        raise InputError(f"{type(model).__name__} has no linear layer with an output for each label. Name another.")
    return found[-1]


def keep_in_full_precision(layer: nn.Linear) -> None:
    """bf16 has three digits, which is too few for a score such as a year."""

    def again(layer: nn.Module, inputs: tuple[torch.Tensor, ...], _: torch.Tensor) -> torch.Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            return layer.forward(inputs[0].float())

    layer.register_forward_hook(again)


@torch.no_grad()
def rescale_output(model: Any, factor: float, offset: float) -> None:
    layer = last_layer(model)[1]
    layer.weight.mul_(factor)
    if layer.bias is not None:
        layer.bias.mul_(factor).add_(offset)


@torch.no_grad()
def with_outputs(model: Any, outputs: dict[str, Any]) -> Any:
    """`outputs` holds keys of the config. With `names`, the last layer gets a row for each, and keeps those it has.

    `rows` says which those are, where their names do not.
    """
    if "predicates" in outputs:
        return SpanExtractor.around(model, **outputs)
    config, names = model.config, outputs.get("names")
    if names:
        known = kept_rows(names, config.id2label)
        if "rows" in outputs:
            known = dict(zip(names, outputs["rows"], strict=True))
        places = [last_layer(model)[0]]
        if hasattr(model, "cls_classifier") and "cls_classifier" not in places:  # DeiT has two
            places.append("cls_classifier")
        for place in places:
            old = model.get_submodule(place)
            new = nn.Linear(old.in_features, len(names), bias=old.bias is not None)
            for fresh, trained in zip(new.parameters(), old.parameters(), strict=True):
                fresh.normal_(0, 0.02 * (fresh.ndim - 1))
                for row, name in enumerate(names):
                    fresh[row] = trained[known[name]] if name in known else fresh[row]
            model.set_submodule(place, new)
        config.id2label, config.label2id = dict(enumerate(names)), {name: row for row, name in enumerate(names)}
        model.num_labels = len(names)
    config.update({key: value for key, value in outputs.items() if key not in ("names", "rows")})
    return model
