"""The optimizers, with all their state allocated up front so that it can be saved, loaded and indexed by row."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from scarabs.core.job import Train
from scarabs.training.engines.muon import Muon
from scarabs.training.engines.shapes import whole_shape


class Lion(torch.optim.Optimizer):
    """Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms", algorithm 2."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate, (direction_beta, memory_beta) = group["lr"], group["betas"]
            for parameter in group["params"]:
                if parameter.grad is not None:
                    average = self.state[parameter]["exp_avg"]
                    direction = average.lerp(parameter.grad, 1 - direction_beta).sign_()
                    parameter.mul_(1 - rate * group["weight_decay"]).sub_(direction, alpha=rate)
                    average.lerp_(parameter.grad, 1 - memory_beta)


class RowWiseAdagrad(torch.optim.Optimizer):
    """Adagrad, in which a table's row has one sum: that of its gradients' mean squares."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    gradient = parameter.grad.add(parameter, alpha=group["weight_decay"])
                    sums, squares = self.state[parameter]["square_sum"], gradient.square()
                    sums.add_(squares if sums.shape == squares.shape else squares.mean(1, keepdim=True))
                    parameter.addcdiv_(gradient, sums.sqrt() + 1e-10, value=-group["lr"])


def moment_names(train: Train) -> list[str]:
    """The optimizer's tensors that have values for each row of their parameter."""
    names = {
        "adamw": ["exp_avg", "exp_avg_sq"],
        "muon": ["exp_avg", "exp_avg_sq"],
        "adagrad": ["sum"],
        "rowwise_adagrad": ["square_sum"],
        "sgd": ["momentum_buffer"] if train.momentum else [],
        "lion": ["exp_avg"],
    }
    return names[train.optimizer]


def new_moments(weight: Tensor, train: Train, is_table: bool) -> dict[str, Tensor]:
    if train.optimizer == "muon" and getattr(weight, "is_hidden", False):
        return {"momentum_buffer": torch.zeros_like(weight)}
    like = weight[:, :1] if is_table and train.optimizer == "rowwise_adagrad" else weight
    return {name: torch.zeros_like(like) for name in moment_names(train)}


def build_optimizer(parameters: list[Tensor], train: Train) -> torch.optim.Optimizer:
    optimizer = empty_optimizer(parameters, train, parameters[0].device)
    allocate_state(optimizer, parameters, train)
    return optimizer


def _is_decayed(parameter: Tensor) -> bool:
    """Biases and the scales of norms are not."""
    return len(whole_shape(parameter)) > 1 and getattr(parameter, "is_decayed", True)


def empty_optimizer(parameters: list[Tensor], train: Train, device: torch.device) -> torch.optim.Optimizer:
    kinds = [(not _is_decayed(parameter), getattr(parameter, "rate_factor", 1.0)) for parameter in parameters]
    groups = [
        {
            "params": [
                parameter for parameter, kind in zip(parameters, kinds, strict=True) if kind == (is_spared, factor)
            ],
            "weight_decay": 0.0 if is_spared else (train.weight_decay or 0.0) / factor,
            "rate_factor": factor,  # which a task may set on the parameters of a new head
        }
        for is_spared, factor in sorted(set(kinds))
    ]
    rate, betas = train.learning_rate or 0.0, train.betas or (0.0, 0.0)
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, rate, betas, fused=True)
    if train.optimizer == "muon":
        return Muon(groups, rate, betas, fused=True)
    if train.optimizer == "adagrad":
        return torch.optim.Adagrad(groups, rate, fused=device.type == "cpu" or None)  # `False` forbids foreach
    if train.optimizer == "rowwise_adagrad":
        return RowWiseAdagrad(groups, rate)
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, rate, train.momentum, fused=True)
    return Lion(groups, rate, betas)


def allocate_state(optimizer: torch.optim.Optimizer, parameters: list[Tensor], train: Train) -> None:
    for parameter in parameters:
        state = optimizer.state[parameter]
        state.update(new_moments(parameter, train, getattr(parameter, "is_table", False)))
        if "exp_avg_sq" in state or train.optimizer == "adagrad":
            state.setdefault("step", torch.zeros((), device=parameter.device if "exp_avg_sq" in state else "cpu"))
