"""DSSM (Huang et al. 2013): the cosine of a tower for the user and a tower for the item."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from scarabs.core.errors import InputError, listed
from scarabs.core.settings.base import Names, Positive
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.needs import Fields, field_numbers
from scarabs.core.zoo.settings import SomeUnits, TwoSided, key
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.layers import Intercept, Total, Tower


class DSSMSettings(TwoSided):
    hidden_units: SomeUnits = key([300, 300, 128], "Each tower; the last is its output")
    user_features: Names = key([], "The columns of the user's tower. The rest are the item's")
    tau: Positive = key(0.1, "The temperature, which divides the cosine")


def check_sides(name: str, config: Mapping[str, Any], fields: Fields, heads: Fields) -> None:
    if not 0 < len(field_numbers(config["user_features"], fields, "user_features")) < len(fields):
        raise InputError(
            f"{name} needs features for both of its towers. List the user's in model.config.user_features, and leave "
            f"the item's out. The features are {listed(field['name'] for field in fields)}."
        )


ENTRY = Entry("DSSM", "Huang et al. 2013, Deep Structured Semantic Models", DSSMSettings, check=check_sides)


class DSSM(TabularModel):
    def __init__(self, config: TabularConfig) -> None:
        super().__init__(config)
        self.user_fields = sorted(field_numbers(config.user_features, self.config.fields, "user_features"))
        self.item_fields = [at for at in range(self.fields) if at not in self.user_fields]
        self.user, self.item = (
            Tower(len(fields) * self.width, config.hidden_units, config.dropout, config.batch_norm)
            for fields in (self.user_fields, self.item_fields)
        )
        self.total, self.intercept = Total(config.hidden_units[-1], self.outputs), Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        user = F.normalize(self.user(vectors[:, self.user_fields].flatten(1)).float())
        item = F.normalize(self.item(vectors[:, self.item_fields].flatten(1)).float())
        return self.intercept(self.total(user * item) / self.config.tau)  # equations 5 and 6
