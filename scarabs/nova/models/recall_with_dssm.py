"""0.1.2's two towers with the BPR loss. From flat rows, a positive's negative is the item of the next row."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor

from scarabs.nova.config import NovaConfig
from scarabs.nova.models.base import CtrModelOutput, Scored
from scarabs.nova.models.ctr_with_dssm import DssmKeys, TowerModel
from scarabs.nova.models.names import Weights


class BprKeys(DssmKeys):
    label_name: str | None = None

    @model_validator(mode="after")
    def _one_label(self) -> Self:
        name = self.label_name or self.label_names[0]
        vars(self).update(label_name=name, label_names=[name])  # an assignment would be validated again
        return self


class RecallWithDSSMConfig(NovaConfig):
    model_type = "RecallWithDSSM"
    settings = BprKeys


class RecallWithDSSM(TowerModel):
    config_class = RecallWithDSSMConfig
    repeats_last_layer = True
    row_buffers: ClassVar[Mapping[str, str]] = {"item_tower_embs": "iid"}

    def __init__(self, config: NovaConfig) -> None:
        super().__init__(config)
        self.slot = self.id_slot("iid")
        self.register_buffer("item_tower_embs", torch.zeros(self.encoder.tables["iid"], self.keys.item_tower_units[-1]))

    def weights(self, net: Any) -> Weights:
        return super().weights(net) | {"item_tower_embs": self.item_tower_embs}

    def get_item_matrix(self) -> Tensor:
        """Each item's vector when training last saw it."""
        return self.item_tower_embs

    def _remember(self, ids: Tensor, items: Tensor) -> Tensor:
        if self.training:
            self.item_tower_embs[ids.flatten().long()] = items.detach()
        return items

    def scored(self, ids: Tensor, values: Tensor | None, labels: Tensor | None) -> Scored:
        vectors = self.net.embedding(ids, values)
        user, item = self.net.side(0, vectors), self._remember(ids[:, self.slot], self.net.side(1, vectors))
        logits = (user * item).sum(1, keepdim=True)
        if labels is None:
            return Scored(logits, None)
        losses = F.softplus((user * item.roll(-1, 0)).sum(1, keepdim=True) - logits)
        return Scored(logits, (losses * labels).sum() / labels.sum().clamp(min=1))

    def forward(self, batch: Mapping[str, Tensor] | None = None, /, **tokens: Any) -> Any:
        """Also takes `uids`, `pos_iids` and `neg_iids`, each a dict of one side's tensors, and gives their loss."""
        if not isinstance(tokens.get("uids"), Mapping):
            return super().forward(batch, **tokens)
        user = self.get_user_embedding(**tokens["uids"])
        liked, other = (
            self._remember(tokens[key]["iid"], self.get_item_embedding(**tokens[key]))
            for key in ("pos_iids", "neg_iids")
        )
        return CtrModelOutput(loss=F.softplus((user * (other - liked)).sum(1)).mean() + self.penalty())
