"""A model of transformers that learns from labelled rows, whether of text or of images."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from scarabs.core.errors import TrainingError
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.model_source import PretrainedTask
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.checks import check_metric
from scarabs.training.tasks.rows import RowTask
from scarabs.training.tasks.task import Findings

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

LARGE_FROM, LARGE_RATE = 6 * 768**2, 3e-5  # beyond DistilBERT's layers and width


class SupervisedTask(RowTask, PretrainedTask):
    default_model: ClassVar[str]
    head_factor: ClassVar[float] = 10  # a new head on trained weights learns so much faster than they do
    new_rate: ClassVar[float] = 1e-3
    adapter_factor = 5
    stored: ClassVar[tuple[str, ...]] = ()  # the attributes that fitting sets, which are JSON values
    chosen_model: str | None = None  # in place of the default, for these rows
    is_large = False

    def __init__(self, names: dict[str, str]) -> None:
        self.names = names

    @classmethod
    def model_of(cls, job: Job) -> tuple[str, dict[str, Any]]:
        return job.model.name or cls.default_model, job.model.config

    # Preparing

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        super().check_input(job, sources, origin)
        super(RowTask, cls).check_input(job, sources, origin)

    @classmethod
    def preparation_settings(cls, job: Job, origin: Origin | None) -> Any:
        return [super().preparation_settings(job, origin), job.train.loss]

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        task = cls(cls.named_columns(job, shares[0].piece.source))
        task.skips = job.data.skip_bad_rows
        task.chosen_model = None if job.model.name else task.better_model(shares)
        job = job.updated(model={"name": job.model.name or task.chosen_model})
        findings = Findings([["Model", "Weights"], []], task.note_start(job, cls.pinned(job)))
        config = task.start_config(job).get_text_config()
        task.is_large = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) ** 2 > LARGE_FROM
        findings.table[1] += [cls.model_of(job)[0], "trained" if task.is_trained else "new"]
        for title, cell in task.learn(job, shares, mapper, findings).items():
            findings.table[0].append(title)
            findings.table[1].append(cell)
        return task, findings

    def better_model(self, shares: Sequence[Share]) -> str | None:
        return None

    @abstractmethod
    def learn(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        """Fit the preprocessing, and say in a few titled words what was found."""

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        check_metric(job, self.metric_signs)
        job, own = job.updated(model={"name": job.model.name or self.chosen_model}), self.own_defaults(examples)
        # By the epoch, since a run's length may change when it continues.
        steps = math.ceil(examples / (job.train.batch_size or {**self.defaults, **own}["batch_size"]))
        warmup = min(steps // 4, 500) if self.is_trained else min(steps, 1000)
        # A rate that suits a small encoder would wreck a large one.
        own = ({"learning_rate": min(self.defaults["learning_rate"], LARGE_RATE)} if self.is_large else {}) | own
        return self.with_defaults(job, {"warmup_steps": warmup} | own)

    def own_defaults(self, examples: int) -> dict[str, Any]:
        return {}

    # Storing

    def fitted(self) -> dict[str, Any]:
        return {"columns": self.names, **{key: getattr(self, key) for key in self.stored}}

    def describe(self, folder: Place) -> dict[str, Any]:
        return self.fitted() | self.start_described() | {"chosen_model": self.chosen_model, "is_large": self.is_large}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = cls(described["columns"])
        vars(task).update({key: described[key] for key in (*cls.stored, "chosen_model", "is_large")})
        task.restore_start(described, folder)
        return task

    def identity(self) -> str:
        return fingerprint(self.fitted())

    # Training

    def new_model(self, job: Job) -> PreTrainedModel:
        return self._paced(super().new_model(job), job)

    def continue_model(self, job: Job, folder: Path) -> PreTrainedModel:
        return self._paced(super().continue_model(job, folder), job)

    def meet(self, model: Any, job: Job | None) -> None:
        from scarabs.models.layers.dropout import cheapen_dropout

        super().meet(model, job)
        if job:
            cheapen_dropout(model)

    def _paced(self, model: Any, job: Job) -> Any:
        from scarabs.pretrained.outputs import added_parts

        whole = model.get_base_model() if job.model.lora else model
        factor = self.head_factor / (self.adapter_factor if job.model.lora else 1)
        for name in added_parts(whole) if self.is_trained and self.head.is_added else ():
            for parameter in whole.get_submodule(name).parameters() if "pooler" not in name else ():
                parameter.rate_factor = factor
        return model


def objects(values: Sequence[Any]) -> np.ndarray:
    """One entry for each, even where they are lists of one length."""
    return np.fromiter(values, object, len(values))


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {name: objects([row[name] for row in rows]) for name in rows[0]}


def table_of(observed: Mapping[str, np.ndarray], types: Mapping[str, pa.DataType]) -> pa.Table:
    return pa.table({name: pa.array(observed[name].tolist(), kind) for name, kind in types.items()})


def as_numbers(tensor: torch.Tensor) -> np.ndarray:
    """A model that has diverged must not pass for one that finds nothing."""
    if not tensor.isfinite().all():
        raise TrainingError("The model's scores are NaN. Lower train.learning_rate, or set train.precision=fp32.")
    return tensor.float().cpu().numpy()
