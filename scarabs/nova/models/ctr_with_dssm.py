"""0.1.2's two towers, which meet in a plain dot product."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor, nn

from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count, Names
from scarabs.core.zoo.settings import SomeUnits
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Tower
from scarabs.nova.config import MlpKeys, NovaConfig
from scarabs.nova.models.base import Network, NovaModel
from scarabs.nova.models.names import Weights, layers, mlp


class DssmKeys(MlpKeys):
    embedding_size: Count = 8
    user_features: Names = Field([])
    user_tower_units: SomeUnits = Field([64, 64, 64])
    item_tower_units: SomeUnits = Field([64, 64, 64])


class TwoTowers(Network):
    def __init__(self, config: TabularConfig, user_fields: list[int], units: list[list[int]]) -> None:
        super().__init__(config)
        self.sides = [user_fields, [at for at in range(self.fields) if at not in user_fields]]
        self.towers = nn.ModuleList(
            Tower(len(side) * self.width, own, config.dropout, config.batch_norm)
            for side, own in zip(self.sides, units, strict=True)
        )
        self.post_init()

    def side(self, number: int, vectors: Tensor) -> Tensor:
        """0 is the user, and 1 the item."""
        return self.towers[number](vectors[:, self.sides[number]].flatten(1)).float()

    def score(self, vectors: Tensor) -> Tensor:
        return (self.side(0, vectors) * self.side(1, vectors)).sum(1, keepdim=True)


class TowerModel(NovaModel):
    repeats_last_layer: ClassVar[bool] = False

    def build(self, keys: DssmKeys) -> TabularModel:
        users, units = self.field_numbers("user_features"), [keys.user_tower_units, keys.item_tower_units]
        if not 0 < len(users) < len(self.encoder.columns):
            raise InputError("Each tower needs a feature. List the user's in user_features, and leave the item's out.")
        if units[0][-1] != units[1][-1]:
            raise InputError("user_tower_units and item_tower_units must end in the same width. Change one.")
        units = [own + own[-1:] * self.repeats_last_layer for own in units]
        return self.network(TwoTowers, users, units, embedding_size=keys.embedding_size)

    def weights(self, net: Any) -> Weights:
        user, item = net.towers
        hidden = mlp("user_tower_layer", user.hidden) | mlp("item_tower_layer", item.hidden)
        return self.embeddings() | hidden | layers("out_", user=user.out, item=item.out)

    def _side(self, number: int, tokens: Mapping[str, Tensor]) -> Tensor:
        return self.net.side(number, self.net.embedding(*self.inputs(tokens, self.net.sides[number])))

    def get_user_embedding(self, /, **tokens: Tensor) -> Tensor:
        return self._side(0, tokens)

    def get_item_embedding(self, /, **tokens: Tensor) -> Tensor:
        return self._side(1, tokens)

    def id_slot(self, name: str) -> int:
        """Where the id of the feature `uid` or `iid` stands among a row's ids."""
        for at, column in enumerate(self.encoder.columns):
            if column.name == column.table == name and column.length == 1:
                return self.net.embedding.slots[at]
        raise InputError(f"{type(self).__name__} needs a feature named {name!r}, of length 1 and with its own table.")


class CtrWithDSSMConfig(NovaConfig):
    model_type = "CtrWithDSSM"
    settings = DssmKeys


class CtrWithDSSM(TowerModel):
    config_class = CtrWithDSSMConfig
