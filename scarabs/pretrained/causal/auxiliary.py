"""The terms that a causal model of transformers adds to its loss: load balancing for a mixture of experts, and z-loss.

Each has the value that transformers gives when the whole batch is one forward pass and its padding is masked, however
the batch is in fact divided among passes and workers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scarabs.core.errors import InputError
from scarabs.training.world import World


@dataclass(frozen=True)
class Coefficients:
    balance: float = 0.0
    z_loss: float = 0.0
    top_k: int = 0  # experts for each token

    def __bool__(self) -> bool:
        return bool(self.balance or self.z_loss)


def _routing(router_logits: tuple[Tensor, ...], is_token: Tensor, top_k: int) -> Tensor:
    """(2, experts): how often each expert was chosen, and the sum of its probabilities, over all layers and tokens."""
    counted, layers = is_token.reshape(-1, 1), []
    for logits in router_logits:
        probabilities = logits.reshape(len(counted), -1).float().softmax(1)
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1.0)
        layers.append(torch.stack([(chosen * counted).sum(0), (probabilities * counted).sum(0)]))
    return torch.stack(layers).sum(0)


def _balance_loss(choices: Tensor, probabilities: Tensor, top_k: int) -> Tensor:
    """Fedus et al. 2022, equation 4. It is linear in `probabilities`, so each pass can bring its own part of them."""
    rows = choices.sum() / top_k
    return len(choices) * (choices / rows * probabilities / rows).sum()


def _balance_coefficient(config: Any) -> float:
    holders = {
        "router_aux_loss_coef": config,
        "aux_loss_coef": config,  # JetMoE
        "moe_loss_weight": getattr(config, "ffn_config", None),  # DBRX
    }
    return next((getattr(holder, key) for key, holder in holders.items() if hasattr(holder, key)), None) or 0.0


@torch.no_grad()
def coefficients_of(model: Any, stated: Mapping[str, Any]) -> Coefficients:
    """`stated` is the job's `model.config`. The load-balancing formula is checked against the model's own.

    Published configs have `output_router_logits` off, for generation's sake. So, as in TRL, the coefficient decides.
    """
    config = model.config.get_text_config()
    balance, z_loss = _balance_coefficient(config), getattr(config, "z_loss_coefficient", None) or 0.0
    is_off = any(part.get("output_router_logits") is False for part in (stated, stated.get("text_config", {})))
    has_experts = any("expert" in name or "router" in name for name, _ in model.named_parameters())
    if is_off or not balance or not has_experts:
        return Coefficients(z_loss=z_loss)
    tokens = torch.arange(3, 8, device=model.device)[None]
    output = model(input_ids=tokens, use_cache=False, output_router_logits=True)
    if not isinstance(getattr(output, "aux_loss", None), Tensor):  # such as Llama 4, whose config has a coefficient
        return Coefficients(z_loss=z_loss)
    top_k = getattr(model, "num_experts_per_tok", None) or config.num_experts_per_tok
    choices, probabilities = _routing(output.router_logits, torch.ones_like(tokens), top_k)
    if not torch.isclose(_balance_loss(choices, probabilities, top_k), output.aux_loss.float(), rtol=1e-3):
        raise InputError(
            f"{config.model_type} has a load-balancing loss of its own kind, which cannot be divided among forward "
            "passes. To train without it, set model.config.output_router_logits=false."
        )
    return Coefficients(balance, z_loss, top_k)


class BatchTerms:
    """The auxiliary terms of one step, of which each forward pass takes its share.

    A pass's gradient depends on how often the whole batch chose each expert. So all passes but a worker's first are
    counted beforehand, and the first adds its own choices and those of the other workers.
    """

    def __init__(self, coefficients: Coefficients, tokens: int, world: World) -> None:
        self.coefficients, self.tokens, self.world = coefficients, tokens, world
        self._counted: list[Tensor] = []
        self._whole: Tensor | None = None  # the routing of the whole batch

    def count(self, is_token: Tensor, output: Any) -> Tensor:
        self._counted.append(_routing(output.router_logits, is_token, self.coefficients.top_k))
        return self._counted[-1]

    def share(self, is_token: Tensor, output: Any) -> Tensor:
        """All workers reach their first call of this together."""
        balance, z_loss, top_k = self.coefficients.balance, self.coefficients.z_loss, self.coefficients.top_k
        share = torch.zeros((), device=is_token.device)
        if balance:
            routing = _routing(output.router_logits, is_token, top_k)
            if self._whole is None:
                self._whole = self.world.add(torch.stack([routing.detach(), *self._counted]).sum(0))
            share = share + balance * _balance_loss(self._whole[0], routing[1], top_k)
        if z_loss:
            normalisers = output.logits.float().logsumexp(-1)
            share = share + z_loss * (normalisers.square() * is_token).sum() / self.tokens
        return share

    def metrics(self) -> dict[str, float | None]:
        """Without its coefficient, as transformers reports it."""
        if self._whole is None:
            return {}
        return {"aux_loss": float(_balance_loss(self._whole[0], self._whole[1], self.coefficients.top_k))}
