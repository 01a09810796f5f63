"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024): answers that are each marked as good or bad.

An answer's reward is how much likelier it has become. It is compared with that of answers to other prompts, which
estimates how far the model has moved as a whole.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.core.metrics import roc_auc
from scarabs.data.cache import Split, column_matrix, matrix_column
from scarabs.data.loader import Examples
from scarabs.data.split_samples import tables_of
from scarabs.pretrained.causal.chat_encoder import ChatEncoder
from scarabs.pretrained.causal.chat_rows import ChatRoles, ChatRows
from scarabs.pretrained.causal.chats.examples import Answers
from scarabs.pretrained.causal.chats.formats import Row
from scarabs.pretrained.causal.model_source import CausalModel
from scarabs.pretrained.causal.objective import NextTokens, sums_by_sequence
from scarabs.pretrained.causal.other_models import stored_reference
from scarabs.pretrained.causal.packing import sequences_in, split_answer, token_column
from scarabs.pretrained.causal.pairs import DEFAULTS, check_beta
from scarabs.training.tasks.encoder import Findings, Tallies
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from scarabs.training.engines.engine import Engine
    from scarabs.training.plan import Channel, Plan
    from scarabs.training.world import World

ROLES = ChatRoles(
    ["prompt"], ["completion", "label"], ["messages", "chosen", "rejected", "input", "system", "history", "tools"]
)
_KINDS = ("false", "true")  # as `train.class_weights` names them
_REFERENCE_COLUMNS = ("reference", "mismatched_reference")  # what `probe` gives under the first model
_MOST_IMBALANCE = 2


def kto() -> Task:
    source = CausalModel(compares=True, has_reference=lambda job: True)
    encoder = ChatEncoder(JudgedRows("kto", ROLES, ["tokens"], _judged_answers))
    return Task("kto", encoder, source, Verdicts(), "text-generation")


def _judged_answers(answers: Answers, row: Row) -> list[Sequence[np.ndarray]]:
    """Each with whether it is good. A pair gives one of either kind."""
    if "chosen" in row.layout:
        judged = [("chosen", True), ("rejected", False)]
    else:
        judged = [("completion" if "completion" in row.layout else "messages", row.is_good())]
    return [[tokens, np.array(is_good)] for role, is_good in judged for tokens in answers.last_answer(row, role)]


