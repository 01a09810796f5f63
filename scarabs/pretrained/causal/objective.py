"""Predicting the next token: the objective of `sft`, on which those of `pretrain` and `dpo` build."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.loader import Examples
from scarabs.data.split_samples import sample_of, tables_of
from scarabs.pretrained.causal.encoder import CausalEncoder
from scarabs.pretrained.causal.model_source import CausalModel
from scarabs.pretrained.causal.packing import packed, sequences_in, with_last_token_read
from scarabs.pretrained.named import explained, longest_sequence
from scarabs.training.tasks.objective import Batch, Metrics, Objective, Observed

if TYPE_CHECKING:
    import torch

    from scarabs.pretrained.causal.auxiliary import BatchTerms, Coefficients
    from scarabs.pretrained.causal.head import Wanted
    from scarabs.training.world import World


_TOKENS_IN_A_PASS = 4096
_TOKENS_COUNTED = 1 << 22  # for the baseline


class NextTokens(Objective):
    encoder: CausalEncoder
    model_source: CausalModel
    metric_signs: Mapping[str, int] = {"loss": -1, "perplexity": -1}
    defaults: Mapping[str, Any] = {"batch_size": 16, "learning_rate": 2e-5, "epochs": 2}
    scoring_batch_size = 8
    scores_as_trained, takes_own_metrics = True, False
    packs = True  # whether several examples share a sequence, where the model keeps them apart
    _layout = "apart"  # see `packed`
    _coefficients: Coefficients | None = None  # of the auxiliary terms in the loss of the model being trained
    _terms: BatchTerms | None = None  # of the latest step

    def adjust(self, model: Any, job: Job) -> None:
        model.generation_config.eos_token_id = self.encoder.prompter.stops(model)

    def configure(self, model: Any, job: Job | None) -> None:
        from scarabs.pretrained.causal.auxiliary import coefficients_of
        from scarabs.pretrained.causal.head import Scoring, sees_ahead

        was_training = model.training
        self.encoder.prompter.limit = longest_sequence(model.config)
        model.eval()
        if job:
            with explained("the model's first pass", "Check model.config"):
                if sees_ahead(model):
                    raise InputError(f"{job.model.name} sees the tokens that it should predict. Name a causal model.")
            self._coefficients = coefficients_of(model, job.model.config)
        Scoring(model)
        self._layout = self._choose_attention(model, job)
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

        from scarabs.pretrained.causal.attention import boundaries

        if "prompt" in table.column_names:
            prompts = sequences_in(table, "prompt")
            return {"prompts": torch.tensor(np.concatenate(prompts)), "lengths": torch.tensor(list(map(len, prompts)))}
        sequences = [tokens for name in self.encoder.token_columns for tokens in sequences_in(table, name)]
        if reads_last_tokens:
            sequences = [with_last_token_read(tokens, self.encoder.max_length) for tokens in sequences]
        arrays = packed(sequences, self._layout, self.encoder.max_length)
        others = {name: table[name].to_numpy() for name in table.column_names if name not in self.encoder.token_columns}
        batch = {name: torch.tensor(array) for name, array in (arrays | others).items()}
        return batch | boundaries(arrays["position_ids"]) if self._layout == "flat" else batch

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        """transformers takes its auxiliary terms over every token, the last one too."""
        return lambda examples, epoch: self.collate(examples.table, reads_last_tokens=self.prepares_batches())

    def loss_terms(self, examples: Examples) -> int:
        return sum(int(np.count_nonzero(tokens[1:] >= 0)) for tokens in sequences_in(examples.table, "tokens"))

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        """Each pass casts all weights and adds to all gradients, so short examples go together."""
        lengths = sum(pc.list_value_length(examples.table[name]).to_numpy() - 1 for name in self.encoder.token_columns)
        return examples.cut(size or max(int((np.sort(lengths)[::-1].cumsum() <= _TOKENS_IN_A_PASS).sum()), 1))

    def token_count(self, examples: Examples) -> int:
        columns = self.encoder.token_columns
        return sum(len(tokens) - 1 for name in columns for tokens in sequences_in(examples.table, name))

    def _run(self, model: Callable[..., Any], batch: Batch, wanted: Wanted) -> Any:
        from scarabs.pretrained.causal.attention import BOUNDARY_KEYS

        inputs = {name: batch[name] for name in ("input_ids", "position_ids", *BOUNDARY_KEYS) if name in batch}
        if wanted.term_of and self._coefficients and self._coefficients.balance:
            inputs["output_router_logits"] = True
        return model(**inputs, use_cache=False, wanted=wanted)

    def log_probabilities(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        from scarabs.pretrained.causal.head import Wanted

        return self._run(model, batch, Wanted(batch["places"], batch["targets"], summed=False))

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

    def training_metrics(self) -> Metrics:
        return self._terms.metrics() if self._terms else {}

    # Scoring

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        if "prompts" not in batch:
            return self.observe_examples(model, batch)
        prompts = [prompt.tolist() for prompt in batch["prompts"].split(batch["lengths"].tolist())]
        return {"texts": np.array(self.encoder.prompter.continued(model, prompts), object)}

    def observe_examples(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        owners, found = batch["owners"].cpu().numpy(), self.log_probabilities(model, batch).cpu().numpy()
        return {"nats": -np.bincount(owners, found), "tokens": np.bincount(owners)}

    def metrics(self, observed: Observed) -> Metrics:
        loss = float(observed["nats"].sum() / observed["tokens"].sum())
        return {"loss": loss, "perplexity": float(np.exp(np.minimum(loss, 700)))}

    def baseline(self, train: Split, valid: Split) -> Metrics:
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
        return pa.table({"prediction": pa.array(observed["texts"], pa.string())})


def _targets(examples: pa.Table) -> np.ndarray:
    """The tokens that the loss is on."""
    following = np.concatenate([tokens[1:] for tokens in sequences_in(examples, "tokens")])
    return following[following >= 0]
