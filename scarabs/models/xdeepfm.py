"""xDeepFM (Lian et al. 2018): first-order weights, a compressed interaction network and a deep network."""

import torch
from torch import Tensor

from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp, SomeUnits, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import CIN, Logit


class XDeepFMSettings(Mlp):
    cin_units: SomeUnits = key([16, 16], "The feature maps of each CIN layer")
    cin_bias: bool = key(False, "Give each feature map a bias")


ENTRY = Entry("XDeepFM", "Lian et al. 2018, xDeepFM", XDeepFMSettings)


class XDeepFM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, first_order=True)
        self.cin = CIN(self.fields, config.cin_units, config.cin_bias)
        self.deep = self.mlp(self.flat_size)
        self.logit = Logit(self.cin.output_size + self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        embeddings, first_order = self.with_first_order(vectors)
        joined = torch.cat([self.cin(embeddings), self.deep(embeddings.flatten(1))], dim=1)
        return first_order + self.logit(joined)  # equation 15
