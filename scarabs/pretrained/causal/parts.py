"""What `pretrain`, `sft` and `dpo` share: a tokenizer, a causal model from transformers, and generation."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.console import warn
from scarabs.core.errors import InputError, listed, optional
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Generation, Job
from scarabs.core.settings.base import parse
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.data.inputs import require_columns
from scarabs.data.loader import Examples
from scarabs.data.source import Source
from scarabs.data.split_samples import sample_of, tables_of
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.causal.chats.formats import layouts_in
from scarabs.pretrained.causal.chats.turns import ChatWriter
from scarabs.pretrained.causal.packing import packed, sequences_in, token_column, with_last_token_read
from scarabs.pretrained.causal.prompts import PROMPT_ROLES, Prompter
from scarabs.pretrained.heads import CAUSAL
from scarabs.pretrained.model_source import PretrainedTask
from scarabs.pretrained.named import explained, longest_sequence, settled_length
from scarabs.pretrained.tokens import Tokens
from scarabs.pretrained.tying import says_tied
from scarabs.training.engines.deepspeed_settings import own_settings, uses_deepspeed
from scarabs.training.tasks.checks import language_model
from scarabs.training.tasks.task import Findings

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from scarabs.pretrained.causal.auxiliary import BatchTerms, Coefficients
    from scarabs.pretrained.causal.head import Wanted
    from scarabs.training.preparation.origin import Origin
    from scarabs.training.tasks.task import Batch
    from scarabs.training.world import World

DEFAULT_LENGTH = 1024
_TOKENS_IN_A_PASS = 4096
_TOKENS_IN_A_WINDOW = 1 << 25
_TOKENS_COUNTED = 1 << 22  # for the baseline


class LanguageTask(PretrainedTask):
    head, reads = CAUSAL, "documents"
    scores_as_trained = True
    scoring_batch_size = 8
    token_columns: ClassVar[tuple[str, ...]] = ("tokens",)
    ignored: Sequence[str] = ()  # columns, and keys of messages
    _coefficients: Coefficients | None = None  # of the auxiliary terms in the loss of the model being trained
    _terms: BatchTerms | None = None  # of the latest step

    def __init__(self, tokens: Tokens, columns: dict[str, str], max_length: int, base: str, is_chat: bool) -> None:
        self.tokens, self.names, self.max_length, self.base = tokens, columns, max_length, base
        self.prompter = Prompter(ChatWriter(tokens.tokenizer), is_chat)
        self._layout = "apart"

    # Preparing

    @classmethod
    def model_of(cls, job: Job) -> tuple[str, dict[str, Any]]:
        return language_model(job)

    @classmethod
    def named_columns(cls, job: Job) -> dict[str, str]:
        return dict(job.data.columns)

    @classmethod
    @abstractmethod
    def columns_in(cls, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
        """Those that examples are made from. Refuses a source that has too few."""

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        for source in chain.from_iterable(sources.values()):
            cls.require_roles([source], list(job.data.columns.values()))
            cls.columns_in(source, cls.named_columns(job), job.data.ignore)
        super().check_input(job, sources, origin)
        if uses_deepspeed(job.train):
            if find_spec("deepspeed") is None:
                optional("deepspeed")
            for message in own_settings(job.train)[1]:
                warn(message)

    @classmethod
    def check_config(cls, job: Job, config: Any) -> None:
        cls._max_length(job, config)

    @classmethod
    def _max_length(cls, job: Job, config: Any) -> int:
        return settled_length(job.data.max_length, longest_sequence(config), DEFAULT_LENGTH, cls.model_of(job)[0])

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        named, names = cls.pinned(job), cls.named_columns(job)
        config = named.config(cls.model_of(job)[1])
        texts = [names.get("text", "text")] if cls.name == "pretrain" else []
        tokens, notes, warnings = Tokens.of_job(job, named, config, shares, texts, mapper)
        task = cls(tokens, names, cls._max_length(job, config), "", is_chat=False)
        warnings += task.note_start(job, named)
        if cls.name != "pretrain" and not named.has_weights:
            warnings.append(f"{named.name} has no weights, so this run starts from random ones.")
        weights = "trained" if named.has_weights else "new"
        table = [
            ["Model", "Weights", "Tokens", "Length"],
            [cls.model_of(job)[0], weights, f"{len(tokens.tokenizer):,}", f"{task.max_length:,}"],
        ]
        return task, Findings(table, warnings, notes)

    def columns(self, labelled: bool) -> list[str]:
        return []  # which of them are needed depends on the file

    def alternative_inputs(self) -> list[str]:
        return list(dict.fromkeys([*(self.names.get(role, role) for role in PROMPT_ROLES), *PROMPT_ROLES]))

    def labelled_columns(self, source: Source) -> list[str]:
        return self.columns_in(source, self.names, self.ignored)

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        for source in sources:
            if labelled:
                self.labelled_columns(source)
            elif not layouts_in(source.columns, "predict", self.names, self.ignored):
                names = self.alternative_inputs()
                require_columns([source], names[1:2], f"nor one of {listed(names[:3:2])}, for the model to continue")

    def encode(self, table: pa.Table, labelled: bool) -> pa.Table:
        if labelled:
            return self.encode_examples(table)
        return pa.table({"prompt": token_column(self.prompter.encode(table, self.names, self.ignored))})

    @abstractmethod
    def encode_examples(self, table: pa.Table) -> pa.Table: ...

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        own: dict[str, Any] = {"warmup_steps": 0 if self.is_trained and not job.model.lora else 20}
        own |= self.own_defaults(job)
        return self.with_defaults(job, own).updated(data={"max_length": self.max_length})

    def own_defaults(self, job: Job) -> dict[str, Any]:
        return {}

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
        self.tokens.save(folder)
        return self._described() | self.start_described() | {"new_tokens": self.tokens.new}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        tokens = Tokens.load(folder, described["new_tokens"])
        task = cls(tokens, described["columns"], described["max_length"], described["base"], described["is_chat"])
        task.restore_start(described, folder)
        return task

    def identity(self) -> str:
        return fingerprint([self._described() | {"base": None}, self.tokens.digest()])

    # Training

    def new_config_keys(self, config: Any) -> dict[str, Any]:
        return self.tokens.config_keys()

    def new_tokens(self) -> list[int]:
        return self.tokens.new

    def adjust(self, model: Any, job: Job) -> None:
        model.generation_config.eos_token_id = self.prompter.stops(model)

    def loads_in_shards(self, job: Job, continues: bool) -> bool:
        """A new model is drawn whole, to start alike on any engine. peft needs whole weights to fold or add rows."""
        if continues and not job.model.lora:
            return True
        if job.model.lora and job.model.lora.targets and says_tied(self.start_config(job)):
            return False  # it may have to be untied
        named = self.start(job)
        return named.has_weights and not named.adapted() and not (job.model.lora and self.tokens_to_train())

    def meet(self, model: Any, job: Job | None) -> None:
        from scarabs.pretrained.causal.auxiliary import coefficients_of
        from scarabs.pretrained.causal.head import Scoring, sees_ahead

        was_training = model.training
        self.prompter.limit = longest_sequence(model.config)
        model.eval()
        if job:
            with explained("the model's first pass", "Check model.config"):
                if sees_ahead(model):
                    raise InputError(f"{job.model.name} sees the tokens that it should predict. Name a causal model.")
            self._coefficients = coefficients_of(model, job.model.config)
        Scoring(model)
        self._layout = self._choose_attention(model, job)
        super().meet(model, job)
        model.train(was_training)

    def _choose_attention(self, model: Any, job: Job | None) -> str:
        """Gives the model the fastest attention for training. Returns the layout that keeps its examples apart."""
        import torch

        from scarabs.pretrained.causal.attention import attend_by_example, attend_with_flash, uses_flash
        from scarabs.pretrained.causal.head import keeps_packed_examples_apart

        packs = self.name != "pretrain"
        if packs and not uses_flash(model):  # in fp32, where the trial sees the most
            packs = keeps_packed_examples_apart(model)
        if job and job.train.precision != "fp32":
            attend_with_flash(model)
        if not packs:
            return "apart"
        if not uses_flash(model):
            return "masked" if job and attend_by_example(model) else "rows"
        is_fp16 = job and job.train.precision == "fp16"
        with torch.autocast(model.device.type, torch.float16 if is_fp16 else torch.bfloat16):
            return "flat" if keeps_packed_examples_apart(model) else "apart"

    def collate(self, table: pa.Table, reads_last_tokens: bool = False) -> Batch:
        import torch

        from scarabs.pretrained.causal.attention import boundaries

        if "prompt" in table.column_names:
            prompts = sequences_in(table, "prompt")
            return {"prompts": torch.tensor(np.concatenate(prompts)), "lengths": torch.tensor(list(map(len, prompts)))}
        sequences = [tokens for name in self.token_columns for tokens in sequences_in(table, name)]
        if reads_last_tokens:
            sequences = [with_last_token_read(tokens, self.max_length) for tokens in sequences]
        arrays = packed(sequences, self._layout, self.max_length)
        others = {name: table[name].to_numpy() for name in table.column_names if name not in self.token_columns}
        batch = {name: torch.tensor(array) for name, array in (arrays | others).items()}
        return batch | boundaries(arrays["position_ids"]) if self._layout == "flat" else batch

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        """transformers takes its auxiliary terms over every token, the last one too."""
        return lambda examples, epoch: self.collate(examples.table, reads_last_tokens=self.needs_survey)

    def loss_terms(self, examples: Examples) -> int:
        return sum(int(np.count_nonzero(tokens[1:] >= 0)) for tokens in sequences_in(examples.table, "tokens"))

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        """Each pass casts all weights and adds to all gradients, so short examples go together."""
        lengths = sum(pc.list_value_length(examples.table[name]).to_numpy() - 1 for name in self.token_columns)
        return examples.cut(size or max(int((np.sort(lengths)[::-1].cumsum() <= _TOKENS_IN_A_PASS).sum()), 1))

    def token_count(self, examples: Examples) -> int:
        return sum(len(tokens) - 1 for name in self.token_columns for tokens in sequences_in(examples.table, name))

    def _run(self, model: Callable[..., Any], batch: Batch, wanted: Wanted) -> Any:
        from scarabs.pretrained.causal.attention import BOUNDARY_KEYS

        inputs = {name: batch[name] for name in ("input_ids", "position_ids", *BOUNDARY_KEYS) if name in batch}
        if wanted.term_of and self._coefficients and self._coefficients.balance:
            inputs["output_router_logits"] = True
        return model(**inputs, use_cache=False, wanted=wanted)

    def log_probabilities(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        from scarabs.pretrained.causal.head import Wanted

        return self._run(model, batch, Wanted(batch["places"], batch["targets"], summed=False))

    @property
    def needs_survey(self) -> bool:
        return bool(self._coefficients)

    def survey(
        self, model: Any, batches: Sequence[Batch], stand_ins: Sequence[bool], terms: int, world: World
    ) -> list[Batch]:
        from scarabs.pretrained.causal.auxiliary import BatchTerms
        from scarabs.pretrained.causal.head import Wanted

        assert self._coefficients
        for batch, is_stand_in in zip(batches, stand_ins, strict=True):
            batch["is_token"] &= not is_stand_in
        (tokens,) = world.add_counts([sum(int(batch["is_token"].sum()) for batch in batches)])
        self._terms = BatchTerms(self._coefficients, tokens, world)
        if self._coefficients.balance:
            for batch in batches[1:]:
                count = partial(self._terms.count, batch["is_token"])
                self._run(model, batch, Wanted(batch["places"][:1], batch["targets"][:1], False, count))
        return [batch | {"loss_terms": max(terms, 1)} for batch in batches]

    def training_pass(self, model: Callable[..., Any], batch: Batch, summed: bool) -> tuple[torch.Tensor, Any]:
        """The targets' log-probabilities, and what the pass adds to the summed loss for the model's auxiliary terms."""
        from scarabs.pretrained.causal.head import Wanted

        wanted = Wanted(batch["places"], batch["targets"], summed)
        if not (self._terms and "loss_terms" in batch):
            return self._run(model, batch, wanted), 0.0
        share, needs_logits = partial(self._terms.share, batch["is_token"]), bool(self._terms.coefficients.z_loss)
        found, term = self._run(model, batch, wanted._replace(term_of=share, needs_logits=needs_logits))
        return found, term * batch["loss_terms"]

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        found, auxiliary = self.training_pass(model, batch, summed=True)
        return auxiliary - found[0]

    def training_metrics(self) -> dict[str, float | None]:
        return self._terms.metrics() if self._terms else {}

    def spelt_out(self, example: pa.Table) -> list[tuple[str, bool]]:
        runs = []
        for tokens in (tokens for name in self.token_columns for tokens in sequences_in(example, name)):
            is_learnt = np.append(False, tokens[1:] >= 0)  # nothing comes before the first
            for places in np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(is_learnt)) + 1):
                text = self.tokens.tokenizer.decode(np.maximum(tokens, ~tokens)[places].tolist())
                runs.append((text, bool(is_learnt[places[0]])))
            runs.append(("\n", False))
        return runs[:-1]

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

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None]:
        """Each token by its frequency among the targets of training, with one added to every count."""
        rows = max(_TOKENS_COUNTED // self.max_length, 1)
        counts = 1 + np.bincount(_targets(sample_of(train, rows)), minlength=len(self.tokens.tokenizer))
        nats = -np.log(counts / counts.sum())
        parts = [self.observe_unigrams(examples, nats) for examples in tables_of(valid, rows)]
        return self.metrics({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    def observe_unigrams(self, examples: pa.Table, nats: np.ndarray) -> dict[str, np.ndarray]:
        """The sums that `metrics` needs, where each token costs its `nats` wherever it stands."""
        targets = _targets(examples)
        return {"nats": nats[targets].sum(keepdims=True), "tokens": np.array([len(targets)])}

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        return pa.table({"prediction": pa.array(observed["texts"], pa.string())})

    def with_options(self, options: dict[str, Any]) -> Self:
        given = {key: options.pop(key) for key in Generation.model_fields if key in options}
        task = copy.copy(self)
        task.prompter = replace(self.prompter, settings=parse(Generation, self.prompter.settings.model_dump() | given))
        task.is_trusted = task.prompter.settings.trust_remote_code
        return task


def _targets(examples: pa.Table) -> np.ndarray:
    """The tokens that the loss is on."""
    following = np.concatenate([tokens[1:] for tokens in sequences_in(examples, "tokens")])
    return following[following >= 0]
