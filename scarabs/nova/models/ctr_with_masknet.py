"""0.1.2's MaskNet: `masknet` with masks that read the embeddings after their norm."""

from typing import Any, Literal

from pydantic import Field
from torch import Tensor, nn

from scarabs.core.settings.base import Count, Positive, Rate
from scarabs.core.zoo.settings import SomeUnits
from scarabs.models.base import TabularModel
from scarabs.models.masknet import MaskNet
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer, layers, mlp


class MaskNetKeys(Keys):
    embedding_dim: Count = 8
    dropout_rates: Rate = 0.5
    dnn_hidden_units: SomeUnits = Field([64, 64, 64])
    model_mode: Literal["SerialMaskNet", "ParallelMaskNet"] = "SerialMaskNet"
    parallel_num_blocks: Count = 1
    parallel_block_dim: Count = 64
    reduction_ratio: Positive = 1.0
    layernorm: bool = True


class NormedMasks(MaskNet):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.first_norm, self.norm = self.norm, nn.Identity()
        for block in () if config.embedding_norm else self.blocks:  # one key governs both kinds of norm
            block.norm = nn.Identity()

    def score(self, vectors: Tensor) -> Tensor:
        return super().score(self.first_norm(vectors))


class CtrWithMaskNetConfig(NovaConfig):
    model_type = "CtrWithMaskNet"
    settings = MaskNetKeys


class CtrWithMaskNet(NovaModel):
    config_class = CtrWithMaskNetConfig
    penalises_all = True

    def build(self, keys: MaskNetKeys) -> TabularModel:
        return self.network(
            NormedMasks,
            embedding_size=keys.embedding_dim,
            hidden_units=keys.dnn_hidden_units,
            dropout=keys.dropout_rates,
            structure="serial" if keys.model_mode == "SerialMaskNet" else "parallel",
            blocks=keys.parallel_num_blocks,
            block_size=keys.parallel_block_dim,
            reduction_ratio=keys.reduction_ratio,
            embedding_norm=keys.layernorm,
        )

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | mlp("mask_net.dnn", net.deep) | layer("out", net.logit)
        for key, by_field in net.first_norm.state_dict().items():
            found |= {f"emb_norm.{at}.{key}": own for at, own in enumerate(by_field)}
        for at, block in enumerate(net.blocks):
            name = f"mask_net.mask_blocks.{at}"
            found |= layer(f"{name}.mask_layer.0", block.mask.hidden.linear0) | layer(
                f"{name}.mask_layer.2", block.mask.out
            )
            found |= layers(f"{name}.hidden_layer.", Linear=block.linear, LayerNorm=block.norm)
        return found
