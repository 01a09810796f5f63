"""Adaptive factorisation network (Cheng et al. 2020): the power of each field in a product is learnt."""

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import HIDDEN_LAYER_KEYS, Mlp, Units, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import BatchNorm, Layer, Logit


class AFNSettings(Mlp):
    log_neurons: Count = key(64, "The number of cross features to learn")
    afn_units: Units = key([400], "The hidden layers above them")
    ensemble: bool = key(True, "Add a deep network with embeddings of its own (AFN+)")

    def ineffective(self) -> dict[str, str]:
        reasons = {}
        if not self.ensemble:
            reasons["hidden_units"] = "model.config.ensemble is false, so the only hidden layers are those of afn_units"
        has_deep_layers = self.ensemble and self.hidden_units
        if not self.afn_units and not has_deep_layers:
            reason = "it applies to hidden layers, and model.config.afn_units is empty"
            reasons |= dict.fromkeys(HIDDEN_LAYER_KEYS, reason)
        return reasons


ENTRY = Entry("AFN", "Cheng et al. 2020, Adaptive Factorization Network", AFNSettings)


class LogarithmicLayer(nn.Module):
    """exp(sum of w_ij ln |e_i|), with batch norm after the logarithm and the exponential: (batch, neurons, width)."""

    def __init__(self, fields: int, neurons: int) -> None:
        super().__init__()
        self.powers = nn.Linear(fields, neurons, bias=False)
        self.log_norm, self.exp_norm = BatchNorm(fields), BatchNorm(neurons)

    def forward(self, vectors: Tensor) -> Tensor:
        with torch.autocast(vectors.device.type, enabled=False):  # the exponential magnifies any rounding
            logarithms = self.log_norm(vectors.abs().clamp(min=1e-5).log())
            return self.exp_norm(self.powers(logarithms.mT).mT.contiguous().exp())


class Ensemble(Layer):
    """w_1 a + w_2 b. The paper's bias lies in the two logits."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2, outputs))

    def reset(self) -> None:
        initialization.constant_(self.weight, 0.5)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.weight[0] * first + self.weight[1] * second


class AFN(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, (2 if config.ensemble else 1) * config.embedding_size)
        self.logarithmic = LogarithmicLayer(self.fields, config.log_neurons)
        self.hidden = self.mlp(config.log_neurons * config.embedding_size, config.afn_units)
        self.deep = self.mlp(self.fields * config.embedding_size) if config.ensemble else None
        self.logit = Logit(self.hidden.output_size, self.outputs)
        if self.deep is not None:
            self.deep_logit = Logit(self.deep.output_size, self.outputs)
            self.ensemble = Ensemble(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        own, *others = vectors.split(self.config.embedding_size, dim=2)
        logits = self.logit(self.hidden(self.logarithmic(own).flatten(1)))
        if self.deep is None:
            return logits
        return self.ensemble(logits, self.deep_logit(self.deep(others[0].flatten(1))))
