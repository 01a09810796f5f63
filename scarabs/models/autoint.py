"""AutoInt (Song et al. 2019): self-attention among the fields. With a deep network beside it, AutoInt+."""

from scarabs.models.attentive import AttentiveModel, InteractingLayer
from scarabs.models.base import TabularConfig
from scarabs.models.layers import SelfAttention


class AutoIntConfig(TabularConfig):
    model_type = "scarabs_autoint"


class AutoInt(AttentiveModel):
    config_class = AutoIntConfig

    def __init__(self, config: AutoIntConfig) -> None:
        def layer(size: int) -> InteractingLayer:
            attention = SelfAttention(size, config.attention_size, config.heads, config.scale)
            return InteractingLayer(attention, config.layer_norm)

        super().__init__(config, layer)
