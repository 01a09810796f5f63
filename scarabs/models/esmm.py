"""Entire space multi-task model (Ma et al. 2018): P(click and conversion) = P(click) P(conversion | click)."""

import torch
from torch import Tensor

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import LabelTowers


class ESMMConfig(TabularConfig):
    model_type = "scarabs_esmm"


class ESMM(TabularModel):
    config_class = ESMMConfig
    is_funnel = True

    def __init__(self, config: ESMMConfig) -> None:
        super().__init__(config)
        self.towers = LabelTowers(self.targets, lambda: self.mlp(self.flat_size))
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        click, conversion = self.towers([vectors.flatten(1)] * 2).unbind(1)
        # The logit of sigmoid(a) sigmoid(b), in a form that loses nothing near 0 or 1.
        both = click + conversion - torch.stack([torch.zeros_like(click), click, conversion]).logsumexp(0)
        return torch.stack([click, both], dim=1)

    def completed(self, labels: Tensor) -> Tensor:
        """Without a click there is no conversion, so such a row may leave it empty."""
        click, conversion = labels.unbind(1)
        return torch.stack([click, conversion.where(click != 0, 0)], dim=1)
