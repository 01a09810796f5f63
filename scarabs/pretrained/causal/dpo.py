"""Direct preference optimisation (Rafailov et al. 2023): of two answers, the chosen should gain on the rejected."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.loader import Examples
from scarabs.pretrained.causal.chat_encoder import ChatEncoder, ChatRoles
from scarabs.pretrained.causal.chats.examples import Answers
from scarabs.pretrained.causal.model_source import CausalModel
from scarabs.pretrained.causal.objective import NextTokens
from scarabs.pretrained.named import KEPT_FOLDER, Named
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    import torch

    from scarabs.training.engines.engine import Engine
    from scarabs.training.plan import Channel, Plan
    from scarabs.training.world import World


DEFAULT_BETA = 0.1
ROLES = ChatRoles(labels=["chosen", "rejected"], optional=["prompt", "input", "system", "history", "tools"])


def dpo() -> Task:
    encoder = ChatEncoder("dpo", ROLES, token_columns=["chosen", "rejected"], row_examples=Answers.pairs)
    return Task("dpo", encoder, CausalModel(has_reference=True), Preferences(), "text-generation")


class Preferences(NextTokens):
    metric_signs: Mapping[str, int] = {"reward_accuracy": 1, "loss": -1, "reward_margin": 1}
    defaults: Mapping[str, Any] = {"batch_size": 16, "learning_rate": 5e-6, "epochs": 1, "beta": DEFAULT_BETA}
    stored = ("beta", "reference")
    rounding_scale = 30  # a margin is the small difference of two sums over many tokens, and has the errors of both
    beta: float
    reference: str  # names the model that training started from
    _reference_model: Any = None

    def cache_settings(self, job: Job) -> Any:
        return job.train.beta or DEFAULT_BETA

    def fit(self, job: Job) -> None:
        self.beta, self.reference = job.train.beta or DEFAULT_BETA, self.model_source.model_of(job)[0]

    def train_defaults(self, job: Job) -> Mapping[str, Any]:
        """At the usual rate a small model hardly moves."""
        is_small = getattr(self.model_source.start_config(job).get_text_config(), "hidden_size", 1024) < 1024
        return {**self.defaults, "learning_rate": 5e-5} if is_small else self.defaults

    def prepare_run(self, plan: Plan, world: World, first_engine: Callable[[], Engine], channel: Channel) -> Plan:
        from scarabs.pretrained.causal.reference import with_reference

        return with_reference(plan, self, world, first_engine, channel)

    def loss_terms(self, examples: Examples) -> int:
        return len(examples)

    def _odds(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return _odds_from(self.log_probabilities(model, batch), batch)

    def collate(self, table: pa.Table, reads_last_tokens: bool = False) -> Batch:
        if "chosen" in table.column_names:
            table = table.append_column("pairs", pa.array(np.arange(len(table))))
        return super().collate(table, reads_last_tokens)

    def probe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        """The model's own odds for the chosen answers. Unlike `observe`, this needs no reference."""
        return {"scores": self._odds(model, batch).cpu().numpy()}

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        import torch

        found, auxiliary = self.training_pass(model, batch, summed=False)
        margins = self.beta * (_odds_from(found, batch) - batch["reference"])
        return auxiliary - torch.nn.functional.logsigmoid(margins).sum()

    def observe_examples(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        reference = batch["reference"] if "reference" in batch else self._odds(self._first_model(model), batch)
        return {"margins": (self.beta * (self._odds(model, batch) - reference)).cpu().numpy()}

    def _first_model(self, model: Any) -> Any:
        """Only `evaluate` needs it, on rows that training has not scored."""
        from scarabs.pretrained import building
        from scarabs.pretrained.causal.head import Scoring
        from scarabs.pretrained.frozen import Frozen

        if self._reference_model is None:
            frozen = Frozen(quantize=bool(self.model_source.quantize))
            first = building.loaded(self._find_reference(), dict(self.model_source.overrides), frozen=frozen)
            if self.encoder.tokens.new:
                building.add_rows(first, self.encoder.tokens.new)
            Scoring(first.to(model.device).eval())
            self._reference_model = first
        return self._reference_model

    def _find_reference(self) -> Named:
        start, folder = self.model_source, self.model_source.stored_in
        assert folder
        own = Named(str(folder), start.is_trusted, revisions=start.commits)
        reference = own.adapted() or own.find_base(start.base, [folder.beside(self.reference)])
        if reference is None:
            raise InputError(
                f"Rewards are measured against {self.reference}, which has changed or is gone. Restore it, or put "
                f"the folder {KEPT_FOLDER} of this model's run beside {folder}."
            )
        return reference

    def metrics(self, observed: Observed) -> Metrics:
        """A tie counts half, so the model that training starts from scores as chance does."""
        margins = observed["margins"].astype(np.float64)
        means = {
            "reward_accuracy": np.heaviside(margins, 0.5),
            "loss": np.logaddexp(0, -margins),
            "reward_margin": margins,
        }
        return {name: float(terms.mean()) for name, terms in means.items()}

    def baseline(self, train: Split, valid: Split) -> Metrics:
        """No preference between the two answers."""
        return self.metrics({"margins": np.zeros(1)})


def _odds_from(log_probabilities: torch.Tensor, batch: Batch) -> torch.Tensor:
    """For each pair, the log-probability of the chosen answer less that of the rejected."""
    from scarabs.models.layers.sums import add_at

    found, pairs = log_probabilities.double(), len(batch["pairs"])
    sums = add_at(found.new_zeros(2 * pairs), batch["owners"], found)
    return (sums[:pairs] - sums[pairs:]).float()
