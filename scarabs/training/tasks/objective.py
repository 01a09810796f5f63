"""The third part of a task: it collates examples, and gives the loss, the metrics and the predictions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.loader import Examples

if TYPE_CHECKING:
    import torch

Batch = dict[str, Any]  # tensors go to the device, and anything else stays as it is
Observed = Mapping[str, np.ndarray]  # a few values for each example, from which metrics and predictions are made
Metrics = dict[str, float | None]  # `None` where a set leaves one undefined


class Objective(ABC):
    encoder: Any  # `Task` sets both
    model_source: Any
    metric_signs: Mapping[str, int]  # 1 where more is better, else -1. The first is the headline.
    defining_keys: Mapping[str, Sequence[str]] = {}  # for a metric, the keys that change what it measures
    defaults: Mapping[str, Any] = {}  # of the section `train`
    key_groups: Collection[str] = ()  # see `Key.used_by`
    stored: tuple[str, ...] = ()  # the attributes that `fit` sets, which are JSON values
    scoring_batch_size = 256
    takes_own_metrics = True  # whether validation makes predictions, which users' metrics compare with the labels
    scores_as_trained = False  # whether a run validates in its training precision and passes
    rounding_scale = 1.0  # of the values that `probe` gives, for the proof of a saved model

    # Before training

    def check_job(self, job: Job) -> None:
        """As `Encoder.check_job`."""
        return

    def possible_metrics(self, job: Job) -> Collection[str]:
        """Those that `train.metric` may name, as far as is known before any row is read."""
        return self.metric_signs

    def cache_settings(self, job: Job) -> Any:
        """What `fit` takes from the job, as JSON values."""
        return None

    def fit(self, job: Job) -> None:
        """Sets what is `stored`. A run that inherits an earlier model's preprocessing keeps its values instead."""
        return

    def train_defaults(self, job: Job) -> Mapping[str, Any]:
        """`defaults`, with any that depend on the data or the model. It may still refuse the job."""
        return self.defaults

    def adjust(self, model: Any, job: Job) -> None:
        """Changes to a job's first model that are saved with it."""
        return

    def scale_learning_rates(self, model: Any, job: Job) -> None:
        """Give a `rate_factor` to the parameters that are to learn faster or slower than the others."""
        return

    def configure(self, model: Any, job: Job | None) -> None:
        """As `ModelSource.configure`, and called before it."""
        return

    # Training

    @abstractmethod
    def collate(self, table: pa.Table) -> Batch:
        """Encoded examples as the batch that `observe` takes."""

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        """Collates the examples of an epoch. Noise must depend on the seed, epoch and row alone, not the worker."""
        return lambda examples, epoch: self.collate(examples.table)

    def needs_whole_batch(self, job: Job) -> bool:
        """Whether an example's loss depends on the others of its batch, so that each worker must read them all."""
        return False

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        """A worker's share of a batch, cut into forward passes. `size` is `train.micro_batch_size`."""
        return examples.cut(size or len(examples))

    @abstractmethod
    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        """A sum, and never a mean: the loop divides once, by the `loss_terms` of the whole batch."""

    def loss_terms(self, examples: Examples) -> int:
        return len(examples)

    def token_count(self, examples: Examples) -> int:
        return 0

    def training_metrics(self) -> Metrics:
        """What this worker's calls of `loss` add to a logged line."""
        return {}

    # Scoring

    def take_options(self, options: dict[str, Any]) -> None:
        """As `Encoder.take_options`, and called after it."""
        return

    @abstractmethod
    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]: ...

    def probe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        """What the proof of a saved model compares, for each example."""
        return self.observe(model, batch)

    @abstractmethod
    def metrics(self, observed: Observed) -> Metrics:
        """Over a whole set."""

    @abstractmethod
    def predictions(self, observed: Observed) -> pa.Table:
        """The columns that `predict` adds."""

    def truths(self, observed: Observed) -> dict[str, Any]:
        """The labels in the form of the predictions, for users' own metrics."""
        return {"label": observed["label"]}

    def baseline(self, train: Split, valid: Split) -> Metrics | None:
        """What `metrics` gives on `valid` for a predictor that ignores its input, such as the commonest class.

        `None` if there is no such predictor. The model as it was before training then stands in for one.
        """
        return None

    def starts_trained(self, job: Job) -> bool:
        return self.model_source.starts_trained(job)
