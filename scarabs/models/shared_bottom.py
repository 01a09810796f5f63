"""Shared bottom (Caruana 1997): common layers, and then a tower for each label."""

from torch import Tensor

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import LabelTowers


class SharedBottomConfig(TabularConfig):
    model_type = "scarabs_shared_bottom"


class SharedBottom(TabularModel):
    config_class = SharedBottomConfig

    def __init__(self, config: SharedBottomConfig) -> None:
        super().__init__(config)
        self.bottom = self.mlp(self.flat_size)
        self.towers = LabelTowers(self.targets, lambda: self.mlp(self.bottom.output_size, config.tower_units))
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        return self.towers([self.bottom(vectors.flatten(1))] * len(self.targets))
