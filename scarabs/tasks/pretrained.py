"""What the tasks on models of transformers share: the model that a job names, its defaults, and any adapter."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from scarabs.data.source import Source
from scarabs.errors import InputError
from scarabs.job import Job
from scarabs.pretrained.heads import Head, kept_rows
from scarabs.pretrained.sources import Named
from scarabs.storage import Place
from scarabs.tasks.base import Task
from scarabs.tasks.origin import Origin, refuse_as_output

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_OPTIMIZER_FACTORS = {"adamw": 1, "lion": 0.2, "adagrad": 10, "sgd": 100}


class PretrainedTask(Task):
    head: ClassVar[Head]
    defaults: ClassVar[dict[str, Any]]
    new_rate: ClassVar[float] = 2e-3  # the learning rate for new weights
    adapter_factor: ClassVar[float] = 10
    base = ""  # the identity of the model that the job started from
    is_trained = True  # whether that had weights
    overrides: Mapping[str, Any] = {}  # of its config, which an adapter has no other place for
    is_trusted = False  # whether a saved model's own code may run

    @classmethod
    @abstractmethod
    def model_of(cls, job: Job) -> tuple[str, dict[str, Any]]:
        """Its name, and what is laid over its config."""

    @classmethod
    def named(cls, job: Job) -> Named:
        return Named(cls.model_of(job)[0], job.model.trust_remote_code, cls.head)

    @classmethod
    def config_of(cls, job: Job) -> Any:
        return cls.named(job).config(cls.model_of(job)[1])

    # Preparing

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        if origin:
            return
        if (named := cls.named(job)).folder:
            refuse_as_output(named.folder, Place.of(str(job.output_dir)))
        if job.model.lora and not named.has_weights:
            raise InputError(f"model.lora adapts trained weights, and {named.name} has none. Remove it.")
        cls.check_config(job, cls.config_of(job))

    @classmethod
    def check_config(cls, job: Job, config: Any) -> None:
        return

    @classmethod
    def outlives_its_start(cls, job: Job) -> bool:
        return not job.model.lora

    @classmethod
    def starting_point(cls, job: Job) -> dict[str, str]:
        return {"origin": cls.named(job).identity()}

    @classmethod
    def preparation_settings(cls, job: Job, origin: Origin | None) -> Any:
        return (
            None if origin else [job.to_dict()["model"], cls.starting_point(job), cls.named(job).stamp(job), job.seed]
        )

    def note_start(self, job: Job) -> list[str]:
        """Part of fitting. Gives warnings."""
        named = self.named(job)
        self.base, self.is_trained = named.identity(), named.has_weights
        self.overrides = self.model_of(job)[1] if self.is_trained else {}
        is_stacked = job.model.lora and named.adapted()
        return ["peft alone cannot load an adapter on an adapter. Use `scarabs export --format merged`."] * bool(
            is_stacked
        )

    def with_defaults(self, job: Job, own: Mapping[str, Any]) -> Job:
        """`own` holds defaults of `train` that depend on the data."""
        train, defaults = job.train, {**self.defaults, **own}
        # A new model, or an adapter, can take far larger steps than trained weights.
        rate = defaults["learning_rate"] * (self.adapter_factor if job.model.lora else 1)
        defaults = {
            "max_grad_norm": 1.0,
            "schedule": "linear",
            "early_stopping": 0,
            "betas": (0.9, 0.95) if train.optimizer == "adamw" and not self.is_trained else None,
            **defaults,
            "learning_rate": (rate if self.is_trained else self.new_rate) * _OPTIMIZER_FACTORS[train.optimizer],
            "epochs": None if train.max_steps is not None else defaults["epochs"],
        }
        name, config = self.model_of(job)
        return job.updated(
            model={"name": name, "config": config},
            train=train.unset_among(defaults),
        )

    # Storing

    def start_described(self) -> dict[str, Any]:
        start = {"base": self.base, "is_trained": self.is_trained, "config": dict(self.overrides)}
        return start | {"head": self.head.auto_name, "outputs": self.outputs()}

    def restore_start(self, described: Mapping[str, Any]) -> None:
        self.base, self.overrides = described["base"], described["config"]
        self.is_trained = described.get("is_trained", True)

    # Training

    def outputs(self) -> dict[str, Any]:
        """What the model predicts, for `with_outputs`."""
        return {}

    def starts_trained(self, job: Job) -> bool:
        """A head that a task adds must have come with the weights, and have a row for every label."""
        if not (self.is_trained and self.head.is_added):
            return self.is_trained
        record, config, names = self.named(job).record(), self.config_of(job), self.outputs()["names"]
        # An adapter's config is its base's, which may have no head.
        if record.get("head") == self.head.auto_name:
            return kept_rows(names, dict(enumerate(record["outputs"]["names"]))).keys() >= set(names)
        return self.head.was_saved_with(config) and kept_rows(names, config.id2label).keys() >= set(names)

    def new_config_keys(self, config: Any) -> dict[str, Any]:
        """What a new model's config takes from the preprocessing."""
        return {}

    def new_tokens(self) -> list[int]:
        return []

    def adjust(self, model: Any, job: Job) -> None:
        """The last changes to a job's first model, before any adapter."""
        return

    def new_model(self, job: Job) -> PreTrainedModel:
        from scarabs.pretrained import building
        from scarabs.pretrained.outputs import with_outputs

        named, overrides = self.named(job), self.model_of(job)[1]
        if not named.has_weights:
            model = building.drawn(named, self.new_config_keys(self.config_of(job)) | overrides)
        else:
            model = building.loaded(named, overrides)
            if self.new_tokens():
                building.add_rows(model, self.new_tokens())
        self.adjust(model := with_outputs(model, self.outputs()), job)
        if job.model.lora:
            model = building.with_adapter(model, self.head, job.model.lora, named.location, self.new_tokens())
        return model

    def load_model(self, folder: Path) -> PreTrainedModel:
        from scarabs.pretrained import building

        return building.loaded(Named(str(folder.resolve()), self.is_trusted, self.head), {})

    def continue_model(self, job: Job, folder: Path) -> PreTrainedModel:
        from scarabs.pretrained import building

        start = self.named(job)
        named = replace(start, name=str(folder.resolve()), base=start.location if job.model.lora else None)
        return building.loaded(named, {}, keep_adapter=True)

    def meet(self, model: Any, job: Job | None) -> None:
        from torch.nn.modules.batchnorm import _BatchNorm

        for layer in model.modules() if job and job.model.lora else ():
            if isinstance(layer, _BatchNorm):  # an adapter's file has no place for its statistics
                vars(layer.eval())["train"] = lambda mode=True: None
        if job and job.train.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(
                    f"{job.model.name} has no gradient checkpointing. Remove train.gradient_checkpointing."
                )
            model.activation_checkpointing_enable()

    def with_options(self, options: dict[str, Any]) -> Self:
        task = copy.copy(super().with_options(options))
        task.is_trusted = options.pop("trust_remote_code", self.is_trusted) is True
        return task
