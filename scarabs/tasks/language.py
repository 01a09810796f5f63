"""What `pretrain`, `sft` and `dpo` share: a tokenizer, a causal model from transformers, and generation."""

from __future__ import annotations

import copy
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from scarabs.console import warn
from scarabs.data.inputs import require_columns
from scarabs.data.loader import Examples
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.errors import InputError, listed, optional
from scarabs.hashing import fingerprint
from scarabs.job import Generation, Job
from scarabs.language.chat import Template
from scarabs.language.packing import packed, sequences_in, token_column
from scarabs.language.prompts import PROMPT_ROLES, Prompter
from scarabs.language.sources import Named, explained, longest_sequence
from scarabs.language.tokens import Tokens
from scarabs.settings import parse
from scarabs.storage import Place
from scarabs.tasks.base import Findings, Task
from scarabs.tasks.origin import refuse_as_output
from scarabs.tasks.rules import LANGUAGE_COLUMNS, language_model
from scarabs.training.zero import own_settings, uses_deepspeed

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from scarabs.tasks.base import Batch
    from scarabs.tasks.origin import Origin

DEFAULT_LENGTH = 1024
_TOKENS_IN_A_PASS = 4096
_TOKENS_IN_A_WINDOW = 1 << 25


class LanguageTask(Task):
    reads_language = scores_as_trained = True
    scoring_batch_size = 8
    token_columns: ClassVar[tuple[str, ...]] = ("tokens",)
    defaults: ClassVar[dict[str, Any]]

    def __init__(self, tokens: Tokens, columns: dict[str, str], max_length: int, base: str, is_chat: bool) -> None:
        self.tokens, self.names, self.max_length, self.base = tokens, columns, max_length, base
        self.template = Template(tokens.tokenizer)
        self.prompter = Prompter(self.template, is_chat)
        self.overrides: dict[str, Any] = {}  # of the trained model's config that the job started from
        self._layout = "apart"

    # Preparing

    @classmethod
    def named_columns(cls, job: Job) -> dict[str, str]:
        return {role: job.data.columns.get(role, role) for role in LANGUAGE_COLUMNS[cls.name]}

    @classmethod
    @abstractmethod
    def needed_roles(cls, source: Source, names: Mapping[str, str]) -> list[str]: ...

    @classmethod
    def _require(
        cls, sources: Sequence[Source], names: Mapping[str, str], roles: Callable[[Source], list[str]]
    ) -> None:
        for source in sources:
            wanted = [names[role] for role in roles(source)]
            require_columns([source], wanted, f"which {cls.name} reads unless data.columns names another")

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        names, everything = cls.named_columns(job), [source for opened in sources.values() for source in opened]
        cls._require(everything, names, lambda source: [*cls.needed_roles(source, names), *job.data.columns])
        named, overrides = _named(job)
        if named.folder:
            refuse_as_output(named.folder, Place.of(str(job.output_dir)))
        if job.model.lora and not named.has_weights:
            raise InputError(f"model.lora adapts trained weights, and {named.name} has none. Remove it.")
        if uses_deepspeed(job.train):
            if find_spec("deepspeed") is None:
                optional("deepspeed")
            for message in own_settings(job.train)[1]:
                warn(message)
        _max_length(job, named.config(overrides))

    @classmethod
    def starting_point(cls, job: Job) -> dict[str, str]:
        return {"origin": _named(job)[0].identity()}

    @classmethod
    def preparation_settings(cls, job: Job) -> Any:
        return [job.to_dict()["model"], cls.starting_point(job), Tokens.stamp(job, _named(job)[0]), job.seed]

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        (named, overrides), names = _named(job), cls.named_columns(job)
        config = named.config(overrides)
        tokens, notes, warnings = Tokens.of_job(job, named, config, shares, names.get("text"), mapper)
        task = cls(tokens, names, _max_length(job, config), named.identity(), is_chat=False)
        task.overrides = overrides if named.has_weights else {}
        if cls.name != "pretrain" and not named.has_weights:
            warnings.append(f"{named.name} has no weights, so this run starts from random ones.")
        if job.model.lora and named.adapted():
            warnings.append("peft alone cannot load an adapter on an adapter. Use `scarabs export --format merged`.")
        weights = "trained" if named.has_weights else "new"
        table = [
            ["Model", "Weights", "Tokens", "Length"],
            [named.name, weights, f"{len(tokens.tokenizer):,}", f"{task.max_length:,}"],
        ]
        return task, Findings(table, warnings, notes)

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        return self.fit(job, shares, mapper)

    def columns(self, labelled: bool) -> list[str]:
        return []  # which of them are needed depends on the file

    def labelled_columns(self, source: Source) -> list[str]:
        needed = self.needed_roles(source, self.names)
        return [name for role, name in self.names.items() if role in needed or name in source.columns]

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        if labelled:
            self._require(sources, self.names, lambda source: self.needed_roles(source, self.names))
            return
        names = [self.names.get(role, role) for role in PROMPT_ROLES]
        without = [source for source in sources if not set(names).intersection(source.columns)]
        require_columns(without, names[1:2], f"nor one of {listed(names[::2])}, for the model to continue")

    def encode(self, table: pa.Table, labelled: bool) -> pa.Table:
        if labelled:
            return self.encode_examples(table)
        return pa.table({"prompt": token_column(self.prompter.encode(table, self.names))})

    @abstractmethod
    def encode_examples(self, table: pa.Table) -> pa.Table: ...

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        (named, _), train, defaults = _named(job), job.train, dict(self.defaults)
        # A new model, or an adapter, can take far larger steps than trained weights.
        rate = defaults["learning_rate"] * (10 if job.model.lora else 1) if named.has_weights else 2e-3
        defaults |= {
            "learning_rate": rate * {"adamw": 1, "lion": 0.2, "adagrad": 10, "sgd": 100}[train.optimizer],
            "micro_batch_size": max(_TOKENS_IN_A_PASS // self.max_length // len(self.token_columns), 1),
            "epochs": None if train.max_steps is not None else defaults["epochs"],
            "max_grad_norm": 1.0,
            "schedule": "linear",
            "warmup_steps": 0 if named.has_weights and not job.model.lora else 20,
            "early_stopping": 0,
            "betas": (0.9, 0.95) if train.optimizer == "adamw" and not named.has_weights else None,
        }
        name, config = language_model(job)
        return job.updated(
            data={"max_length": self.max_length},
            model={"name": name, "config": config},
            train={key: value for key, value in defaults.items() if getattr(train, key) is None},
        )

    def window_rows(self) -> int:
        return max(_TOKENS_IN_A_WINDOW // self.max_length, 1)

    # Storing

    def _described(self) -> dict[str, Any]:
        return {
            "columns": self.names,
            "max_length": self.max_length,
            "base": self.base,
            "is_chat": self.prompter.is_chat,
        }

    def describe(self, folder: Place) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as local:
            self.tokens.save(Path(local))
            for file in Place.of(local).children():
                file.copy_to(folder / file.name)
        return self._described() | {"new_tokens": self.tokens.new, "config": self.overrides}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        tokens = Tokens.load(folder, described["new_tokens"])
        task = cls(tokens, described["columns"], described["max_length"], described["base"], described["is_chat"])
        task.overrides = described["config"]
        return task

    def identity(self) -> str:
        return fingerprint([self._described() | {"base": None}, self.tokens.digest()])

    # Training

    def new_model(self, job: Job) -> PreTrainedModel:
        from scarabs.language import building

        (named, overrides), flash = _named(job), building.has_flash_attention(job.train.precision)
        if not named.has_weights:
            model = building.drawn(named.config(self.tokens.config_keys() | overrides), named.trusted, flash)
        else:
            model = building.loaded(named, overrides, flash)
            if self.tokens.new:
                building.add_rows(model, self.tokens.new)
        model.generation_config.eos_token_id = self.prompter.stops(model)
        if job.model.lora:
            base = str(named.folder or named.name)
            model = building.with_adapter(model, job.model.lora, base, self.tokens.new)
        return model

    def loads_in_shards(self, job: Job, continues: bool) -> bool:
        """A new model is drawn whole, to start alike on any engine. peft needs whole weights to fold or add rows."""
        if continues and not job.model.lora:
            return True
        named = _named(job)[0]
        return named.has_weights and not named.adapted() and not (job.model.lora and self.tokens.new)

    def load_model(self, folder: Path) -> PreTrainedModel:
        from scarabs.language import building

        return building.loaded(Named(str(folder.resolve()), self.prompter.settings.trust_remote_code), {})

    def continue_model(self, job: Job, folder: Path) -> PreTrainedModel:
        from scarabs.language import building

        named = Named(str(folder.resolve()), job.model.trust_remote_code)
        return building.loaded(named, {}, building.has_flash_attention(job.train.precision), keep_adapter=True)

    def meet(self, model: Any, job: Job | None) -> None:
        from scarabs.language.head import Scoring, keeps_packed_examples_apart, sees_ahead

        was_training, self._layout = model.training, "apart"
        self.prompter.limit = longest_sequence(model.config)
        model.eval()
        if job:
            with explained("the model's first pass", "Check model.config"):
                if sees_ahead(model):
                    raise InputError(f"{job.model.name} sees the tokens that it should predict. Name a causal model.")
        Scoring(model)
        if self.name != "pretrain" and keeps_packed_examples_apart(model):
            self._layout = "flat" if "flash" in str(model.config._attn_implementation) else "rows"
        if job and job.train.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(
                    f"{job.model.name} has no gradient checkpointing. Remove train.gradient_checkpointing."
                )
            model.activation_checkpointing_enable()
        model.train(was_training)

    def collate(self, table: pa.Table) -> Batch:
        import torch

        if "prompt" in table.column_names:
            prompts = sequences_in(table, "prompt")
            return {"prompts": torch.tensor(np.concatenate(prompts)), "lengths": torch.tensor(list(map(len, prompts)))}
        sequences = [tokens for name in self.token_columns for tokens in sequences_in(table, name)]
        batch = packed(sequences, self._layout, self.max_length)
        others = {name: table[name].to_numpy() for name in table.column_names if name not in self.token_columns}
        return {name: torch.tensor(array) for name, array in (batch | others).items()}

    def loss_terms(self, examples: Examples) -> int:
        return sum(int(np.count_nonzero(tokens[1:] >= 0)) for tokens in sequences_in(examples.table, "tokens"))

    def token_count(self, examples: Examples) -> int:
        return sum(len(tokens) - 1 for name in self.token_columns for tokens in sequences_in(examples.table, name))

    def log_probabilities(self, model: Callable[..., Any], batch: Batch, summed: bool = False) -> torch.Tensor:
        from scarabs.language.head import Wanted

        wanted = Wanted(batch["places"], batch["targets"], summed)
        return model(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False, wanted=wanted)

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return -self.log_probabilities(model, batch, summed=True)[0]

    # Scoring

    def observe(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        if "prompts" not in batch:
            return self.observe_examples(model, batch)
        prompts = [prompt.tolist() for prompt in batch["prompts"].split(batch["lengths"].tolist())]
        return {"texts": np.array(self.prompter.continued(model, prompts), object)}

    def observe_examples(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        owners, found = batch["owners"].cpu().numpy(), self.log_probabilities(model, batch).cpu().numpy()
        return {"nats": -np.bincount(owners, found), "tokens": np.bincount(owners)}

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        loss = float(observed["nats"].sum() / observed["tokens"].sum())
        return {"loss": loss, "perplexity": float(np.exp(np.minimum(loss, 700)))}

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        return pa.table({"prediction": pa.array(observed["texts"], pa.string())})

    def with_options(self, options: dict[str, Any]) -> Self:
        given = {key: options.pop(key) for key in Generation.model_fields if key in options}
        task = copy.copy(self)
        task.prompter = replace(self.prompter, settings=parse(Generation, self.prompter.settings.model_dump() | given))
        return task


def _named(job: Job) -> tuple[Named, dict[str, Any]]:
    name, overrides = language_model(job)
    return Named(name, job.model.trust_remote_code), overrides


def _max_length(job: Job, config: Any) -> int:
    limit, stated = longest_sequence(config), job.data.max_length
    if limit and stated and stated > limit:
        raise InputError(
            f"data.max_length is {stated:,}, but {language_model(job)[0]} takes {limit:,} tokens at most. Lower it, or "
            "for a new model raise model.config.max_position_embeddings."
        )
    return stated or min(limit or DEFAULT_LENGTH, DEFAULT_LENGTH)
