"""The model source of the tasks on transformers: the model that a job names, its defaults, and any adapter."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from scarabs.core import checksums, plugins
from scarabs.core.console import warn
from scarabs.core.errors import InputError, optional
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job, is_path
from scarabs.core.node_copies import keeping_copies
from scarabs.core.storage import Place
from scarabs.data.splits import Share
from scarabs.pretrained.heads import CAUSAL, IMAGES, TEXTS, TOKENS, Head, kept_rows
from scarabs.pretrained.kept import as_kept, earlier_record, keep, kept_folder
from scarabs.pretrained.named import Named
from scarabs.pretrained.unused_config import idle_entries
from scarabs.training.engines.deepspeed_settings import deepspeed_settings, uses_deepspeed
from scarabs.training.preparation.origin import Origin, refuse_as_output
from scarabs.training.tasks import rows as row_reading
from scarabs.training.tasks.encoder import Findings, restore_values, stored_values
from scarabs.training.tasks.model_source import ModelSource, Reasons

if TYPE_CHECKING:
    from scarabs.pretrained.frozen import Frozen

_OPTIMIZER_FACTORS = {"adamw": 1, "muon": 1, "lion": 0.2, "adagrad": 10, "sgd": 100}
LARGE_FROM, LARGE_RATE = 6 * 768**2, 3e-5  # beyond DistilBERT's layers and width


class ModelInputs(Protocol):
    """What an encoder must tell a model of transformers, beside what every `Encoder` has."""

    def check_config(self, job: Job, config: Any) -> None:
        """Refuse a model that cannot take the job's examples."""

    def config_keys(self, config: Any) -> dict[str, Any]:
        """What a new model's config takes from the preprocessing."""

    def outputs(self) -> dict[str, Any]:
        """What the model predicts, for `with_outputs`."""

    def new_tokens(self) -> list[int]: ...

    def identity(self) -> str: ...

    def describe(self, folder: Place) -> dict[str, Any]: ...


