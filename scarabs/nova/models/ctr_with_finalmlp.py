"""0.1.2's FinalMLP: `finalmlp` without a ReLU at the end of each stream."""

from typing import Any

from pydantic import Field

from scarabs.core.settings.base import Count, Names
from scarabs.core.zoo.settings import SomeUnits, Units
from scarabs.models.base import TabularModel
from scarabs.models.finalmlp import FinalMLP
from scarabs.nova.config import MlpKeys, NovaConfig, must_divide
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer, layers, mlp


class FinalMlpKeys(MlpKeys):
    embedding_dim: Count = 8
    mlp1_hidden_units: SomeUnits = Field([64, 64, 64])
    mlp2_hidden_units: SomeUnits = Field([64, 64, 64])
    use_fs: bool = True
    fs_hidden_units: Units = Field([64])
    fs1_context: Names = Field([])
    fs2_context: Names = Field([])
    num_heads: Count = 1


class CtrWithFinalMLPConfig(NovaConfig):
    model_type = "CtrWithFinalMLP"
    settings = FinalMlpKeys


class CtrWithFinalMLP(NovaModel):
    config_class = CtrWithFinalMLPConfig

    def build(self, keys: FinalMlpKeys) -> TabularModel:
        for name in ("mlp1_hidden_units", "mlp2_hidden_units"):
            must_divide(keys.num_heads, f"the last of {name}", getattr(keys, name)[-1])
        self.field_numbers("fs1_context")
        self.field_numbers("fs2_context")
        gates = {
            "gate_units": keys.fs_hidden_units,
            "first_context": keys.fs1_context,
            "second_context": keys.fs2_context,
        }
        net = self.network(
            FinalMLP,
            embedding_size=keys.embedding_dim,
            hidden_units=keys.mlp1_hidden_units,
            second_units=keys.mlp2_hidden_units,
            heads=keys.num_heads,
            **gates if keys.use_fs else {"gate_units": None},
        )
        for stream, units in (net.first, keys.mlp1_hidden_units), (net.second, keys.mlp2_hidden_units):
            delattr(stream, f"relu{len(units) - 1}")
        return net

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | mlp("mlp1", net.first) | mlp("mlp2", net.second)
        for at, gate in enumerate(net.gates, start=1):
            found |= mlp(f"fs_module.fs{at}_gate", gate.network.hidden) | layer(
                f"fs_module.fs{at}_out", gate.network.out
            )
            found |= {} if gate.learnt is None else {f"fs_module.fs{at}_ctx_bias": gate.learnt}
        found |= layers("fusion_module.", w_x=net.fusion.first, w_y=net.fusion.second)
        return found | {"fusion_module.w_xy": net.fusion.weight.view(-1, 1)}
