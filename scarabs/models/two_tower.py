"""Two towers (Yi et al. 2019): a softmax over the batch's items, corrected for how often each is in a batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scarabs.models.base import TabularConfig
from scarabs.models.towers import Side, TowerModel


class TwoTowerConfig(TabularConfig):
    model_type = "scarabs_two_tower"


class TwoTower(TowerModel):
    config_class = TwoTowerConfig
    scores_whole_batch = True

    def __init__(self, config: TwoTowerConfig) -> None:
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
