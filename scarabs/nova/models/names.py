"""The names that 0.1.2 gave its weights. Each stands for a view of a network's own tensor, to save and to load."""

from torch import Tensor, nn

Weights = dict[str, Tensor]


def layer(name: str, module: nn.Module | None) -> Weights:
    return {} if module is None else {f"{name}.{key}": tensor for key, tensor in module.state_dict().items()}


def layers(prefix: str, **modules: nn.Module | None) -> Weights:
    return {key: tensor for name, module in modules.items() for key, tensor in layer(prefix + name, module).items()}


def mlp(name: str, module: nn.Module | None) -> Weights:
    found: Weights = {}
    for own, child in () if module is None else module.named_children():
        kind = own.rstrip("0123456789")
        found |= layer(f"{name}.hidden_layers.{own[len(kind) :]}.{'_bn' if kind == 'norm' else '_linear'}", child)
    return found


def merged(parts: list[Weights]) -> Weights:
    return {name: tensor for part in parts for name, tensor in part.items()}
