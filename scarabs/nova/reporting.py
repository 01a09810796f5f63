"""The task with the figures that 0.1.2 logged."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scarabs.core.metrics import sigmoid
from scarabs.core.storage import Place
from scarabs.nova.models.base import NovaModel
from scarabs.nova.task import NovaTask

METRICS = ("roc_auc", "accuracy")
RECENT_ROWS = 100_000  # the training metrics are of the last rows since the line before


class ScoringClock:
    """Times an evaluation, from its first batch to its metrics."""

    _scoring_since, _scored_batches = 0.0, 0

    def count_batch(self) -> None:
        self._scoring_since = self._scoring_since if self._scored_batches else time.perf_counter()
        self._scored_batches += 1

    def stop_clock(self, rows: int) -> dict[str, float]:
        batches, self._scored_batches = self._scored_batches, 0
        return speeds(time.perf_counter() - self._scoring_since, rows, batches)


class ReportingTask(NovaTask, ScoringClock):
    def __init__(self, model: NovaModel, names: Sequence[str], followed: tuple[str, int] | None) -> None:
        super().__init__(model.description(), model.encoder)
        self.model, self.metric_names, self.has_best = model, names, followed is not None
        # The loop follows the first, and falls back on the loss where that one is undefined.
        signs = dict([followed] if followed else [])
        self.metric_signs = signs | {"loss": signs.get("loss", -1)}
        self._recent, self._recent_rows = deque[tuple[Tensor, Tensor]](), 0

    def loss(self, model: Callable[..., Any], batch: dict[str, Tensor]) -> Tensor:
        logits, loss = model(batch)
        self._recent.append((logits.detach(), batch["labels"][:, 0]))
        self._recent_rows += len(logits)
        while self._recent_rows - len(self._recent[0][0]) >= RECENT_ROWS:
            self._recent_rows -= len(self._recent.popleft()[0])
        return loss * len(logits)

    def penalty(self) -> float:
        with torch.no_grad():
            return float(self.model.penalty())

    def write_model(self, folder: Place) -> None:
        self.model.save_pretrained(folder.path)

    def training_metrics(self) -> dict[str, float | None]:
        logits, labels = (torch.cat(own)[-RECENT_ROWS:].cpu().numpy() for own in zip(*self._recent, strict=True))
        self._recent.clear()
        self._recent_rows = 0
        return _means(logits, labels) | self._chosen(logits, labels)

    def observe(self, model: NovaModel, batch: dict[str, Tensor]) -> dict[str, np.ndarray]:
        self.count_batch()
        return super().observe(model, batch)

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        logits, labels = observed["logits"], observed["labels"]
        found = {"loss": float(observed["losses"].mean()) + self.penalty(), **self._chosen(logits, labels)}
        return found | self.stop_clock(len(labels)) | _means(logits, labels)

    def _chosen(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
        return {name: value for name, value in self.label.metrics(logits, labels).items() if name in self.metric_names}


def _means(logits: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
    chance = float(sigmoid(logits).mean())
    return {"labels_mean": float(labels.mean(dtype=float)), "preds_mean": chance, "sample_count": len(labels)}


def speeds(seconds: float, rows: int, steps: int) -> dict[str, float]:
    rates = {"samples_per_second": round(rows / seconds, 3), "steps_per_second": round(steps / seconds, 3)}
    return {"runtime": round(seconds, 4), **rates}


def prefixed(split: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    bare = ("labels_mean", "preds_mean", "sample_count") if split == "eval" else ()
    return {name if name in bare else f"{split}_{name}": value for name, value in metrics.items() if name != "rows"}
