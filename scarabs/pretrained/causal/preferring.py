"""What `dpo` and `kto` share: rewards that are measured against the model that training started from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.data.loader import Examples
from scarabs.pretrained.causal.answering import Answering
from scarabs.pretrained.causal.other_models import frozen_model
from scarabs.pretrained.named import KEPT_FOLDER, Named

if TYPE_CHECKING:
    from scarabs.training.engines.engine import Engine
    from scarabs.training.plan import Channel, Plan
    from scarabs.training.world import World


class Preferring(Answering):
    key_groups: Collection[str] = (*Answering.key_groups, "beta")
    defaults: Mapping[str, Any] = {"batch_size": 16, "learning_rate": 5e-6, "epochs": 1}
    small_model_rate = 5e-5
    stored: tuple[str, ...] = ("beta", "reference")
    rounding_scale = 30  # a margin is the small difference of two sums over many tokens, and has the errors of both
    reference_columns: Sequence[str] = ("reference",)  # what `probe` gives for an example under the first model
    beta: float
    reference: str | None  # names the model that training started from, if the loss needs it
    _reference_model: Any = None

    def beta_of(self, job: Job) -> float:
        return job.train.beta or 0.1

    def check_job(self, job: Job) -> None:
        super().check_job(job)
        if job.train.beta == 0:
            raise InputError(f"train.beta cannot be 0: {job.task} would learn no preference. Raise it.")

    def cache_settings(self, job: Job) -> Any:
        return [super().cache_settings(job), self.beta_of(job)]

    def fit(self, job: Job) -> None:
        self.beta = self.beta_of(job)
        self.reference = self.model_source.model_of(job)[0] if self.model_source.has_reference(job) else None

    def train_defaults(self, job: Job) -> Mapping[str, Any]:
        return {**super().train_defaults(job), "beta": self.beta_of(job)}

    def prepare_run(self, plan: Plan, world: World, first_engine: Callable[[], Engine], channel: Channel) -> Plan:
        from scarabs.pretrained.causal.reference import with_reference

        if not self.reference:
            return plan
        return with_reference(plan, self, self.reference_columns, world, first_engine, channel)

    def loss_terms(self, examples: Examples) -> int:
        return len(examples)

    def first_model(self, model: Any) -> Any:
        """Only `evaluate` needs it, on rows that training has not scored."""
        from scarabs.pretrained.causal.head import Scoring

        if self._reference_model is None:
            self._reference_model = frozen_model(self._find_reference(), model, "fp32", self.model_source)
            Scoring(self._reference_model)
        return self._reference_model

    def _find_reference(self) -> Named:
        start, folder = self.model_source, self.model_source.stored_in
        assert folder and self.reference
        own = Named(str(folder), start.is_trusted, revisions=start.commits)
        reference = own.adapted() or own.find_base(start.base, [folder.beside(self.reference)])
        if reference is None:
            raise InputError(
                f"Rewards are measured against {self.reference}, which has changed or is gone. Restore it, or put "
                f"the folder {KEPT_FOLDER} of this model's run beside {folder}."
            )
        return reference
