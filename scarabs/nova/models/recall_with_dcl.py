"""0.1.2's two towers with the loss of RecDCL (Zhang et al. 2024), which takes every row for a positive pair."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from scarabs.core.settings.base import Count, NonNegative, Rate
from scarabs.models.layers import BatchNorm
from scarabs.models.recdcl import redundancy
from scarabs.nova.config import NovaConfig
from scarabs.nova.models.base import Scored
from scarabs.nova.models.ctr_with_dssm import DssmKeys, TowerModel
from scarabs.nova.models.names import Weights, layer


class DclKeys(DssmKeys):
    all_bt_coeff: NonNegative = 1.0
    bt_coeff: NonNegative = 0.01
    poly_coeff: NonNegative = 0.2
    a: float = 1.0
    polyc: float = 1e-7
    degree: Count = 4
    mom_coeff: NonNegative = 5.0
    momentum: Rate = 0.1


class RecallWithDCLConfig(NovaConfig):
    model_type = "RecallWithDCL"
    settings = DclKeys


class RecallWithDCL(TowerModel):
    config_class = RecallWithDCLConfig
    is_flat, was_penalised = True, False
    row_buffers: ClassVar[Mapping[str, str]] = {"u_target_his": "uid", "i_target_his": "iid"}

    def __init__(self, config: NovaConfig) -> None:
        super().__init__(config)
        width = self.keys.item_tower_units[-1]
        self.slots = {name: self.id_slot(table) for name, table in self.row_buffers.items()}
        self.bn = BatchNorm(width, affine=False)
        for name, table in self.row_buffers.items():
            self.register_buffer(name, torch.randn(self.encoder.tables[table], width))

    def weights(self, net: Any) -> Weights:
        return super().weights(net) | layer("bn", self.bn) | {name: self.get_buffer(name) for name in self.row_buffers}

    def scored(self, ids: Tensor, values: Tensor | None, labels: Tensor | None) -> Scored:
        vectors = self.net.embedding(ids, values)
        user, item = self.net.side(0, vectors), self.net.side(1, vectors)
        logits = F.cosine_similarity(user, item)[:, None]
        if labels is None and not self.training:
            return Scored(logits, None)
        with torch.autocast(ids.device.type, enabled=False):
            user_target, item_target = map(self._target, self.row_buffers, (ids, ids), (user, item))
            agreement = (F.cosine_similarity(user, item_target) + F.cosine_similarity(item, user_target)).mean() / 2
            return Scored(logits, self._feature_loss(user, item) - self.keys.mom_coeff * agreement)

    @torch.no_grad()
    def _target(self, name: str, ids: Tensor, vectors: Tensor) -> Tensor:
        """A running mean of each user's or item's vectors."""
        history, rows = self.get_buffer(name), ids[:, self.slots[name]].long()
        target = vectors.lerp(history[rows], self.keys.momentum)
        if self.training:
            history[rows] = target
        return target

    def _feature_loss(self, user: Tensor, item: Tensor) -> Tensor:
        """Barlow Twins between the two sides, and a polynomial kernel within each."""
        keys, user, item = self.keys, self.bn(F.normalize(user)), self.bn(F.normalize(item))
        twins = redundancy(user, item, keys.bt_coeff)
        kernels = torch.stack([(keys.a * side.T @ side + keys.polyc) ** keys.degree for side in (user, item)])
        return keys.all_bt_coeff * twins + keys.poly_coeff * kernels.mean((1, 2)).log().mean()
