"""The weights of users' own models, which may share tensors without declaring it as transformers asks."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

WEIGHTS_FILE = "model.safetensors"


def _names_by_tensor(model: nn.Module) -> list[list[str]]:
    groups = defaultdict[Any, list[str]](list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        # Under ZeRO-3 a weight has no memory of its own.
        place = (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)
        groups[place].append(name)
    return list(groups.values())


def declare_shared(model: Any) -> None:
    """Tell `save_pretrained` of each tensor with several names, since it refuses those that it does not know."""
    declared, shared = getattr(model, "all_tied_weights_keys", {}), dict[str, str]()
    for names in _names_by_tensor(model):
        source = next((name for name in names if name not in declared), names[0])
        shared |= {name: source for name in names if name != source}
    if shared.keys() - declared.keys() or isinstance(model._tied_weights_keys, list):
        model._tied_weights_keys = shared


def write_weights(model: nn.Module, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
    """Each tensor once. `weights` stand in for those of a model that is spread over its workers."""
    weights = weights or model.state_dict()
    whole = {}
    for name in map(min, _names_by_tensor(model)):
        tensor = weights[name].cpu().contiguous()
        is_a_view = tensor.untyped_storage().nbytes() > tensor.nbytes
        whole[name] = tensor.clone() if is_a_view else tensor
    save_file(whole, folder / WEIGHTS_FILE)


def mismatched_weights(model: nn.Module, folder: Path) -> list[str]:
    """The tensors that only the model or only the folder has, or that differ in their shapes."""
    with safe_open(folder / WEIGHTS_FILE, "pt") as file:
        stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    held = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    missing = [names[0] for names in _names_by_tensor(model) if stored.keys().isdisjoint(names)]
    return missing + [name for name, shape in stored.items() if held.get(name) != shape]


@torch.no_grad()
def read_weights(model: nn.Module, folder: Path) -> None:
    """In place, so that all else stays as the constructor left it: ties, frozen layers and unsaved buffers."""
    with safe_open(folder / WEIGHTS_FILE, "pt") as file:
        model.load_state_dict({name: file.get_tensor(name) for name in file.keys()}, strict=False)  # noqa: SIM118
