"""0.1.2's classifier. Each class has a sigmoid of its own, and so learns to tell itself from the rest."""

from typing import Annotated, Any, Self

import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count
from scarabs.models.base import TabularModel
from scarabs.nova.config import NovaConfig
from scarabs.nova.models.base import Scored
from scarabs.nova.models.ctr_with_dnn import CtrWithDNN, DnnKeys


class ClassifierKeys(DnnKeys):
    id2label: dict[int, str] | None = None
    num_labels: Annotated[Count, Field(ge=2)] | None = None

    @model_validator(mode="after")
    def _named_classes(self) -> Self:
        names = self.id2label or {at: f"LABEL_{at}" for at in range(self.num_labels or 2)}
        if sorted(names) != list(range(self.num_labels or max(len(names), 2))):
            raise InputError(
                "id2label must name each class from 0 to num_labels - 1. Correct or remove one of the two."
            )
        vars(self).update(id2label=names, num_labels=len(names))  # an assignment would be validated again
        return self


class ClassificationWithDNNConfig(NovaConfig):
    model_type = "ClassificationWithDNN"
    settings = ClassifierKeys


class ClassificationWithDNN(CtrWithDNN):
    config_class = ClassificationWithDNNConfig

    def build(self, keys: Any, outputs: int = 1) -> TabularModel:
        return super().build(keys, keys.num_labels)

    def scored(self, ids: Tensor, values: Tensor | None, labels: Tensor | None) -> Scored:
        logits = super().scored(ids, values, None).logits
        if labels is None:
            return Scored(logits, None)
        is_class = F.one_hot(labels[:, 0].long(), logits.shape[1]).float()
        return Scored(logits, F.binary_cross_entropy_with_logits(logits, is_class))
