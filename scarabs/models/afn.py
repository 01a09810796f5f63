"""Adaptive factorisation network (Cheng et al. 2020): the power of each field in a product is learnt."""

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import BatchNorm, Layer, Logit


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


class AFNConfig(TabularConfig):
    model_type = "scarabs_afn"


class AFN(TabularModel):
    config_class = AFNConfig

    def __init__(self, config: AFNConfig) -> None:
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
