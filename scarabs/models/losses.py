"""The loss of each kind of label. A head is `{"kind": "binary" | "number" | "class", "size": its logits}`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Heads = Sequence[Mapping[str, Any]]


def label_losses(logits: Tensor, labels: Tensor, heads: Heads) -> Tensor:
    """(batch, labels) of log loss or squared error. A label that is NaN, or a class below 0, costs nothing."""
    losses = []
    for head, own, label in zip(heads, _by_head(logits, heads), labels.unbind(1), strict=True):
        present = ~label.isnan() if head["kind"] == "number" else label >= 0
        label = label.where(present, 0)
        if head["kind"] == "binary":
            loss = F.binary_cross_entropy_with_logits(own[:, 0], label, reduction="none")
        elif head["kind"] == "number":
            loss = (own[:, 0] - label).square()
        else:
            loss = F.cross_entropy(own, label.long(), reduction="none")
        losses.append(loss * present)
    return torch.stack(losses, 1)


def distillation_losses(student: Tensor, teacher: Tensor, heads: Heads) -> Tensor:
    """(batch, labels) of the same losses, against the teacher's predictions."""
    losses = []
    for head, own, taught in zip(heads, _by_head(student, heads), _by_head(teacher.detach(), heads), strict=True):
        if head["kind"] == "binary":
            losses.append(F.binary_cross_entropy_with_logits(own, taught.sigmoid(), reduction="none")[:, 0])
        elif head["kind"] == "number":
            losses.append((own - taught).square()[:, 0])
        else:
            losses.append(F.cross_entropy(own, taught.softmax(1), reduction="none"))
    return torch.stack(losses, 1)


def _by_head(logits: Tensor, heads: Heads) -> Sequence[Tensor]:
    return logits.split([head["size"] for head in heads], dim=1)