@dataclass
class Transformers(ModelSource):
    head: Head
    default_model: str
    multilingual_model: str | None = None  # the default for texts that are not English
    new_rate: float = 1e-3  # the learning rate for new weights
    adapter_factor: float = 5  # an adapter can take so much larger steps than trained weights
    head_factor: float = 10  # and so can a new head on them

    key_groups = frozenset({"named model", "transformers", "large models"})
    stored: ClassVar[tuple[str, ...]] = ("chosen_model", "is_large")
    encoder: ModelInputs = field(init=False, repr=False)

    # What fitting finds out
    chosen_model: str | None = None  # in place of the default, for these rows
    base: str = ""  # the identity of the model that the job started from
    start_name: str | None = None  # as the job gave it, where the run keeps that model
    revision: str | None = None  # as the job gave it
    commits: Mapping[str, str] = field(default_factory=dict)  # of that model and its tokenizer, by their hub ids
    is_trained: bool = True  # whether that had weights
    is_large: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of its config, which an adapter has no place for
    quantize: str | None = None  # of an adapter's base

    stored_in: Place | None = None
    is_trusted: bool = False  # whether a saved model's own code may run
    _job_to_prove: Job | None = field(default=None, init=False, repr=False)

    # The model that the job names

    def model_of(self, job: Job) -> tuple[str, dict[str, Any]]:
        """Its name, and what is laid over its config."""
        return job.model.name or self.chosen_model or self.default_model, job.model.config

    def named(self, job: Job) -> Named:
        """The model as the job names it or, where the job continues a run, as that run first read it."""
        stated, earlier = self._stated(job), earlier_record(job)
        commits = earlier.get("commits", {}) if earlier.get("revision") == job.model.revision else {}
        named = replace(stated, revisions={**stated.revisions, **commits})
        if job.overwrite or "base" not in earlier or not (self.needs_start(job) and is_path(stated.name)):
            return named
        # The name of another model that exists makes another job, which must be refused.
        means_the_same = stated.name == earlier.get("start") or not stated.has_identity(None)
        return as_kept(named, earlier["base"], job) if means_the_same else named

    def _stated(self, job: Job) -> Named:
        name, revision = self.model_of(job)[0], job.model.revision
        return Named(name, job.model.trust_remote_code, self.head, revisions={name: revision} if revision else {})

    def pinned(self, job: Job) -> Named:
        """`named`, with the commit of the model and of the tokenizer where they are on the hub."""
        named, tokenizer = self.named(job), job.model.tokenizer
        names = [named.name, tokenizer] if isinstance(tokenizer, str) else [named.name]
        commits = {name: replace(named, name=name).hub_commit() for name in names}
        return replace(named, revisions={name: commit for name, commit in commits.items() if commit})

    def start(self, job: Job) -> Named:
        """The model that this task was fitted to, which is the same on every worker."""
        stated = self._stated(job)
        named = replace(stated, revisions={**stated.revisions, **self.commits})
        return as_kept(named, self.base, job) if self.needs_start(job) and is_path(named.name) else named

    def start_config(self, job: Job) -> Any:
        return self.start(job).config(self.model_of(job)[1])

    def config_of(self, job: Job) -> Any:
        return self.named(job).config(self.model_of(job)[1])

    # Checking and fitting

    def check_job(self, job: Job) -> None:
        if job.model.quantize and not job.model.lora:
            raise InputError("model.quantize freezes the weights, so only an adapter can learn. Add model.lora={}.")

    def _check_quantizing(self, job: Job, named: Named) -> None:
        if find_spec("bitsandbytes") is None:
            optional("bitsandbytes")
        if _is_under_zero_3(job):
            raise InputError(
                "ZeRO stage 3 spreads the weights over the workers, and cannot split the 4-bit ones of model.quantize. "
                "Use train.zero_stage=2, without train.offload=all."
            )
        if named.record().get("quantize") and not named.adapted():
            raise InputError(
                f"{named.name} is an adapter merged into its 4-bit base, and quantising it again would round most of "
                "the adapter away. Name the adapter's own run, or remove model.quantize."
            )

    def check_input(self, job: Job, origin: Origin | None) -> None:
        if origin:
            return
        named, stated, tokenizer = self.named(job), self._stated(job), job.model.tokenizer
        if job.model.revision and not (job.model.name and stated.is_on_hub):
            raise InputError("model.revision needs a hub id as model.name. Name one, or remove it.")
        if named.folder:
            refuse_as_output(named.folder, Place.of(str(job.output_dir)))
        named.refuse_pickled_on_hub()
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
        if job.model.quantize or (job.model.lora and named.has_quantized_base()):
            self._check_quantizing(job, named)
        self.encoder.check_config(job, self.config_of(job))

    def ineffective_keys(self, job: Job, origin: Origin | None, filled: Job | None) -> Reasons:
        if job.model.config and not origin:
            for key, reason in idle_entries(self.named(filled or job), self.model_of(job)[1]):
                yield f"model.config.{key}", reason
        if job.model.name in plugins.MODELS and self.head in (TEXTS, TOKENS, IMAGES):
            from scarabs.models.custom.config import means

            for key in job.model.config:
                if means(key, "num_labels"):
                    yield f"model.config.{key}", "the model's outputs follow the task and its labels"

    def cache_settings(self, job: Job) -> Any:
        named = self.pinned(job)
        return [job.to_dict()["model"], named.identity(), named.revisions, named.stamp(job), job.seed]

    def fit(self, job: Job, shares: Sequence[Share], findings: Findings) -> Job:
        if self.multilingual_model and not job.model.name and not _is_english(self.encoder, shares):
            self.chosen_model = self.multilingual_model
            job = job.updated(model={"name": self.chosen_model})
        named, (name, overrides) = self.pinned(job), self.model_of(job)
        self.base, self.is_trained = named.identity(), named.has_weights
        self.revision, self.commits = job.model.revision, named.revisions
        self.start_name = name if self.needs_start(job) else None
        self.overrides = overrides if self.is_trained else {}
        self.quantize = job.model.quantize
        config = self.start_config(job).get_text_config()
        self.is_large = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) ** 2 > LARGE_FROM
        findings.add_columns({"Model": name, "Weights": "trained" if self.is_trained else "new"})
        return job

    def fill_defaults(self, job: Job, examples: int, origin: Origin | None, defaults: Mapping[str, Any]) -> Job:
        train, defaults = job.train, {**defaults, **self._pace(job, examples, defaults)}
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

    def _pace(self, job: Job, examples: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        # By the epoch, since a run's length may change when it continues.
        steps = math.ceil(examples / (job.train.batch_size or defaults["batch_size"]))
        pace: dict[str, Any] = {"warmup_steps": min(steps // 4, 500) if self.is_trained else min(steps, 1000)}
        if self.is_large:  # a rate that suits a small encoder would wreck it
            pace["learning_rate"] = min(defaults["learning_rate"], LARGE_RATE)
        return pace

    # The model that a run starts from

    def needs_start(self, job: Job) -> bool:
        return job.model.lora is not None

    def start_identity(self, job: Job) -> dict[str, str]:
        return {"origin": self.named(job).identity()}

    def keep_start(self, job: Job, identity: Mapping[str, str]) -> None:
        if self.needs_start(job) and is_path((stated := self._stated(job)).name):
            keep(stated, identity["origin"], Place.of(str(job.output_dir)))

    def starts_trained(self, job: Job) -> bool:
        """A head that a task adds must have come with the weights, and have a row for every label."""
        if not (self.is_trained and self.head.is_added):
            return self.is_trained
        names = self.outputs()["names"]
        return kept_rows(names, dict(enumerate(self.head_names(job)))).keys() >= set(names)

    def head_names(self, job: Job) -> list[str]:
        """Of the outputs of the head that the job's model comes with. Empty if it has none."""
        record, config = self.start(job).record(), self.start_config(job)
        if record.get("head") == self.head.auto_name:  # an adapter's config is its base's, which may have no head
            return record["outputs"]["names"]
        if self.is_trained and self.head.was_saved_with(config):
            return [name for _, name in sorted(config.id2label.items())]
        return []

    # Models

    def outputs(self) -> dict[str, Any]:
        return self.encoder.outputs()

    def tokens_to_train(self) -> list[int]:
        """Those whose rows an adapter trains too."""
        return self.encoder.new_tokens()

    def base_storage(self, job: Job) -> "Frozen | None":
        """How an adapter's base is held in a run. `None` stands for fp32.

        It is not rounded, since validation here is in fp32 and must give what the base in its files gives.
        """
        from scarabs.pretrained.frozen import Frozen

        is_compact = job.model.lora and (job.model.quantize or job.train.precision != "fp32")
        return Frozen(quantize=bool(job.model.quantize)) if is_compact else None

    def store_as_in_run(self, job: Job) -> None:
        self._job_to_prove = job

    def new_model(self, job: Job, adjust: Callable[[Any, Job], None]) -> Any:
        from scarabs.pretrained import building
        from scarabs.pretrained.outputs import with_outputs
        from scarabs.pretrained.tying import untie_for_adapter

        named, overrides = self.start(job), self.model_of(job)[1]
        if not named.has_weights:
            model = building.drawn(named, self.encoder.config_keys(named.config(overrides)) | overrides)
        elif frozen := self.base_storage(job):
            model = building.drafted(named, overrides, False, frozen)
        else:
            model = building.loaded(named, overrides, is_verified=self.needs_start(job))
        if named.has_weights and self.encoder.new_tokens():
            building.add_rows(model, self.encoder.new_tokens())
        model = with_outputs(model, self.outputs())
        adjust(model, job)
        building.accept_generation_config(model)
        if not job.model.lora:
            return self._with_head_rate(model, job)
        building.check_targets(model, self.head, job.model.lora)
        building.expand_changed_layers(model, job.model.lora.targets, bool(self.tokens_to_train()))
        untie_for_adapter(model, job.model.lora.targets, bool(self.tokens_to_train()))
        base = self._base_for_peft(model, job)
        model = building.with_adapter(model, self.head, job.model.lora, self.tokens_to_train())
        building.name_base(model, base, named.revision)
        return self._with_head_rate(self._with_compact_base(model, job), job)

    def _with_compact_base(self, model: Any, job: Job) -> Any:
        from scarabs.pretrained.frozen import compact, expand_experts

        if not (frozen := self.base_storage(job)):
            return model
        if _is_under_zero_3(job):  # which gathers the experts' matrices only after they would have to be expanded
            expand_experts(model)
        return compact(model, frozen.dtype)

    def _base_for_peft(self, model: Any, job: Job) -> str:
        """Where peft finds `model`, which is about to get its adapter. It is written out if the job has changed it."""
        from scarabs.pretrained.changed_base import write_changed_base

        named = self.start(job)
        has_other_weights = bool(named.adapted()) or self._has_other_rows(model, job)
        if not (has_other_weights or self.overrides):
            return named.location
        changes = [
            self.base,
            dict(self.commits),
            dict(self.overrides),
            self.encoder.identity(),
            job.to_dict()["model"]["lora"],
        ]
        folder = kept_folder(Place.of(str(job.output_dir)), f"changed-{fingerprint(changes)[:16]}")
        can_link = self.head == CAUSAL and not has_other_weights
        dtype = frozen.dtype if (frozen := self.base_storage(job)) else None
        write_changed_base(model, named if can_link else None, folder, self.encoder.describe, dtype)
        return str(folder)

    def _has_other_rows(self, model: Any, job: Job) -> bool:
        """Whether its embeddings or head differ from the base's in a way that the adapter's file does not restore."""
        from scarabs.pretrained.tying import is_target, says_tied, token_layers

        assert job.model.lora
        config = self.start_config(job)
        if says_tied(config) != says_tied(model.config):
            return True
        if not self.encoder.new_tokens():
            return False
        has_grown = max(self.encoder.new_tokens()) >= config.get_text_config().vocab_size
        return has_grown or any(is_target(name, job.model.lora.targets) for name in token_layers(model))

    @keeping_copies()
    def load_model(self, folder: Path) -> Any:
        from scarabs.pretrained import building

        named = Named(str(folder.resolve()), self.is_trusted, self.head, revisions=self.commits)
        if self.stored_in and not self.stored_in.is_local:
            named = replace(named, downloaded_from=self.stored_in)
        if base := named.adapted():  # whoever opens the folder verifies the folder itself
            base.verify()
        return building.loaded_for_use(named, self.base_storage(self._job_to_prove) if self._job_to_prove else None)

    def continue_model(self, job: Job, folder: Path) -> Any:
        from scarabs.pretrained import building

        start = self.start(job)
        named = replace(start, name=str(folder.resolve()), base=start.location if job.model.lora else None)
        if not job.model.lora:
            return self._with_head_rate(building.loaded(named, {}, is_verified=True), job)
        model = building.beneath(named, {}, frozen=self.base_storage(job))
        base = self._base_for_peft(model, job)
        model = building.with_stored_adapter(model, named, is_trainable=True)
        building.name_base(model, base, start.revision)
        return self._with_head_rate(self._with_compact_base(model, job), job)

    def unfreeze_trained(self, model: Any, job: Job, checkpoint: Place) -> None:
        from scarabs.pretrained import building

        if not job.model.lora:
            building.unfreeze_trained(model, checkpoint)

    def _with_head_rate(self, model: Any, job: Job) -> Any:
        from scarabs.pretrained.outputs import added_parts

        if not (self.is_trained and self.head.is_added):
            return model
        whole = model.get_base_model() if job.model.lora else model
        factor = self.head_factor / (self.adapter_factor if job.model.lora else 1)
        for name in added_parts(whole):
            if "pooler" not in name:
                for parameter in whole.get_submodule(name).parameters():
                    parameter.rate_factor = factor
        return model

    def configure(self, model: Any, job: Job | None) -> None:
        from scarabs.models.layers.dropout import cheapen_dropout

        if job:
            prepare_for_training(model, job)
            cheapen_dropout(model)

    def take_options(self, options: dict[str, Any]) -> None:
        self.is_trusted = options.pop("trust_remote_code", self.is_trusted) is True

    # Storing

    def describe(self) -> dict[str, Any]:
        start = {"base": self.base, "is_trained": self.is_trained, "config": dict(self.overrides)}
        start |= {"start": self.start_name, "revision": self.revision, "commits": dict(self.commits)}
        start |= {"quantize": self.quantize} if self.quantize else {}
        return start | {"head": self.head.auto_name, "outputs": self.outputs()} | stored_values(self)

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        self.start_name, self.stored_in = described.get("start"), folder
        self.revision, self.commits = described.get("revision"), described.get("commits", {})
        self.base, self.overrides = described["base"], described["config"]
        self.is_trained, self.quantize = described.get("is_trained", True), described.get("quantize")
        restore_values(self, described)


def prepare_for_training(model: Any, job: Job) -> None:
    from torch.nn.modules.batchnorm import _BatchNorm

    from scarabs.pretrained.causal.experts import autocast_experts

    if job.model.lora:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):  # an adapter's file has no place for its statistics
                vars(layer.eval())["train"] = lambda mode=True: None
    if job.train.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{job.model.name} has no gradient checkpointing. Remove train.gradient_checkpointing.")
        model.activation_checkpointing_enable()
    if job.train.precision != "fp32":
        autocast_experts(model)


def _is_under_zero_3(job: Job) -> bool:
    return uses_deepspeed(job.train) and deepspeed_settings(job.train, workers=1)["zero_optimization"]["stage"] == 3


def _is_english(encoder: Any, shares: Sequence[Share]) -> bool:
    """English has hardly a letter beyond ASCII."""
    rows = row_reading.first_rows(encoder, shares, 1000)
    texts = (str(cells.get(role)) for cells in rows for role in encoder.roles.inputs)
    letters = [letter.isascii() for text in texts for letter in text[:1000] if letter.isalpha()]
    return sum(letters) >= 0.99 * len(letters)
