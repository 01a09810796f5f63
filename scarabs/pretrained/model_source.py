"""What the tasks on models of transformers share: the model that a job names, its defaults, and any adapter."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from scarabs.core import checksums
from scarabs.core.console import warn
from scarabs.core.errors import InputError
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job, is_path
from scarabs.core.storage import Place
from scarabs.data.source import Source
from scarabs.pretrained.heads import CAUSAL, Head, kept_rows
from scarabs.pretrained.kept import keep, kept_folder
from scarabs.pretrained.named import Named
from scarabs.training.model_folder import PREPROCESSING_FILE
from scarabs.training.preparation.origin import Origin, refuse_as_output
from scarabs.training.run_folder import RunFolder
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_OPTIMIZER_FACTORS = {"adamw": 1, "lion": 0.2, "adagrad": 10, "sgd": 100}


class PretrainedTask(Task):
    head: ClassVar[Head]
    defaults: ClassVar[dict[str, Any]]
    new_rate: ClassVar[float] = 2e-3  # the learning rate for new weights
    adapter_factor: ClassVar[float] = 10
    base = ""  # the identity of the model that the job started from
    start_name: str | None = None  # as the job gave it, where the run keeps that model
    revision: str | None = None  # as the job gave it
    commits: Mapping[str, str] = {}  # of that model and its tokenizer, by their hub ids
    stored_in: Place | None = None
    is_trained = True  # whether that had weights
    overrides: Mapping[str, Any] = {}  # of its config, which an adapter has no other place for
    is_trusted = False  # whether a saved model's own code may run

    @classmethod
    @abstractmethod
    def model_of(cls, job: Job) -> tuple[str, dict[str, Any]]:
        """Its name, and what is laid over its config."""

    @classmethod
    def named(cls, job: Job) -> Named:
        """The model as the job names it or, where the job continues a run, as that run first read it."""
        stated, earlier = cls._stated(job), _earlier_record(job)
        commits = earlier.get("commits", {}) if earlier.get("revision") == job.model.revision else {}
        named = replace(stated, revisions={**stated.revisions, **commits})
        if job.overwrite or "base" not in earlier or not (cls.keeps_start(job) and is_path(stated.name)):
            return named
        # The name of another model that exists makes another job, which must be refused.
        means_the_same = stated.name == earlier.get("start") or not stated.has_identity(None)
        return _as_kept(named, earlier["base"], job) if means_the_same else named

    @classmethod
    def _stated(cls, job: Job) -> Named:
        name, revision = cls.model_of(job)[0], job.model.revision
        return Named(name, job.model.trust_remote_code, cls.head, revisions={name: revision} if revision else {})

    @classmethod
    def pinned(cls, job: Job) -> Named:
        """`named`, with the commit of the model and of the tokenizer where they are on the hub."""
        named, tokenizer = cls.named(job), job.model.tokenizer
        names = [named.name, tokenizer] if isinstance(tokenizer, str) else [named.name]
        commits = {name: replace(named, name=name).hub_commit() for name in names}
        return replace(named, revisions={name: commit for name, commit in commits.items() if commit})

    def start(self, job: Job) -> Named:
        """The model that this task was fitted to, which is the same on every worker."""
        stated = self._stated(job)
        named = replace(stated, revisions={**stated.revisions, **self.commits})
        return _as_kept(named, self.base, job) if self.keeps_start(job) and is_path(named.name) else named

    def start_config(self, job: Job) -> Any:
        return self.start(job).config(self.model_of(job)[1])

    @classmethod
    def config_of(cls, job: Job) -> Any:
        return cls.named(job).config(cls.model_of(job)[1])

    # Preparing

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        if origin:
            return
        named, stated, tokenizer = cls.named(job), cls._stated(job), job.model.tokenizer
        if job.model.revision and not (job.model.name and stated.is_on_hub):
            raise InputError("model.revision needs a hub id as model.name. Name one, or remove it.")
        if named.folder:
            refuse_as_output(named.folder, Place.of(str(job.output_dir)))
        # Weights are verified as they are loaded, but a model that has lost them must not pass for a new one.
        named.verify(with_weights=not named.weight_files())
        if isinstance(tokenizer, str) and (folder := Named(tokenizer).folder):
            checksums.verify(folder, with_weights=False)
        if named.name != stated.name and not stated.has_identity(named.identity()):
            warn(
                f"{stated.name} has changed or is gone, so the run stays with its copy, {named.name}. "
                "To start from another model, choose another output_dir or pass overwrite=true."
            )
        if job.model.lora and not named.has_weights:
            raise InputError(f"model.lora adapts trained weights, and {named.name} has none. Remove it.")
        cls.check_config(job, cls.config_of(job))

    @classmethod
    def check_config(cls, job: Job, config: Any) -> None:
        return

    @classmethod
    def keeps_start(cls, job: Job) -> bool:
        """Whether the trained model needs the one that it started from."""
        return job.model.lora is not None

    @classmethod
    def outlives_its_start(cls, job: Job) -> bool:
        return not cls.keeps_start(job)

    @classmethod
    def starting_point(cls, job: Job) -> dict[str, str]:
        return {"origin": cls.named(job).identity()}

    @classmethod
    def preparation_settings(cls, job: Job, origin: Origin | None) -> Any:
        if origin:
            return None
        named = cls.pinned(job)
        return [job.to_dict()["model"], named.identity(), named.revisions, named.stamp(job), job.seed]

    def note_start(self, job: Job, named: Named) -> list[str]:
        """Part of fitting, with the model that `pinned` gave. Gives warnings."""
        self.base, self.is_trained = named.identity(), named.has_weights
        self.revision, self.commits = job.model.revision, named.revisions
        self.start_name = self.model_of(job)[0] if self.keeps_start(job) else None
        self.overrides = self.model_of(job)[1] if self.is_trained else {}
        return []

    @classmethod
    def keep_start(cls, job: Job, identity: Mapping[str, str]) -> None:
        if cls.keeps_start(job) and is_path((stated := cls._stated(job)).name):
            keep(stated, identity["origin"], Place.of(str(job.output_dir)))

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
        start |= {"start": self.start_name, "revision": self.revision, "commits": dict(self.commits)}
        return start | {"head": self.head.auto_name, "outputs": self.outputs()}

    def restore_start(self, described: Mapping[str, Any], folder: Place) -> None:
        self.start_name, self.stored_in = described.get("start"), folder
        self.revision, self.commits = described.get("revision"), described.get("commits", {})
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
        record, config, names = self.start(job).record(), self.start_config(job), self.outputs()["names"]
        # An adapter's config is its base's, which may have no head.
        if record.get("head") == self.head.auto_name:
            return kept_rows(names, dict(enumerate(record["outputs"]["names"]))).keys() >= set(names)
        return self.head.was_saved_with(config) and kept_rows(names, config.id2label).keys() >= set(names)

    def new_config_keys(self, config: Any) -> dict[str, Any]:
        """What a new model's config takes from the preprocessing."""
        return {}

    def new_tokens(self) -> list[int]:
        return []

    def tokens_to_train(self) -> list[int]:
        """Those whose rows an adapter trains too."""
        return self.new_tokens()

    def adjust(self, model: Any, job: Job) -> None:
        """The last changes to a job's first model, before any adapter."""
        return

    def new_model(self, job: Job) -> PreTrainedModel:
        from scarabs.pretrained import building
        from scarabs.pretrained.outputs import with_outputs
        from scarabs.pretrained.tying import untie_for_adapter

        named, overrides = self.start(job), self.model_of(job)[1]
        if not named.has_weights:
            model = building.drawn(named, self.new_config_keys(named.config(overrides)) | overrides)
        else:
            model = building.loaded(named, overrides, is_verified=self.keeps_start(job))
            if self.new_tokens():
                building.add_rows(model, self.new_tokens())
        self.adjust(model := with_outputs(model, self.outputs()), job)
        building.accept_generation_config(model)
        if not job.model.lora:
            return model
        building.check_targets(model, self.head, job.model.lora)
        untie_for_adapter(model, job.model.lora.targets, bool(self.tokens_to_train()))
        base = self._base_for_peft(model, job)
        model = building.with_adapter(model, self.head, job.model.lora, named, self.tokens_to_train())
        building.name_base(model, base, named.revision)
        return model

    def _base_for_peft(self, model: Any, job: Job) -> str:
        """Where peft finds `model`, which is about to get its adapter. It is written out if the job has changed it."""
        from scarabs.pretrained.changed_base import write_changed_base

        named = self.start(job)
        has_other_weights = bool(named.adapted()) or self._has_other_rows(model, job)
        if not (has_other_weights or self.overrides):
            return named.location
        changes = [self.base, dict(self.commits), dict(self.overrides), self.identity(), job.to_dict()["model"]["lora"]]
        folder = kept_folder(Place.of(str(job.output_dir)), f"changed-{fingerprint(changes)[:16]}")
        can_link = self.head == CAUSAL and not has_other_weights
        write_changed_base(model, named if can_link else None, folder, self.describe)
        return str(folder)

    def _has_other_rows(self, model: Any, job: Job) -> bool:
        """Whether its embeddings or head differ from the base's in a way that the adapter's file does not restore."""
        from scarabs.pretrained.tying import is_target, says_tied, token_layers

        assert job.model.lora
        config = self.start_config(job)
        if says_tied(config) != says_tied(model.config):
            return True
        if not self.new_tokens():
            return False
        has_grown = max(self.new_tokens()) >= config.get_text_config().vocab_size
        return has_grown or any(is_target(name, job.model.lora.targets) for name in token_layers(model))

    def load_model(self, folder: Path) -> PreTrainedModel:
        from scarabs.pretrained import building

        named = Named(str(folder.resolve()), self.is_trusted, self.head, revisions=self.commits)
        if self.stored_in and not self.stored_in.is_local:
            named = replace(named, downloaded_from=self.stored_in)
        if base := named.adapted():  # whoever opens the folder verifies the folder itself
            base.verify()
        return building.loaded_for_use(named)

    def continue_model(self, job: Job, folder: Path) -> PreTrainedModel:
        from scarabs.pretrained import building

        start = self.start(job)
        named = replace(start, name=str(folder.resolve()), base=start.location if job.model.lora else None)
        if not job.model.lora:
            return building.loaded_to_continue(named)
        model = building.beneath(named, {})
        base = self._base_for_peft(model, job)
        model = building.with_stored_adapter(model, named, is_trainable=True)
        building.name_base(model, base, start.revision)
        return model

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


def _as_kept(named: Named, identity: str, job: Job) -> Named:
    """The run's own copy of the model, once it has one. A damaged copy gives way to the original, which restores it."""
    folder = kept_folder(Place.of(str(job.output_dir)), identity)
    if checksums.damaged_file(folder, with_weights=False) and named.has_identity(identity):
        return named
    kept = replace(named, name=str(folder))
    return kept if kept.has_identity(identity) else named


def _earlier_record(job: Job) -> dict[str, Any]:
    """The preprocessing that the run in the job's folder saved last, if the job continues that run."""
    run = RunFolder(Place.of(str(job.output_dir)))
    record = run.read_record()
    # A job with overwrite=true continues only a run that itself began so, and has not finished.
    if not record or (job.overwrite and not record.overwrites_with):
        return {}
    folders = [run.checkpoint(step) for step in reversed(run.checkpoint_steps())]
    if not record.keeps_older_model:
        folders.append(run.model)
    for saved in folders:
        with suppress(FileNotFoundError, ValueError):
            if not checksums.damaged_file(saved, with_weights=False):
                return (saved / PREPROCESSING_FILE).read_json()
    return {}
