"""Group relative policy optimisation (Shao et al. 2024), with the token-level loss of DAPO (Yu et al. 2025).

Several answers are sampled for each prompt. Those with a higher reward than their group's mean become likelier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.loader import Examples
from scarabs.pretrained.causal.grading import MAX_NEW_TOKENS
from scarabs.pretrained.causal.grpo_rows import prompt_encoder
from scarabs.pretrained.causal.model_source import CausalModel
from scarabs.pretrained.causal.objective import NextTokens
from scarabs.pretrained.causal.other_models import frozen_model
from scarabs.pretrained.causal.packing import (
    TOKENS_IN_A_PASS,
    sequences_in,
    split_answer,
    token_column,
    with_shared_prompts,
)
from scarabs.pretrained.causal.questions import questions_in
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from scarabs.pretrained.causal.answerer import Answerer
    from scarabs.pretrained.causal.decoding import Group
    from scarabs.training.world import World

CLIP = 0.2
_LEAST_DEVIATION = 1e-4
_PROBED_TOKENS = 64


def grpo() -> Task:
    source = CausalModel(compares=True, has_reference=lambda job: bool(job.train.beta))
    return Task("grpo", prompt_encoder(), source, GroupRelative(), "text-generation")


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """Both are (groups, answers)."""
    centred = np.where(np.ptp(rewards, axis=1, keepdims=True) > 0, rewards - rewards.mean(1, keepdims=True), 0)
    return centred / (rewards.std(1, ddof=1, keepdims=True) + _LEAST_DEVIATION)


class GroupRelative(NextTokens):
    key_groups = (*NextTokens.key_groups, "beta", "temperature")
    usual_signs: Mapping[str, int] = {}
    defaults: Mapping[str, Any] = {
        "batch_size": 8,
        "learning_rate": 1e-6,
        "epochs": 1,
        "beta": 0.0,
        "max_new_tokens": MAX_NEW_TOKENS,
        "log_every": 1,
    }
    small_model_rate = 1e-5
    stored = ("reference", "temperature")
    reference: str | None  # names the model that training started from, if there is a KL term
    _job: Job
    _shares_prompts = False
    _reference_model: Any = None
    _divergence: Tensor  # of the latest step: the sum over this worker's tokens, and their number
    _world: World

    def check_job(self, job: Job) -> None:
        if not job.train.rewards:
            raise InputError(
                "grpo learns from train.rewards, which is unset. Name exact_match, number_match, pattern_match, a "
                "function of your own or a reward model."
            )
        super().check_job(job)

    def cache_settings(self, job: Job) -> Any:
        return [super().cache_settings(job), bool(job.train.beta), job.train.temperature]

    def fit(self, job: Job) -> None:
        self.reference = self.model_source.model_of(job)[0] if job.train.beta else None
        self.temperature = job.train.temperature

    def configure(self, model: Any, job: Job | None) -> None:
        from scarabs.pretrained.causal.head import takes_shared_prompts

        super().configure(model, job)
        if job:
            self._job, was_training = job, model.training
            # A mixture of experts balances its load over all tokens, with each prompt as often as it is answered.
            may_share = self._layout == "masked" and not self._coefficients
            self._shares_prompts = may_share and takes_shared_prompts(model.eval())
            model.train(was_training)

    # Sampling

    def prepares_examples(self) -> bool:
        return True

    def prepare_examples(self, model: Any, examples: Examples, world: World) -> tuple[Examples, dict[str, float]]:
        """One example for each sampled answer."""
        import torch

        train, answerer = self._job.train, self.answerer(model)
        grader = answerer.grader
        questions = [question for question in questions_in(examples.table) if question]
        seeds = [(self._job.seed, examples.step, row) for row in examples.rows.tolist()]
        groups, texts = answerer.answers(questions, train.generations, train.temperature, seeds)
        scores = world.run_on_each(lambda: np.array(list(map(grader.scores, questions, texts))))
        advantages = advantages_of(grader.grading.total(scores))
        sequences = [np.append(~np.array(group.prompt), answer) for group in groups for answer in group.answers]
        table = pa.table({"tokens": token_column(sequences), "advantage": advantages.ravel().astype(np.float32)})
        sampled = replace(examples, table=table, rows=np.arange(len(table)))
        if train.iterations > 1:
            sampled = self._with_scores(sampled, "sampled_with", model)
        if train.beta:
            with self._as_at_the_start(model) as reference:
                sampled = self._with_scores(sampled, "reference", reference)
            self._divergence, self._world = torch.zeros(2, device=world.device), world
        return sampled, _figures(answerer, groups, scores, advantages, examples.is_dummy, world)

    @contextmanager
    def _as_at_the_start(self, model: Any) -> Iterator[Any]:
        """An adapter is switched off. A whole model has a frozen copy."""
        from scarabs.pretrained.causal.attention import attend_like
        from scarabs.pretrained.causal.head import Scoring

        if self._job.model.lora:
            with model.disable_adapter():
                yield model
            return
        if self._reference_model is None:
            source = self.model_source
            self._reference_model = frozen_model(source.start(self._job), model, self._precision, source)
            Scoring(self._reference_model)
            attend_like(self._reference_model, model)
        yield self._reference_model

    def _with_scores(self, examples: Examples, name: str, model: Any) -> Examples:
        """With a column of the log-probabilities that a model gives the tokens of the answers that are trained on."""
        from scarabs.pretrained.causal.sampling import unequal_passes
        from scarabs.training.world import on_device

        found = [np.zeros(0, np.float32)] * len(examples)
        with unequal_passes(model):
            for part in self.passes(examples, self._micro_batch_size):
                batch = on_device(self._answer_batch(part.table), model.device)
                by_answer = self.log_probabilities(model, batch).cpu().split(batch["owners"].bincount().tolist())
                for row, own in zip(part.rows, by_answer, strict=True):
                    found[row] = own.numpy()
        return examples.with_column(name, pa.array(found, pa.large_list(pa.float32())))

    # Learning

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        """Answers without an advantage have no gradient, and only count among the `loss_terms`."""
        if "advantage" not in examples.table.column_names:  # prompts, in validation
            return examples.cut(size or len(examples))
        if not (self._job.train.beta or self._coefficients):
            kept = np.flatnonzero(examples.table["advantage"].to_numpy())
            kept = kept if len(kept) else np.zeros(1, int)
            examples = replace(examples, table=examples.table.take(kept), rows=examples.rows[kept])
        if size or not self._shares_prompts:
            return super().passes(examples, size)
        edges = _pass_edges(sequences_in(examples.table, "tokens"))
        return [examples.slice(start, end) for start, end in pairwise(edges)]

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        def collate(examples: Examples, epoch: int) -> Batch:
            return self._answer_batch(examples.table, self.prepares_batches()) | {"is_dummy": examples.is_dummy}

        return collate

    def _answer_batch(self, table: pa.Table, reads_last_tokens: bool = False) -> Batch:
        import torch

        if self._shares_prompts:
            arrays = with_shared_prompts(sequences_in(table, "tokens")) | {"advantage": table["advantage"].to_numpy()}
            batch = {name: torch.tensor(array) for name, array in arrays.items()}
        else:
            batch = super().collate(table, reads_last_tokens)
        names = [name for name in ("sampled_with", "reference") if name in table.column_names]
        return batch | {name: torch.tensor(np.concatenate(sequences_in(table, name))) for name in names}

    def loss(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        found, auxiliary = self.training_pass(model, batch, summed=False)
        advantages = batch["advantage"][batch["owners"]]
        ratios = (found - batch.get("sampled_with", found.detach())).exp()
        losses = -(ratios * advantages).minimum(ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        if "reference" in batch:
            # Schulman's estimate of the KL divergence. With the ratio, its gradient is unbiased too.
            gaps = batch["reference"] - found
            divergences = ratios * (gaps.exp() - gaps - 1)
            losses = losses + self._job.train.beta * divergences
            if not batch["is_dummy"]:
                self._divergence[0] += divergences.detach().sum()
                self._divergence[1] += len(divergences)
        return auxiliary + losses.sum()

    def training_metrics(self) -> Metrics:
        if not self.reference:
            return super().training_metrics()
        total, tokens = self._world.add(self._divergence.clone()).tolist()
        return {**super().training_metrics(), "kl": total / tokens}

    # Scoring

    def take_options(self, options: dict[str, Any]) -> None:
        if not self.encoder.grading:
            raise InputError("A model of grpo is scored by its rewards alone. Name at least one in rewards=[...].")

    def collate(self, table: pa.Table, reads_last_tokens: bool = False) -> Batch:
        if "prompt" in table.column_names:
            return super().collate(table)
        return {"questions": questions_in(table)}

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        if "questions" in batch:
            return self.answerer(model).observe(batch["questions"])
        return super().observe(model, batch)

    def probe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        """How likely the model finds the end of each prompt. A generated answer could turn on a rounding error."""
        from scarabs.training.world import on_device

        ends = [np.array([0, *question.tokens[-_PROBED_TOKENS:]]) for question in batch["questions"]]
        return self.observe_examples(model, on_device(self.batch_of(ends), model.device))

    def usual_metrics(self, observed: Observed) -> Metrics:
        return {}

    def baseline(self, train: Split, valid: Split) -> None:
        """There is only the model that the run starts from."""


def _figures(
    answerer: Answerer, groups: list[Group], scores: np.ndarray, advantages: np.ndarray, is_dummy: bool, world: World
) -> dict[str, float]:
    """Means over the whole batch."""
    grading, stops = answerer.grader.grading, answerer.stops
    by_group = {
        "reward": grading.total(scores).mean(1),
        **dict(zip(grading.score_names, scores.mean(1).T, strict=True)),
        "answer_length": [np.mean(list(map(len, group.answers))) for group in groups],
        "unfinished": [np.mean([answer[-1] not in stops for answer in group.answers]) for group in groups],
        "no_signal": ~advantages.any(1),
    }
    gathered = [own for own in world.gather(None if is_dummy else by_group) if own]
    return {name: float(np.concatenate([own[name] for own in gathered]).mean()) for name in by_group}


def _pass_edges(sequences: Sequence[np.ndarray]) -> list[int]:
    """Where each pass starts and the last ends, if neighbours read their prompt once."""
    edges, tokens, shared = [0], 0, np.zeros(0)
    for at, (prompt, answer) in enumerate(map(split_answer, sequences)):
        more = len(answer) + (0 if np.array_equal(prompt, shared) else len(prompt))
        if tokens and tokens + more > TOKENS_IN_A_PASS:
            edges.append(at)
            tokens, more = 0, len(prompt) + len(answer)
        tokens, shared = tokens + more, prompt
    return [*edges, len(sequences)]
