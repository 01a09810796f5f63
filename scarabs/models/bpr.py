"""Bayesian personalised ranking (Rendle et al. 2009): a chosen item should outscore one drawn at random."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import TOWERS, Entry
from scarabs.core.zoo.settings import Retrieval, key
from scarabs.models.base import TabularConfig
from scarabs.models.towers import Side, TowerModel


class BPRSettings(Retrieval):
    negatives: Count = key(4, "The items drawn from the catalogue for each row")


ENTRY = Entry("BPR", "Rendle et al. 2009, Bayesian Personalized Ranking", BPRSettings, group="retrieval", pace=TOWERS)


class BPR(TowerModel):
    is_cosine = False

    def __init__(self, config: TabularConfig) -> None:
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
