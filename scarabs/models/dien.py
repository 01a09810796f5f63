"""Deep interest evolution network (Zhou et al. 2019): a GRU finds interests, and a second follows the relevant ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scarabs.core.settings.base import NonNegative
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.needs import a_history
from scarabs.core.zoo.settings import Sequential, key
from scarabs.models.base import TabularConfig
from scarabs.models.sequential import History, SequentialModel


class DIENSettings(Sequential):
    auxiliary_weight: NonNegative = key(1.0, "Of the loss for predicting each next item")


ENTRY = Entry(
    "DIEN", "Zhou et al. 2019, Deep Interest Evolution Network", DIENSettings, check=a_history, group="sequence"
)

_PRIME = 2**31 - 1


class GRU(nn.Module):
    """Equations 1 to 4. With `attention`, which scales the update gate, it is AUGRU (equations 12 and 13)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input, self.state = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width, bias=False)

    def forward(self, items: Tensor, attention: Tensor) -> Tensor:
        """The state after each step. Where `attention` is 0, it stays as it was."""
        state, states = items.new_zeros(items.shape[0], items.shape[2]), []
        for inputs, share in zip(self.input(items).unbind(1), attention[:, :, None].unbind(1), strict=True):
            (update, reset, new), (old_update, old_reset, old) = inputs.chunk(3, 1), self.state(state).chunk(3, 1)
            proposal = torch.addcmul(new, (reset + old_reset).sigmoid(), old).tanh()
            state = torch.addcmul(state, share * (update + old_update).sigmoid(), proposal - state)
            states.append(state)
        return torch.stack(states, dim=1)


class InterestEvolution(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.extractor, self.evolver, self.relevance = GRU(width), GRU(width), nn.Linear(width, width, bias=False)
        self.output_size = width

    def forward(self, history: History) -> tuple[Tensor, Tensor]:
        """The interest at each step, and the final one."""
        interests = self.extractor(history.items, history.present)
        scores = (interests * self.relevance(history.candidate)[:, None]).sum(2)  # equation 8
        attention = scores.masked_fill(~history.present, torch.finfo(scores.dtype).min).softmax(1) * history.present
        return interests, self.evolver(interests, attention)[:, -1]


def next_item_loss(interests: Tensor, history: History, negatives: Tensor) -> Tensor:
    """Each interest should prefer the item that came next to a random one (equation 6), on average over the steps."""
    interests, counted = interests[:, :-1], history.present[:, 1:]
    losses = F.softplus(-(interests * history.items[:, 1:]).sum(2)) + F.softplus((interests * negatives).sum(2))
    return (losses * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True).clamp(min=1)


class DIEN(SequentialModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config, lambda width, length: InterestEvolution(width), "dice")

    def run(self, ids: Tensor, values: Tensor | None, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        others, histories = self.read(ids, values)
        summaries, losses = [others], []
        for reader, history, fields in zip(self.readers, histories, self.histories, strict=True):
            interests, final = reader(history)
            summaries.append(final)
            if with_loss and self.config.auxiliary_weight:
                losses.append(next_item_loss(interests, history, self.negatives(ids, [at for at, _ in fields])))
        own_loss = self.config.auxiliary_weight * torch.stack(losses).sum(0) / len(self.targets) if losses else None
        return self.logit(self.deep(torch.cat(summaries, dim=1))), own_loss

    def negatives(self, ids: Tensor, sequences: list[int]) -> Tensor:
        """An item for each step but the last. A hash of the row draws it, so that no batch or worker changes it."""
        places = torch.arange(ids.shape[1], device=ids.device)
        seed = ((ids.long() + 2) * (places * 7919 + 104_729) % _PRIME).sum(1, keepdim=True)
        rows = []
        for sequence in sequences:
            field = self.config.fields[sequence]
            draws = (seed + places[: field["length"] - 1] + sequence * len(places)) % _PRIME * 48_271 % _PRIME
            start, end = self.embedding.starts[field["tables"][0] :][:2]
            rows.append(start + draws * draws % _PRIME % (end - start))
        return self.embedding.table(torch.stack(rows, dim=2)).flatten(2)
