"""Shared bottom (Caruana 1997): common layers, and then a tower for each label."""

from torch import Tensor

from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import PerLabel, Units, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import LabelTowers


class SharedBottomSettings(PerLabel):
    hidden_units: Units = key([400, 400], "The shared layers")

    def ineffective(self) -> dict[str, str]:
        return {} if self.tower_units else super().ineffective()


ENTRY = Entry("SharedBottom", "Caruana 1997, Multitask Learning", SharedBottomSettings, group="several labels")


class SharedBottom(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.bottom = self.mlp(self.flat_size)
        self.towers = LabelTowers(self.targets, lambda: self.mlp(self.bottom.output_size, config.tower_units))
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        return self.towers([self.bottom(vectors.flatten(1))] * len(self.targets))
