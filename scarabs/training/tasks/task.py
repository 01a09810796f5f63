"""A task is an encoder, a model source and an objective. This puts them together, and calls them in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.own_files import PREPROCESSING_FILE
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.training.engines.deepspeed_settings import check_deepspeed_can_start, uses_deepspeed
from scarabs.training.tasks import checks
from scarabs.training.tasks.abilities import KeepsPrivateFiles, LooksUp
from scarabs.training.tasks.encoder import Encoder, Findings, restore_values, stored_values
from scarabs.training.tasks.model_source import ModelSource
from scarabs.training.tasks.objective import Objective

if TYPE_CHECKING:
    from scarabs.training.preparation.origin import Origin

FORMAT_VERSION = 2  # of preprocessing.json


@dataclass(frozen=True)
class Variant:
    """Other parts that a task takes for some jobs, as `text_matching` takes two towers."""

    build: Callable[[], Task]
    is_named_by: Callable[[Job], bool]
    suits_rows: Callable[[Task, Job, Sequence[Share]], bool]  # asked only where the job does not name it
    is_stored_in: Callable[[Mapping[str, Any]], bool]


@dataclass
class Task:
    name: str
    encoder: Encoder
    model_source: ModelSource
    objective: Objective
    pipeline_tag: str | None = None  # the hub's name for it, in the model card
    variant: Variant | None = None

    def __post_init__(self) -> None:
        self.encoder.task_name = self.name
        self.model_source.encoder = self.objective.encoder = self.encoder
        self.encoder.model_source = self.objective.model_source = self.model_source

    def copy(self) -> Task:
        """One whose parts can be given other attributes. What they have fitted is shared."""
        parts = {name: copy(getattr(self, name)) for name in ("encoder", "model_source", "objective")}
        return replace(self, **parts)

    def with_options(self, options: dict[str, Any]) -> Task:
        """With the settings that `predict` and `evaluate` may change, which are removed from `options`."""
        task = self.copy()
        task.model_source.take_options(options)
        task.encoder.take_options(options)
        task.objective.take_options(options)
        return task

    def with_events(self, events: Any) -> Task:
        """One that looks rows up in another store, such as its own with newer events."""
        task = self.copy()
        task.encoder.events = events
        return task

    # Checking and fitting

    @property
    def key_groups(self) -> set[str]:
        """The values of `Key.used_by` that it takes."""
        groups = {self.name, *self.encoder.key_groups, *self.model_source.key_groups, *self.objective.key_groups}
        return groups | {"roles"} if self.encoder.roles.all else groups

    def check_job(self, job: Job) -> None:
        checks.check_keys(job, self.key_groups, self.encoder.roles.all)
        self.encoder.check_job(job)
        self.model_source.check_job(job)
        self.objective.check_job(job)
        checks.check_metric(job, self.objective.possible_metrics(job))
        checks.check_own_metrics(self, job.train.metrics, "train.metrics")

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        self.encoder.check_input(job, sources, origin)
        self.model_source.check_input(job, origin)
        if uses_deepspeed(job.train):
            check_deepspeed_can_start(job.train)

    def for_job(self, job: Job) -> Task:
        return self.variant.build() if self.variant and self.variant.is_named_by(job) else self

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Task, Findings]:
        """Learn the preprocessing from the training rows."""
        if self.variant and (self.variant.is_named_by(job) or self.variant.suits_rows(self, job, shares)):
            return self.variant.build().fit(job, shares, mapper)
        task, findings = self.with_events(shares[0].events), Findings()
        task.encoder.names = task.encoder.roles.columns(job, shares[0].piece.source)
        task.encoder.skips_bad_rows = job.data.skip_bad_rows
        job = task.model_source.fit(job, shares, findings)
        task.encoder.fit(job, shares, mapper, findings)
        task.objective.fit(job)
        return task, findings

    def fill_defaults(self, job: Job, examples: int, origin: Origin | None) -> Job:
        """The job with this task's defaults and inferred values. `examples` counts those of training."""
        checks.check_metric(job, self.objective.metric_signs)
        if job.train.optimizer == "auto":  # first, since other defaults depend on it
            job = job.updated(train={"optimizer": self.model_source.default_optimizer(job, examples, origin)})
        job = self.model_source.fill_defaults(job, examples, origin, self.objective.train_defaults(job))
        return self.encoder.fill_defaults(job)

    # Models

    def new_model(self, job: Job) -> Any:
        model = self.model_source.new_model(job, self.objective.adjust)
        self.objective.scale_learning_rates(model, job)
        return model

    def continue_model(self, job: Job, folder: Path) -> Any:
        model = self.model_source.continue_model(job, folder)
        self.objective.scale_learning_rates(model, job)
        return model

    def configure(self, model: Any, job: Job | None) -> None:
        """Called once a model can run, by all workers together. There is a `job` if it is to be trained."""
        self.objective.configure(model, job)
        self.model_source.configure(model, job)

    # Storing

    def identity(self) -> str:
        """A digest of the preprocessing, and of what it looks up."""
        own, events = self.encoder.identity(), self.encoder.events
        return fingerprint([own, events.describe()]) if events else own

    def private_files(self) -> list[str]:
        own = self.encoder.private_files() if isinstance(self.encoder, KeepsPrivateFiles) else []
        return own + (self.encoder.events.file_names() if self.encoder.events else [])

    def save_private_files(self, folder: Place) -> None:
        if isinstance(self.encoder, KeepsPrivateFiles):
            self.encoder.save_private_files(folder)
        if self.encoder.events:
            self.encoder.events.save_files(folder)

    def save(self, folder: Place) -> None:
        encoder, needs_code = self.encoder, self.model_source.needs_code
        described = {
            "format_version": FORMAT_VERSION,
            "task": self.name,
            "decimal": encoder.decimal,
            "file": {"columns": list(encoder.file_columns), "has_header": encoder.had_header},
            **({"needs_code": list(needs_code)} if needs_code else {}),
            **encoder.describe(folder),
            **({"events": encoder.events.describe()} if encoder.events else {}),
            **self.model_source.describe(),
            **stored_values(self.objective),
        }
        (folder / PREPROCESSING_FILE).write_json(described)

    def restored(self, described: Mapping[str, Any], folder: Place) -> Task:
        """The fitted task that `save` wrote."""
        task = self.variant.build() if self.variant and self.variant.is_stored_in(described) else self.copy()
        if "events" in described and isinstance(task.encoder, LooksUp):
            task.encoder.restore_events(described["events"], folder)
        task.encoder.restore(described, folder)
        task.model_source.restore(described, folder)
        restore_values(task.objective, described)
        task.encoder.decimal, task.model_source.needs_code = described["decimal"], described.get("needs_code", ())
        if file_form := described.get("file"):
            task.encoder.file_columns, task.encoder.had_header = file_form["columns"], file_form["has_header"]
        return task
