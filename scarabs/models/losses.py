"""The loss of each kind of label. A head is what `Label.head` gives: its `kind`, and its `size` in logits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Heads = Sequence[Mapping[str, Any]]


def head_losses(
    kind: str,
    logits: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    smoothing: float = 0.0,
    unit: float = 1.0,
) -> Tensor:
    """(batch,) of log loss, or of squared error in `unit`. `labels` is (batch,), or for a set (batch, classes)."""
    if kind == "binary":
        return F.binary_cross_entropy_with_logits(logits[:, 0], labels, reduction="none")
    if kind == "number":
        return ((logits[:, 0] - labels) / unit).square()
    if kind == "class":
        return F.cross_entropy(logits, labels.long(), class_weights, reduction="none", label_smoothing=smoothing)
    smoothed = labels * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none", pos_weight=class_weights).sum(1)


def label_losses(logits: Tensor, labels: Tensor, heads: Heads) -> Tensor:
    """(batch, labels) for a table's model. A label that is NaN, or a class below 0, costs nothing."""
    losses = []
    for head, own, label in zip(heads, _by_head(logits, heads), labels.unbind(1), strict=True):
        present = ~label.isnan() if head["kind"] == "number" else label >= 0
        losses.append(head_losses(head["kind"], own, label.where(present, 0)) * present)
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
