"""A feed-forward network over the joined embeddings (Covington et al. 2016)."""

import torch
from torch import Tensor

from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp, Units, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import FieldMLP, Logit


class DNNSettings(Mlp):
    field_units: Units = key([], "The layers of a network for each field, before the fields are joined")

    def ineffective(self) -> dict[str, str]:
        return {} if self.field_units else super().ineffective()


ENTRY = Entry("DNN", "Covington et al. 2016, Deep Neural Networks for YouTube Recommendations", DNNSettings)
# In a smaller batch, one product over all fields is faster than sorting out their distinct ids.
DISTINCT_FROM_ROWS = 512


class DNN(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.per_field = FieldMLP(self.fields, self.width, config.field_units, config.dropout, config.batch_norm)
        self.deep = self.mlp(self.per_field.output_size)
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        return self.logit(self.deep(self.per_field(vectors) if self.config.field_units else vectors.flatten(1)))

    def run(self, ids: Tensor, values: Tensor | None, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        if not self._gains_by_distinct_ids(ids):
            return super().run(ids, values, with_loss)
        first, *others = self.deep
        hidden = self.per_field.into_linear(first, self.embedding, ids, values)
        for layer in others:
            hidden = layer(hidden)
        return self.logit(hidden), None

    def _gains_by_distinct_ids(self, ids: Tensor) -> bool:
        config = self.config
        if not (config.field_units and config.hidden_units) or torch.compiler.is_compiling():
            return False
        is_noisy = config.batch_norm or (self.training and config.dropout)
        return not is_noisy and ids.is_cpu and len(ids) >= DISTINCT_FROM_ROWS
