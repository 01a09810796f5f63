"""AutoInt (Song et al. 2019): self-attention among the fields. With a deep network beside it, AutoInt+."""

from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Attentive, key
from scarabs.models.attentive import AttentiveModel, InteractingLayer
from scarabs.models.base import TabularConfig
from scarabs.models.layers import SelfAttention


class AutoIntSettings(Attentive):
    layer_norm: bool = key(False, "Before each attention layer's ReLU")
    residual: bool = key(True, "Add a linear map of its input to each attention layer")


ENTRY = Entry("AutoInt", "Song et al. 2019, AutoInt", AutoIntSettings)


class AutoInt(AttentiveModel):
    def __init__(self, config: TabularConfig) -> None:
        def layer(size: int) -> InteractingLayer:
            attention = SelfAttention(size, config.attention_size, config.heads, config.scale)
            return InteractingLayer(attention, config.layer_norm, config.residual)

        super().__init__(config, layer)
        self.post_init()
