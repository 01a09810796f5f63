"""Predicting the next token: what the objectives of all causal language models build on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.metrics import perplexity
from scarabs.data.cache import Split
from scarabs.data.loader import Examples
from scarabs.data.split_samples import sample_of, tables_of
from scarabs.pretrained.causal.encoder import CausalEncoder
from scarabs.pretrained.causal.grader import Grader
from scarabs.pretrained.causal.grading import Grading, check_grading_keys
from scarabs.pretrained.causal.matching import MATCHES
from scarabs.pretrained.causal.model_source import CausalModel
from scarabs.pretrained.causal.other_models import check_teacher
from scarabs.pretrained.causal.packing import TOKENS_IN_A_PASS, packed, sequences_in, with_last_token_read
from scarabs.pretrained.causal.questions import questions_in
from scarabs.pretrained.named import explained, longest_sequence
from scarabs.training.tasks.objective import Batch, Metrics, Objective, Observed

if TYPE_CHECKING:
    import torch

    from scarabs.pretrained.causal.answerer import Answerer
    from scarabs.pretrained.causal.auxiliary import BatchTerms, Coefficients
    from scarabs.pretrained.causal.head import Wanted
    from scarabs.pretrained.causal.teacher import Teacher
    from scarabs.training.world import World


TEACHER_LOSS = "distillation_loss"
_QUESTIONS_AT_ONCE = 64
_TOKENS_COUNTED = 1 << 22  # for the baseline


class NextTokens(Objective):
    encoder: CausalEncoder
    model_source: CausalModel
    usual_signs: Mapping[str, int] = {"loss": -1, "perplexity": -1}  # of the metrics that every job has
    defining_keys: Mapping[str, Sequence[str]] = {
        "reward": ("train.rewards", "train.reward_weights", "train.pattern"),
        TEACHER_LOSS: ("train.temperature", "train.teacher_weight", "model.teacher"),
    }
    defaults: Mapping[str, Any] = {"batch_size": 16, "learning_rate": 2e-5, "epochs": 2}
    small_model_rate: float | None = None  # for a hidden size under 1,024, which hardly moves at the usual rate
    stored: tuple[str, ...] = ("has_teacher",)
    has_teacher = False
    key_groups: Collection[str] = ("answers",)
    scores_as_trained = True
    temperature = 1.0  # of the probabilities that the loss is on
    packs = True  # whether several examples share a sequence, where the model keeps them apart
    _layout = "apart"  # see `packed`
    _coefficients: Coefficients | None = None  # of the auxiliary terms in the loss of the model being trained
    _terms: BatchTerms | None = None  # of the latest step
    _teacher: Teacher | None = None
    _grader: Grader | None = None
    _answerer: Answerer | None = None
    _precision = "fp32"  # of the run, for the models that it only reads
    _micro_batch_size: int | None = None

    @property
    def metric_signs(self) -> Mapping[str, int]:  # type: ignore[override]
        """What a job asks to have measured comes first, and so chooses the best model."""
        of_answers = self.encoder.grading.metric_signs if self.encoder.grading else {}
        return {**of_answers, **({TEACHER_LOSS: -1} if self.has_teacher else {}), **self.usual_signs}

    @property
    def scoring_batch_size(self) -> int:  # type: ignore[override]
        return _QUESTIONS_AT_ONCE if self.encoder.grading else 8

    def possible_metrics(self, job: Job) -> Collection[str]:
        names = [*self.usual_signs, *([TEACHER_LOSS] if job.model.teacher else [])]
        if not self.takes_own_metrics:
            return names
        return [*(grading.metric_signs if (grading := Grading.of(job)) else ()), *names, *MATCHES]

    def check_job(self, job: Job) -> None:
        check_grading_keys(job)
        for key in ("train.teacher_weight", "train.temperature"):
            if "teacher" in self.key_groups and not (job.model.teacher or job.is_default(key)):
                raise InputError(f"{key} has no effect: it belongs to model.teacher, which is unset. Remove it.")

    def cache_settings(self, job: Job) -> Any:
        return asdict(grading) if (grading := Grading.of(job)) else None

    def fit(self, job: Job) -> None:
        self.has_teacher = bool(job.model.teacher)

    def train_defaults(self, job: Job) -> Mapping[str, Any]:
        if Grading.of(job) and not self.encoder.grading:  # the run has the preprocessing that it began with
            raise InputError("A run that an earlier release began cannot score generated answers. Unset train.metrics.")
        if job.model.teacher:
            check_teacher(job, self.encoder.tokens.tokenizer, self.encoder.max_length)
        if self.small_model_rate is None:
            return self.defaults
        is_small = getattr(self.model_source.start_config(job).get_text_config(), "hidden_size", 1024) < 1024
        return {**self.defaults, "learning_rate": self.small_model_rate} if is_small else self.defaults

    def adjust(self, model: Any, job: Job) -> None:
        model.generation_config.eos_token_id = self.encoder.prompter.stops(model)

    def configure(self, model: Any, job: Job | None) -> None:
        from scarabs.pretrained.causal.auxiliary import coefficients_of
        from scarabs.pretrained.causal.head import Scoring, sees_ahead

        was_training, self._answerer = model.training, None
        self.encoder.prompter.limit = longest_sequence(model.config)
        model.eval()
        if job:
            self._precision, self._micro_batch_size = job.train.precision, job.train.micro_batch_size
            self.model_source.is_trusted = job.model.trust_remote_code
            with explained("the model's first pass", "Check model.config"):
                if sees_ahead(model):
                    raise InputError(f"{job.model.name} sees the tokens that it should predict. Name a causal model.")
            self._coefficients = coefficients_of(model, job.model.config)
        Scoring(model)
        self._layout = self._choose_attention(model, job)
        if job and job.model.teacher:
            from scarabs.pretrained.causal.teacher import Teacher

            self._teacher = self._teacher or Teacher(job, model)
            self._layout = self._layout if self._teacher.takes_packed_examples else "apart"
        model.train(was_training)

    def _choose_attention(self, model: Any, job: Job | None) -> str:
        """Gives the model the fastest attention for training. Returns the layout that keeps its examples apart."""
        import torch

        from scarabs.pretrained.causal.attention import attend_by_example, attend_with_flash, uses_flash
        from scarabs.pretrained.causal.head import keeps_packed_examples_apart

        packs = self.packs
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

    # Training

    def collate(self, table: pa.Table, reads_last_tokens: bool = False) -> Batch:
        import torch

        if "prompt" in table.column_names:
            prompts = sequences_in(table, "prompt")
            return {"prompts": torch.tensor(np.concatenate(prompts)), "lengths": torch.tensor(list(map(len, prompts)))}
        sequences = [tokens for name in self.encoder.token_columns for tokens in sequences_in(table, name)]
        if reads_last_tokens:
            sequences = [with_last_token_read(tokens, self.encoder.max_length) for tokens in sequences]
        numbers = [field.name for field in table.schema if pa.types.is_primitive(field.type)]
        batch = self.batch_of(sequences) | {name: torch.tensor(table[name].to_numpy()) for name in numbers}
        return batch | {"questions": questions} if (questions := questions_in(table)) else batch

    def batch_of(self, sequences: Sequence[np.ndarray]) -> Batch:
        import torch

        from scarabs.pretrained.causal.attention import boundaries

        arrays = packed(sequences, self._layout, self.encoder.max_length)
        batch = {name: torch.tensor(array) for name, array in arrays.items()}
        return batch | boundaries(arrays["position_ids"]) if self._layout == "flat" else batch

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        """transformers takes its auxiliary terms over every token, the last one too."""
        return lambda examples, epoch: self.collate(examples.table, reads_last_tokens=self.prepares_batches())

    def loss_terms(self, examples: Examples) -> int:
        return sum(int(np.count_nonzero(tokens[1:] >= 0)) for tokens in sequences_in(examples.table, "tokens"))

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        """Each pass casts all weights and adds to all gradients, so short examples go together."""
        lengths = sum(pc.list_value_length(examples.table[name]).to_numpy() - 1 for name in self.encoder.token_columns)
        return examples.cut(size or max(int((np.sort(lengths)[::-1].cumsum() <= TOKENS_IN_A_PASS).sum()), 1))

    def token_count(self, examples: Examples) -> int:
        columns = self.encoder.token_columns
        return sum(len(tokens) - 1 for name in columns for tokens in sequences_in(examples.table, name))

    def _run(self, model: Callable[..., Any], batch: Batch, wanted: Wanted) -> Any:
        inputs = _inputs(batch)
        if wanted.term_of and self._coefficients and self._coefficients.balance:
            inputs["output_router_logits"] = True
        return model(**inputs, use_cache=False, wanted=wanted)

    def log_probabilities(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return self._run(model, batch, self._wanted(batch, summed=False))

    def _wanted(self, batch: Batch, summed: bool) -> Wanted:
        from scarabs.pretrained.causal.head import Wanted

        return Wanted(batch["places"], batch["targets"], summed, temperature=self.temperature)

    def _taught(self, wanted: Wanted, batch: Batch) -> Wanted:
        """With a teacher, each token's negated loss takes the place of its log-probability."""
        return self._teacher.teaching(wanted, _inputs(batch)) if self._teacher else wanted

    def prepares_batches(self) -> bool:
        """The auxiliary terms of a mixture of experts are taken over the whole batch."""
        return bool(self._coefficients)

    def prepare_batches(
        self, model: Any, batches: Sequence[Batch], dummies: Sequence[bool], terms: int, world: World
    ) -> list[Batch]:
        from scarabs.pretrained.causal.auxiliary import BatchTerms
        from scarabs.pretrained.causal.head import Wanted

        assert self._coefficients
        for batch, is_dummy in zip(batches, dummies, strict=True):
            batch["is_token"] &= not is_dummy
        (tokens,) = world.add_counts([sum(int(batch["is_token"].sum()) for batch in batches)])
        self._terms = BatchTerms(self._coefficients, tokens, world)
        if self._coefficients.balance:
            for batch in batches[1:]:
                count = partial(self._terms.count, batch["is_token"])
                self._run(model, batch, Wanted(batch["places"][:1], batch["targets"][:1], False, count))
        return [batch | {"loss_terms": max(terms, 1)} for batch in batches]

    def training_pass(self, model: Callable[..., Any], batch: Batch, summed: bool) -> tuple[torch.Tensor, Any]:
        """The targets' log-probabilities, and what the pass adds to the summed loss for the model's auxiliary terms."""
        wanted = self._taught(self._wanted(batch, summed), batch)
        if not (self._terms and "loss_terms" in batch):
            return self._run(model, batch, wanted), 0.0
        share, needs_logits = partial(self._terms.share, batch["is_token"]), bool(self._terms.coefficients.z_loss)
        found, term = self._run(model, batch, wanted._replace(term_of=share, needs_logits=needs_logits))
        return found, term * batch["loss_terms"]

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        found, auxiliary = self.training_pass(model, batch, summed=True)
        return auxiliary - found[0]

    def training_metrics(self) -> Metrics:
        return self._terms.metrics() if self._terms else {}

    # Scoring

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        if "prompts" not in batch:
            of_answers = self.answerer(model).observe(batch["questions"]) if "questions" in batch else {}
            return self.observe_examples(model, batch) | self._observe_teacher(model, batch) | of_answers
        prompts = [prompt.tolist() for prompt in batch["prompts"].split(batch["lengths"].tolist())]
        return {"texts": np.array(self.encoder.prompter.continued(model, prompts), object)}

    def answerer(self, model: Any) -> Answerer:
        from scarabs.pretrained.causal.answerer import Answerer

        grading = self.encoder.grading
        assert grading
        if not (self._grader and self._grader.grading == grading):
            self._grader = Grader(grading, model, self._precision, self.model_source.is_trusted)
        if not (self._answerer and self._answerer.grader is self._grader):
            self._answerer = Answerer(model, self.encoder.prompter, self._grader)
        return self._answerer

    def probe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        """This needs no other model, and generates nothing."""
        return self.observe_examples(model, batch)

    def _observe_teacher(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        """Only a run has its teacher at hand."""
        if not self._teacher:
            return {}
        found = self._run(model, batch, self._taught(self._wanted(batch, summed=False), batch))
        return {TEACHER_LOSS: -np.bincount(batch["owners"].cpu().numpy(), found.cpu().numpy())}

    def observe_examples(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        owners, found = batch["owners"].cpu().numpy(), self.log_probabilities(model, batch).cpu().numpy()
        return {"nats": -np.bincount(owners, found), "tokens": np.bincount(owners)}

    def metrics(self, observed: Observed) -> Metrics:
        grading = self.encoder.grading
        return (grading.metrics(observed) if grading and "lengths" in observed else {}) | self.usual_metrics(observed)

    def usual_metrics(self, observed: Observed) -> Metrics:
        loss = float(observed["nats"].sum() / observed["tokens"].sum())
        metrics: Metrics = {"loss": loss, "perplexity": perplexity(loss)}
        if TEACHER_LOSS in observed:
            return {TEACHER_LOSS: float(observed[TEACHER_LOSS].sum() / observed["tokens"].sum())} | metrics
        return metrics

    def baseline(self, train: Split, valid: Split) -> Metrics | None:
        """Each token by its frequency among the targets of training, with one added to every count."""
        rows = max(_TOKENS_COUNTED // self.encoder.max_length, 1)
        counts = 1 + np.bincount(_targets(sample_of(train, rows)), minlength=len(self.encoder.tokens.tokenizer))
        nats = -np.log(counts / counts.sum())
        parts = [self.observe_unigrams(examples, nats) for examples in tables_of(valid, rows)]
        return self.metrics({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    def observe_unigrams(self, examples: pa.Table, nats: np.ndarray) -> dict[str, np.ndarray]:
        """The sums that `metrics` needs, where each token costs its `nats` wherever it stands."""
        targets = _targets(examples)
        return {"nats": nats[targets].sum(keepdims=True), "tokens": np.array([len(targets)])}

    def predictions(self, observed: Observed) -> pa.Table:
        table = pa.table({"prediction": pa.array(observed["texts"], pa.string())})
        return table.filter(observed["lengths"] > 0) if "lengths" in observed else table

    def truths(self, observed: Observed) -> dict[str, Any]:
        return {"label": observed["labels"][observed["lengths"] > 0]}


def _inputs(batch: Batch) -> Batch:
    from scarabs.pretrained.causal.attention import BOUNDARY_KEYS

    names = ("input_ids", "position_ids", "attention_mask", *BOUNDARY_KEYS)
    return {name: batch[name] for name in names if name in batch}


def sums_by_sequence(found: torch.Tensor, batch: Batch, sequences: int) -> torch.Tensor:
    """Of a value for each target, in double precision."""
    from scarabs.models.layers.sums import add_at

    return add_at(found.double().new_zeros(sequences), batch["owners"], found.double())


def _targets(examples: pa.Table) -> np.ndarray:
    """The tokens that the loss is on."""
    following = np.concatenate([tokens[1:] for tokens in sequences_in(examples, "tokens")])
    return following[following >= 0]
