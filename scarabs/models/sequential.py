"""What the models of behaviour sequences share: a summary of each history replaces its pooled vector."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scarabs.core.zoo.needs import history_fields
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Logit


class History(NamedTuple):
    """Oldest first, with the padding after it. Sequences that line up are joined step by step."""

    items: Tensor  # (batch, length, width), zero at padding
    present: Tensor  # (batch, length)
    candidate: Tensor  # (batch, width)


class SequentialModel(TabularModel):
    def __init__(self, config: TabularConfig, reader: Callable[[int, int], nn.Module], activation: str) -> None:
        """`reader(width, length)` builds the module that turns a `History` into a vector of its `output_size`."""
        super().__init__(config)
        self.histories = history_fields(config.histories, self.config.fields)
        read = {sequence for history in self.histories for sequence, _ in history}
        self.other_fields = [at for at in range(self.fields) if at not in read]
        readers = [reader(len(own) * self.width, self.config.fields[own[0][0]]["length"]) for own in self.histories]
        self.readers = nn.ModuleList(readers)
        size = len(self.other_fields) * self.width + sum(reader.output_size for reader in readers)  # type: ignore[misc]
        self.deep = self.mlp(size, activation=activation)
        self.logit = Logit(self.deep.output_size, self.outputs)
        self.post_init()

    def read(self, ids: Tensor, values: Tensor | None) -> tuple[Tensor, list[History]]:
        """The other fields, joined; and the histories."""
        vectors, histories = self.embedding(ids, values), []
        for history in self.histories:
            rows = torch.stack([self.embedding.rows_of(ids, sequence) for sequence, _ in history], dim=2)
            items = (self.embedding.table(rows) * (rows > 0)[..., None]).flatten(2)
            candidate = vectors[:, [candidate for _, candidate in history]].flatten(1)
            histories.append(History(items, (rows > 0).any(2), candidate))
        return vectors[:, self.other_fields].flatten(1), histories

    def run(self, ids: Tensor, values: Tensor | None, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        others, histories = self.read(ids, values)
        summaries = [reader(history) for reader, history in zip(self.readers, histories, strict=True)]
        return self.logit(self.deep(torch.cat([others, *summaries], dim=1))), None
