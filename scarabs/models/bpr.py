"""Bayesian personalised ranking (Rendle et al. 2009): a chosen item should outscore one drawn at random."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from scarabs.models.base import TabularConfig
from scarabs.models.towers import Side, TowerModel


class BPRConfig(TabularConfig):
    model_type = "scarabs_bpr"


class BPR(TowerModel):
    config_class = BPRConfig
    is_cosine = False

    def __init__(self, config: BPRConfig) -> None:
        super().__init__(config)
        if self.towers:  # it would add the same to all of a user's scores
            self.towers["item"].out.bias = None  # type: ignore[union-attr]
        self.post_init()

    def row_losses(self, users: Side, items: Side, own: Tensor, **batch: Any) -> Tensor:
        """`negative_ids` and `negative_values` hold the drawn items of each row in `own`, one row's after another's."""
        user, chosen = self.vectors("user", users.take(own)), self.vectors("item", items.take(own))
        drawn = self.vectors("item", Side(batch["negative_ids"], batch.get("negative_values")))
        margins = (user[:, None] * (chosen[:, None] - drawn.unflatten(0, (len(own), -1)))).sum(2)
        return -F.logsigmoid(margins).mean(1)
