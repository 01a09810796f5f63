"""Adapters on the model of a user's own task, whether `model.lora` adds them or the task's `build` does."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.job import Lora
from scarabs.models.custom.weights import write_weights
from scarabs.pretrained.libraries import import_peft
from scarabs.pretrained.named import explained


class Adapted(nn.Module):
    """A model with an adapter, saved whole: nothing says that `build` gives the same frozen weights a second time."""

    def __init__(self, adapted: nn.Module) -> None:
        super().__init__()
        self.adapted: Any = adapted

    def forward(self, *arguments: Any, **keys: Any) -> Any:
        return self.adapted(*arguments, **keys)

    def __getattr__(self, name: str) -> Any:
        # By `peft_config`, an engine knows a model whose frozen weights it need not gather.
        if name in ("adapted", "peft_config"):
            return super().__getattr__(name)
        return getattr(self.adapted, name)

    def save_pretrained(self, folder: Path, state_dict: dict[str, Tensor] | None = None) -> None:
        """The adapter is also written on its own, for peft."""
        write_weights(self, folder, state_dict)
        if isinstance(self.adapted, import_peft().PeftModel):
            inner = {name.removeprefix("adapted."): tensor for name, tensor in (state_dict or {}).items()}
            self.adapted.save_pretrained(folder, state_dict=inner or None, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # peft's blank form


def with_own_adapter(model: nn.Module, lora: Lora | None, task: str) -> nn.Module:
    """The model that `build` gave, ready for training and saving."""
    has_adapter = any(hasattr(part, "peft_config") for part in model.modules())
    if lora and has_adapter:
        raise InputError(f"The method build of {task} adds an adapter itself. Remove model.lora, or that adapter.")
    if lora:
        return Adapted(_with_lora(model, lora))
    return Adapted(model) if hasattr(model, "peft_config") else model


def _with_lora(model: nn.Module, lora: Lora) -> nn.Module:
    peft, new = import_peft(), _new_parameters(model)
    layers = dict(model.named_modules())
    targets = _named_layers(layers, lora.targets) if lora.targets else _default_layers(model, new)
    new -= {parameter for name in targets for parameter in layers[name].parameters()}
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules="|".join(map(re.escape, targets)),  # a list would match any name that ends the same
        modules_to_save=_whole_layers(layers, new) or None,
        fan_in_fan_out=any(isinstance(layers[name], Conv1D) for name in targets),
    )
    copied = {parameter for name in config.modules_to_save or () for parameter in layers[name].parameters()}
    with explained("model.lora", "Check model.lora.targets"):
        adapted = peft.get_peft_model(model, config)
    for parameter in new - copied:
        parameter.requires_grad_(True)
    return adapted


def _new_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those around a model of transformers, such as a head, which have no trained weights to adapt."""
    bases = [part for part in model.modules() if isinstance(part, PreTrainedModel) and part is not model]
    if not bases:
        return set()
    if isinstance(model, PreTrainedModel) and (predicts_tokens := model.get_output_embeddings()):
        bases.append(predicts_tokens)
    trained = {parameter for base in bases for parameter in base.parameters()}
    return {parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in trained}


def _whole_layers(layers: dict[str, nn.Module], new: set[nn.Parameter]) -> list[str]:
    """Those that peft can keep in the adapter's file. It finds them by the ends of their names."""
    found: list[str] = []
    for name, layer in layers.items():
        is_new = list(layer.parameters(recurse=False)) and new.issuperset(layer.parameters())
        is_ambiguous = any(other.endswith(f".{name}") for other in layers)
        is_inside = any(name.startswith(f"{outer}.") for outer in found)
        if is_new and not (is_ambiguous or is_inside or isinstance(layer, nn.ParameterList | nn.ParameterDict)):
            found.append(name)
    return found


def _is_called(name: str, layers: dict[str, nn.Module]) -> bool:
    """torch's attention reads the weight of its `out_proj` and never calls it, so an adapter there would do nothing."""
    return not isinstance(layers[name.rpartition(".")[0]], nn.MultiheadAttention)


def _default_layers(model: nn.Module, new: set[nn.Parameter]) -> list[str]:
    """Every linear layer with trained weights, or for want of those every convolution."""
    layers = dict(model.named_modules())
    heads = [part.get_output_embeddings() for part in layers.values() if isinstance(part, PreTrainedModel)]
    for kinds in (nn.Linear, Conv1D), (nn.Conv1d, nn.Conv2d):
        found = [
            name
            for name, layer in layers.items()
            if name and isinstance(layer, kinds) and layer not in heads and layer.weight not in new
            if getattr(layer, "groups", 1) == 1 and _is_called(name, layers)
        ]
        if found:
            return found
    raise InputError("The model has no linear layer or convolution inside it. Name others with model.lora.targets.")


def _named_layers(layers: dict[str, nn.Module], targets: list[str]) -> list[str]:
    found = []
    for target in targets:
        matching = [name for name in layers if f".{name}".endswith(f".{target}")]
        if not matching:
            hint = suggestion(target, dict.fromkeys(name.rpartition(".")[2] for name in layers if name), "layers")
            raise InputError(f"model.lora.targets names {quoted(target)}. {hint}")
        if unused := [name for name in matching if not _is_called(name, layers)]:
            attention = unused[0].rpartition(".")[0]
            raise InputError(f"model.lora.targets names {quoted(target)}, which torch never calls. Name {attention!r}.")
        found += matching
    return found
