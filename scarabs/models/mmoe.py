"""Multi-gate mixture of experts (Ma et al. 2018): each label mixes the same experts in its own way."""

from torch import Tensor, nn

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import PerLabel, SomeUnits, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Gate, LabelTowers


class MMoESettings(PerLabel):
    hidden_units: SomeUnits = key([200, 100], "The layers of each expert")
    experts: Count = key(4, "Shared by all labels")


ENTRY = Entry("MMoE", "Ma et al. 2018, Multi-gate Mixture-of-Experts", MMoESettings, group="several labels")


class MMoE(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.experts = nn.ModuleList(self.mlp(self.flat_size) for _ in range(config.experts))
        self.gates = nn.ModuleList(Gate(self.flat_size, config.experts) for _ in self.targets)
        self.towers = LabelTowers(self.targets, lambda: self.mlp(config.hidden_units[-1], config.tower_units))
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        outputs = [expert(flat) for expert in self.experts]
        return self.towers([gate(flat, outputs) for gate in self.gates])  # equations 6 to 8
