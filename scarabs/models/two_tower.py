"""Two towers (Yi et al. 2019): a softmax over the batch's items, corrected for how often each is in a batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scarabs.core.settings.base import Positive
from scarabs.core.zoo.entry import TOWERS, Entry
from scarabs.core.zoo.settings import Retrieval, key
from scarabs.models.base import TabularConfig
from scarabs.models.towers import Side, TowerModel


class TwoTowerSettings(Retrieval):
    tau: Positive = key(0.2, "The temperature, which divides the cosine")
    popularity_correction: bool = key(True, "Subtract the log of each item's share of the rows, in the loss")


ENTRY = Entry(
    "TwoTower",
    "Yi et al. 2019, Sampling-Bias-Corrected Neural Modeling",
    TwoTowerSettings,
    group="retrieval",
    pace=TOWERS,
)


class TwoTower(TowerModel):
    scores_whole_batch = True

    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.post_init()

    def row_losses(self, users: Side, items: Side, own: Tensor, **batch: Any) -> Tensor:
        """`numbers` tells the rows' items apart, and `log_shares` holds the log of their shares of all rows."""
        numbers = batch["numbers"]
        logits = (self.vectors("user", users.take(own)) / self.config.tau @ self.vectors("item", items).T).float()
        if self.config.popularity_correction:
            logits = logits - batch["log_shares"]  # equation 3
        # A row's own item, met again in another row, is no negative.
        is_copy = (numbers[own, None] == numbers).scatter_(1, own[:, None], False)
        return F.cross_entropy(logits.masked_fill(is_copy, -torch.inf), own, reduction="none")
