"""Running a model without gradients. Validation, `evaluate` and `predict` all come through here, in fp32."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedModel

from scarabs.tasks.base import Task

Observed = dict[str, np.ndarray]


def on_device(batch: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    if device.type == "cpu":
        return batch
    return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}


def observe(task: Task, model: PreTrainedModel, batches: Iterable[pa.Table]) -> list[Observed]:
    device = model.device
    with torch.no_grad():
        return [task.observe(model, on_device(task.collate(batch), device)) for batch in batches]


def joined(parts: Sequence[Observed]) -> Observed:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
