"""Deep interest network (Zhou et al. 2018): the candidate decides how much each earlier item counts."""

import torch
from torch import Tensor, nn

from scarabs.core.settings.base import Count
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.needs import a_history
from scarabs.core.zoo.settings import Sequential, key
from scarabs.models.base import TabularConfig
from scarabs.models.layers import MLP
from scarabs.models.sequential import History, SequentialModel


class DINSettings(Sequential):
    attention_size: Count = key(36, "The hidden width of the activation unit")


ENTRY = Entry("DIN", "Zhou et al. 2018, Deep Interest Network", DINSettings, check=a_history, group="sequence")


class LocalActivation(nn.Module):
    """The sum of a(e_j, candidate) e_j (equation 3). No softmax: its size tells how strong the interest is."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        # PReLU, since Dice would take its statistics from the padding too.
        self.unit, self.weight = MLP(3 * width, [hidden], activation="prelu"), nn.Linear(hidden, 1)
        self.output_size = width

    def forward(self, history: History) -> Tensor:
        items, candidate = history.items, history.candidate[:, None].expand_as(history.items)
        return (self.weight(self.unit(torch.cat([items, candidate, items * candidate], dim=2))) * items).sum(1)


class DIN(SequentialModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, lambda width, length: LocalActivation(width, config.attention_size), "dice")
