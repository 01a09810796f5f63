"""DSSM (Huang et al. 2013): the cosine of a tower for the user and a tower for the item."""

import torch.nn.functional as F
from torch import Tensor

from scarabs.core.zoo.needs import field_numbers
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Intercept, Total, Tower


class DSSMConfig(TabularConfig):
    model_type = "scarabs_dssm"


class DSSM(TabularModel):
    config_class = DSSMConfig

    def __init__(self, config: DSSMConfig) -> None:
        super().__init__(config)
        self.user_fields = sorted(field_numbers(config.user_features, self.config.fields, "user_features"))
        self.item_fields = [at for at in range(self.fields) if at not in self.user_fields]
        self.user, self.item = (
            Tower(len(fields) * self.width, config.hidden_units, config.dropout, config.batch_norm)
            for fields in (self.user_fields, self.item_fields)
        )
        self.total, self.intercept = Total(config.hidden_units[-1], self.outputs), Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        user = F.normalize(self.user(vectors[:, self.user_fields].flatten(1)).float())
        item = F.normalize(self.item(vectors[:, self.item_fields].flatten(1)).float())
        return self.intercept(self.total(user * item) / self.config.tau)  # equations 5 and 6
