"""Entire space multi-task model (Ma et al. 2018): P(click and conversion) = P(click) P(conversion | click)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from scarabs.core.errors import InputError
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.needs import Fields
from scarabs.core.zoo.settings import Mlp
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import LabelTowers


def check_labels(name: str, config: Mapping[str, Any], fields: Fields, heads: Fields) -> None:
    if [head["kind"] for head in heads] != ["binary", "binary"]:
        raise InputError(
            f"{name} needs two binary labels, of which the second can only follow the first, as in "
            "data.labels=[click, purchase]. For other labels, use mmoe or ple."
        )


ENTRY = Entry(
    "ESMM",
    "Ma et al. 2018, Entire Space Multi-Task Model",
    Mlp,
    check=check_labels,
    group="several labels",
    is_funnel=True,
)


class ESMM(TabularModel):
    is_funnel = ENTRY.is_funnel

    def __init__(self, config: TabularConfig) -> None:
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
        return torch.stack([click, conversion.masked_fill((click == 0) & conversion.isnan(), 0)], dim=1)
