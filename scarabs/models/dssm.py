"""DSSM (Huang et al. 2013): the cosine of a tower for the user and a tower for the item."""

from collections.abc import Mapping
from typing import Any, Self

import torch.nn.functional as F
from pydantic import model_validator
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
    item_units: SomeUnits | None = key(None, "The item's tower. Unset: hidden_units")
    user_features: Names = key([], "The columns of the user's tower. The rest are the item's")
    tau: Positive = key(0.1, "The temperature, which divides the cosine")
    cosine: bool = key(True, "false takes the towers' plain dot product")

    @model_validator(mode="after")
    def _one_output_width(self) -> Self:
        if self.item_units and self.item_units[-1] != self.hidden_units[-1]:
            raise InputError("model.config.item_units must end in the same width as model.config.hidden_units.")
        return self

    def ineffective(self) -> dict[str, str]:
        return {} if len(self.item_units or ()) > 1 else super().ineffective()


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
        item_units = config.item_units or config.hidden_units
        self.user = Tower(len(self.user_fields) * self.width, config.hidden_units, config.dropout, config.batch_norm)
        self.item = Tower(len(self.item_fields) * self.width, item_units, config.dropout, config.batch_norm)
        self.total, self.intercept = Total(config.hidden_units[-1], self.outputs), Intercept(self.outputs)
        self.post_init()

    def score(self, vectors: Tensor) -> Tensor:
        user = self.user(vectors[:, self.user_fields].flatten(1)).float()
        item = self.item(vectors[:, self.item_fields].flatten(1)).float()
        if self.config.cosine:
            user, item = F.normalize(user), F.normalize(item)
        return self.intercept(self.total(user * item) / self.config.tau)  # equations 5 and 6
