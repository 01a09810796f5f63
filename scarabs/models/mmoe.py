"""Multi-gate mixture of experts (Ma et al. 2018): each label mixes the same experts in its own way."""

from torch import Tensor, nn

from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Gate, LabelTowers


class MMoEConfig(TabularConfig):
    model_type = "scarabs_mmoe"


class MMoE(TabularModel):
    config_class = MMoEConfig

    def __init__(self, config: MMoEConfig) -> None:
        super().__init__(config)
        self.experts = nn.ModuleList(self.mlp(self.flat_size) for _ in range(config.experts))
        self.gates = nn.ModuleList(Gate(self.flat_size, config.experts) for _ in self.targets)
        self.towers = LabelTowers(self.targets, lambda: self.mlp(config.hidden_units[-1], config.tower_units))
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        outputs = [expert(flat) for expert in self.experts]
        return self.towers([gate(flat, outputs) for gate in self.gates])  # equations 6 to 8