class JudgedRows(ChatRows):
    def example_columns(
        self, encoder: ChatEncoder, examples: Sequence[Sequence[np.ndarray]], answers: Answers
    ) -> dict[str, pa.Array]:
        sequences, are_good = [one[0] for one in examples], np.array([one[1] for one in examples], np.int32)
        answers.tally.update(good=int(are_good.sum()), bad=int((1 - are_good).sum()))
        return {
            "tokens": token_column(sequences),
            "mismatched": token_column([tokens[: encoder.max_length] for tokens in _mismatched(sequences)]),
            "is_good": matrix_column(are_good[:, None]),
        }

    def wanted_answers(self, examples: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        return [tokens for tokens, is_good in examples if is_good]

    def review_tallies(self, encoder: ChatEncoder, tallies: Tallies, findings: Findings) -> None:
        if (tally := tallies.get("train")) and tally["kept"]:
            encoder.counts = [tally["bad"], tally["good"]]
            findings.notes.append(f"The training rows have {tally['good']:,} good answers and {tally['bad']:,} bad.")
            if not all(encoder.counts):
                kind, fix = ("good", "Use the task sft") if tally["good"] else ("bad", "Add good ones")
                raise InputError(f"All training answers are marked as {kind}, and kto learns from both kinds. {fix}.")


def _mismatched(sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each prompt with the nearest answer before it that is to another prompt. Neighbours often share theirs."""
    parts, partner, mismatched = list(map(split_answer, sequences)), -1, []
    for at in range(-len(parts) + 1, len(parts)):  # twice around, so that the first have a partner too
        if not np.array_equal(parts[at][0], parts[at - 1][0]):
            partner = at - 1
        if at >= 0:
            mismatched.append(np.concatenate([parts[at][0], parts[partner][1]]))
    return mismatched


class Verdicts(NextTokens):
    encoder: ChatEncoder
    key_groups = (*NextTokens.key_groups, "beta", "classifier")
    usual_signs: Mapping[str, int] = {"loss": -1, "reward_margin": 1, "reward_auc": 1}
    defining_keys: Mapping[str, Sequence[str]] = {
        **NextTokens.defining_keys,
        "loss": ("train.beta", "train.class_weights"),
        "reward_margin": ("train.beta",),
    }
    stored = ("beta", "reference", "class_weights")
    defaults, small_model_rate = DEFAULTS, 5e-5
    rounding_scale = 30  # as in `dpo`
    beta: float
    reference: str  # names the model that training started from
    _reference_model: Any = None
    class_weights: Any = None  # as the job states them

    def check_job(self, job: Job) -> None:
        super().check_job(job)
        check_beta(job)
        if isinstance(given := job.train.class_weights, dict) and (odd := given.keys() - set(_KINDS)):
            raise InputError(f"train.class_weights names {quoted(min(odd))}. For kto, its keys are true and false.")

    def cache_settings(self, job: Job) -> Any:
        return [super().cache_settings(job), job.train.beta or DEFAULTS["beta"], job.train.class_weights]

    def fit(self, job: Job) -> None:
        self.beta, self.class_weights = job.train.beta or DEFAULTS["beta"], job.train.class_weights
        self.reference = self.model_source.model_of(job)[0]

    def prepare_run(self, plan: Plan, world: World, first_engine: Callable[[], Engine], channel: Channel) -> Plan:
        from scarabs.pretrained.causal.reference import with_reference

        return with_reference(plan, self, _REFERENCE_COLUMNS, world, first_engine, channel)

    def loss_terms(self, examples: Examples) -> int:
        return len(examples)

    @property
    def weights(self) -> np.ndarray:
        """Of a bad and a good answer. Left alone, a much commoner kind would push all answers its way."""
        if isinstance(self.class_weights, dict):
            return np.array([self.class_weights.get(kind, 1.0) for kind in _KINDS])
        counts = np.array(self.encoder.counts)
        is_balanced = self.class_weights or counts.max() > _MOST_IMBALANCE * counts.min()
        return counts.mean() / counts if is_balanced else np.ones(2)

    def collate(self, table: pa.Table, reads_last_tokens: bool = False) -> Batch:
        import torch

        batch = super().collate(table, reads_last_tokens)
        if "tokens" not in table.column_names:
            return batch
        is_good = column_matrix(table, "is_good")[:, 0]
        own = {"is_good": torch.tensor(is_good > 0), "weights": torch.tensor(self.weights[is_good]).float()}
        return batch | own | {"mismatched": sequences_in(table, "mismatched")}

    def _sums(self, model: Callable[..., Any], batch: Batch, count: int) -> Tensor:
        return sums_by_sequence(self.log_probabilities(model, batch), batch, count).float()

    def _mismatched_sums(self, model: Any, sequences: Sequence[np.ndarray]) -> Tensor:
        from scarabs.training.world import on_device

        return self._sums(model, on_device(self.batch_of(sequences), model.device), len(sequences))

    def prepares_examples(self) -> bool:
        return True

    def prepare_examples(self, model: Any, examples: Examples, world: World) -> tuple[Examples, dict[str, float]]:
        """Adds the estimate of the KL divergence, which is taken over the whole batch and gives no gradient."""
        import torch

        from scarabs.pretrained.causal.sampling import unequal_passes

        totals = torch.zeros(2, dtype=torch.float64, device=world.device)
        parts = [] if examples.is_dummy else self.passes(examples, self._micro_batch_size)
        with unequal_passes(model):
            for part in parts:
                totals[0] += self._mismatched_sums(model, sequences_in(part.table, "mismatched")).double().sum()
                totals[0] -= part.table["mismatched_reference"].to_numpy().sum(dtype=np.float64)
                totals[1] += len(part)
        gained, count = world.add(totals).tolist()
        kl = max(gained / count, 0.0)
        return examples.with_column("kl", pa.array(np.full(len(examples), kl, np.float32))), {"kl": kl}

    def loss(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        found, auxiliary = self.training_pass(model, batch, summed=False)
        gains = sums_by_sequence(found, batch, len(batch["is_good"])).float() - batch["reference"] - batch["kl"]
        return auxiliary + (batch["weights"] * (self.beta * gains.where(~batch["is_good"], -gains)).sigmoid()).sum()

    def probe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        """The model's own log-probabilities of each answer, and of the one from another prompt."""
        sums = self._sums(model, batch, len(batch["is_good"])), self._mismatched_sums(model, batch["mismatched"])
        return {"scores": np.stack([own.cpu().numpy() for own in sums], 1)}

    def observe_examples(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        if "reference" in batch:
            reference = np.stack([batch[name].cpu().numpy() for name in _REFERENCE_COLUMNS], 1)
        else:
            self._reference_model = self._reference_model or stored_reference(self.model_source, self.reference, model)
            reference = self.probe(self._reference_model, batch)["scores"]
        return {"gains": self.probe(model, batch)["scores"] - reference, "is_good": batch["is_good"].cpu().numpy()}

    def usual_metrics(self, observed: Observed) -> Metrics:
        """`reward_auc` is the chance that a good answer has a higher reward than a bad one."""
        (gains, mismatched), is_good = observed["gains"].astype(np.float64).T, observed["is_good"]
        rewards, has_both = self.beta * gains, is_good.any() and not is_good.all()
        leads = np.where(is_good, 1, -1) * (rewards - self.beta * max(mismatched.mean(), 0))
        return {
            "loss": float(np.mean(self.weights[is_good.astype(int)] * (1 - np.tanh(leads / 2)) / 2)),
            "reward_margin": float(rewards[is_good].mean() - rewards[~is_good].mean()) if has_both else None,
            "reward_auc": roc_auc(rewards, 1.0 * is_good, 1.0 * ~is_good),
        }

    def baseline(self, train: Split, valid: Split) -> Metrics:
        """A model that has not moved."""
        is_good = np.concatenate([column_matrix(table, "is_good")[:, 0] > 0 for table in tables_of(valid, 4096)])
        return self.usual_metrics({"gains": np.zeros((len(is_good), 2)), "is_good": is_good})
