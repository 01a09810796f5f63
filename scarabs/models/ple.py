"""Progressive layered extraction (Tang et al. 2020): shared experts and those of each label, in several levels."""

from collections.abc import Callable
from itertools import chain

from torch import Tensor, nn

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import PerLabel, SomeUnits, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Gate, LabelTowers


class PLESettings(PerLabel):
    hidden_units: SomeUnits = key([200, 100], "The layers of each expert")
    experts: Count = key(2, "Shared by all labels, in each level")
    own_experts: Count = key(1, "Of each label, in each level")
    levels: Count = key(2, "One level gives CGC")


ENTRY = Entry("PLE", "Tang et al. 2020, Progressive Layered Extraction", PLESettings, group="several labels")


class Extraction(nn.Module):
    """A label's gate mixes its own experts with the shared ones. Below the last level, a shared gate mixes them all."""

    def __init__(
        self, size: int, expert: Callable[[int], nn.Module], labels: int, own: int, shared: int, continues: bool
    ) -> None:
        super().__init__()
        self.groups = [nn.ModuleList(expert(size) for _ in range(count)) for count in [*[own] * labels, shared]]
        self.experts = nn.ModuleList(self.groups)
        self.gates = nn.ModuleList(Gate(size, own + shared) for _ in range(labels))
        self.shared_gate = Gate(size, labels * own + shared) if continues else None

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        """`inputs` holds each label's, and then the shared one."""
        *own, shared = ([expert(input) for expert in group] for group, input in zip(self.groups, inputs, strict=True))
        mixed = [gate(input, outputs + shared) for gate, input, outputs in zip(self.gates, inputs, own, strict=False)]
        if self.shared_gate is not None:
            mixed.append(self.shared_gate(inputs[-1], [*chain(*own), *shared]))
        return mixed


class PLE(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        sizes = [self.flat_size, *[config.hidden_units[-1]] * (config.levels - 1)]
        self.levels = nn.ModuleList(
            Extraction(size, self.mlp, len(self.targets), config.own_experts, config.experts, at < len(sizes))
            for at, size in enumerate(sizes, start=1)
        )
        self.towers = LabelTowers(self.targets, lambda: self.mlp(config.hidden_units[-1], config.tower_units))
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        inputs = [vectors.flatten(1)] * (len(self.targets) + 1)
        for level in self.levels:
            inputs = level(inputs)
        return self.towers(inputs)
