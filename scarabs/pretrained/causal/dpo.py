"""Of two answers, the chosen should gain on the rejected.

The losses are those of DPO (Rafailov et al. 2023), IPO (Azar et al. 2023), SimPO (Meng et al. 2024) and ORPO (Hong et
al. 2024). All but the first take an answer's mean log-probability, and the last two need no reference.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import InputError, listed
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.loader import Examples
from scarabs.pretrained.causal.chat_encoder import ChatEncoder
from scarabs.pretrained.causal.chat_rows import ChatRows
from scarabs.pretrained.causal.chats.examples import Answers
from scarabs.pretrained.causal.model_source import CausalModel
from scarabs.pretrained.causal.objective import NextTokens, sums_by_sequence
from scarabs.pretrained.causal.other_models import stored_reference
from scarabs.pretrained.causal.packing import ids_of, sequences_in, token_column
from scarabs.pretrained.causal.pairs import DEFAULTS, PAIR_ROLES, PAIR_SIGNS, check_beta, pair_metrics
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from scarabs.training.engines.engine import Engine
    from scarabs.training.plan import Channel, Plan
    from scarabs.training.world import World

LOSSES = ("sigmoid", "ipo", "simpo", "orpo")


def dpo() -> Task:
    encoder = ChatEncoder(ChatRows("dpo", PAIR_ROLES, token_columns=["chosen", "rejected"], row_examples=Answers.pairs))
    source = CausalModel(compares=True, has_reference=lambda job: job.train.loss not in ("simpo", "orpo"))
    return Task("dpo", encoder, source, Preferences(), "text-generation")


def _beta_of(job: Job) -> float:
    return job.train.beta or (2.0 if job.train.loss == "simpo" else DEFAULTS["beta"])


class _Scores(NamedTuple):
    """For each pair."""

    chosen: Tensor  # the answer's log-probability, summed or as the mean of its tokens'
    rejected: Tensor
    nats: Tensor  # of all the targets of the chosen sequence


class Preferences(NextTokens):
    key_groups = (*NextTokens.key_groups, "beta", "losses")
    usual_signs = PAIR_SIGNS
    defining_keys: Mapping[str, Sequence[str]] = {
        **NextTokens.defining_keys,
        "loss": ("train.loss", "train.simpo_gamma"),
        "reward_margin": ("train.loss",),
    }
    stored = ("beta", "reference", "loss_name", "simpo_gamma")
    defaults, small_model_rate = DEFAULTS, 5e-5
    rounding_scale = 30  # a margin is the small difference of two sums over many tokens, and has the errors of both
    beta: float
    reference: str | None  # names the model that training started from, if the loss needs it
    loss_name, simpo_gamma = "sigmoid", 0.0
    _reference_model: Any = None

    def check_job(self, job: Job) -> None:
        super().check_job(job)
        check_beta(job)
        if job.train.loss not in (None, *LOSSES):
            raise InputError(f"train.loss is {job.train.loss}, which dpo lacks. Choose from {listed(LOSSES)}.")
        if job.train.loss != "simpo" and not job.is_default("train.simpo_gamma"):
            raise InputError("train.simpo_gamma has no effect: it belongs to train.loss=simpo. Remove it.")

    def cache_settings(self, job: Job) -> Any:
        return [super().cache_settings(job), _beta_of(job), job.train.loss, job.train.simpo_gamma]

    def fit(self, job: Job) -> None:
        self.beta, self.loss_name, self.simpo_gamma = _beta_of(job), job.train.loss or "sigmoid", job.train.simpo_gamma
        self.reference = self.model_source.model_of(job)[0] if self.model_source.has_reference(job) else None

    def train_defaults(self, job: Job) -> Mapping[str, Any]:
        return {**super().train_defaults(job), "beta": _beta_of(job)}

    def prepare_run(self, plan: Plan, world: World, first_engine: Callable[[], Engine], channel: Channel) -> Plan:
        from scarabs.pretrained.causal.reference import with_reference

        return with_reference(plan, self, ["reference"], world, first_engine, channel) if self.reference else plan

    def loss_terms(self, examples: Examples) -> int:
        return len(examples)

    def collate(self, table: pa.Table, reads_last_tokens: bool = False) -> Batch:
        import torch

        if "chosen" not in table.column_names:
            return super().collate(table, reads_last_tokens)
        chosen, rejected = sequences_in(table, "chosen"), sequences_in(table, "rejected")
        if self.loss_name == "orpo":  # as in its authors' code, the language model's loss covers the prompt too
            is_answer = [tokens[1:] >= 0 for tokens in chosen]
            table = table.set_column(table.column_names.index("chosen"), "chosen", token_column([*map(ids_of, chosen)]))
        else:
            is_answer = [np.ones(np.count_nonzero(tokens[1:] >= 0), bool) for tokens in chosen]
        is_answer += [np.ones(np.count_nonzero(tokens[1:] >= 0), bool) for tokens in rejected]
        own = {"pairs": len(table), "is_answer": torch.tensor(np.concatenate(is_answer))}
        return super().collate(table, reads_last_tokens) | own

    def prepares_examples(self) -> bool:
        return self.loss_name == "orpo"

    def prepare_examples(self, model: Any, examples: Examples, world: World) -> tuple[Examples, dict[str, float]]:
        """ORPO's loss has a mean over the batch's tokens beside that over its pairs."""
        tokens = pc.sum(pc.list_value_length(examples.table["chosen"])).as_py() - len(examples)
        pairs, tokens = world.add_counts([0, 0] if examples.is_dummy else [len(examples), tokens])
        shares = pa.array(np.full(len(examples), pairs / tokens))
        return examples.with_column("token_share", shares), {}

    def _scores(self, found: Tensor, batch: Batch) -> _Scores:
        pairs, is_answer = batch["pairs"], batch["is_answer"]
        sums = sums_by_sequence(found * is_answer, batch, 2 * pairs)
        if self.loss_name != "sigmoid":
            sums = sums / sums_by_sequence(is_answer, batch, 2 * pairs)
        return _Scores(sums[:pairs], sums[pairs:], -sums_by_sequence(found, batch, 2 * pairs)[:pairs])

    def _losses(self, scores: _Scores, reference: Tensor | float) -> tuple[Tensor, Tensor]:
        """Each pair's loss, without ORPO's term for the language model; and its margin."""
        from torch.nn.functional import logsigmoid

        gains = (scores.chosen - scores.rejected).float() - reference
        margins = self.beta * gains
        if self.loss_name == "ipo":
            return (gains - 1 / (2 * self.beta)).square(), margins
        if self.loss_name == "orpo":
            return -self.beta * logsigmoid(_log_odds(scores.chosen) - _log_odds(scores.rejected)).float(), margins
        return -logsigmoid(margins - (self.simpo_gamma if self.loss_name == "simpo" else 0)), margins

    def _odds(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        scores = self._scores(self.log_probabilities(model, batch), batch)
        return (scores.chosen - scores.rejected).float()

    def probe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        """The model's own odds for the chosen answers. Unlike `observe`, this needs no reference."""
        return {"scores": self._odds(model, batch).cpu().numpy()}

    def loss(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        found, auxiliary = self.training_pass(model, batch, summed=False)
        scores = self._scores(found, batch)
        losses, _ = self._losses(scores, batch.get("reference", 0.0))
        if self.loss_name == "orpo":
            losses = losses + (scores.nats * batch["token_share"]).float()
        return auxiliary + losses.sum()

    def observe_examples(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        reference = batch.get("reference", 0.0)
        if self.reference and "reference" not in batch:
            self._reference_model = self._reference_model or stored_reference(self.model_source, self.reference, model)
            reference = self._odds(self._reference_model, batch)
        scores = self._scores(self.log_probabilities(model, batch), batch)
        observed = dict(zip(("losses", "margins"), self._losses(scores, reference), strict=True))
        if self.loss_name == "orpo":
            observed |= {"nats": scores.nats, "tokens": batch["owners"].bincount()[: batch["pairs"]]}
        return {name: values.cpu().numpy() for name, values in observed.items()}

    def usual_metrics(self, observed: Observed) -> Metrics:
        of_language = observed["nats"].sum() / observed["tokens"].sum() if "nats" in observed else 0.0
        return pair_metrics(observed["margins"], observed["losses"] + of_language)

    def baseline(self, train: Split, valid: Split) -> Metrics:
        """No preference between the two answers. ORPO's loss also depends on how likely they are."""
        import torch

        even = torch.tensor([-1.0])
        losses, margins = self._losses(_Scores(even, even, even), 0.0)
        return pair_metrics(margins.numpy(), losses.numpy()) | ({"loss": None} if self.loss_name == "orpo" else {})


def _log_odds(log_probability: Tensor) -> Tensor:
    """An answer that is learnt perfectly would have infinite ones."""
    log_probability = log_probability.clamp(max=-1e-8)
    return log_probability - (-log_probability.expm1()).log()
