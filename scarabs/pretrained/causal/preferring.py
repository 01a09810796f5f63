"""What `dpo` and `kto` share: whole answers are compared, and by `beta` with what the first model made of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.data.loader import Examples
from scarabs.pretrained.causal.objective import NextTokens
from scarabs.pretrained.causal.other_models import stored_reference

if TYPE_CHECKING:
    from scarabs.training.engines.engine import Engine
    from scarabs.training.plan import Channel, Plan
    from scarabs.training.world import World

DEFAULT_BETA = 0.1


class Preferring(NextTokens):
    defaults: Mapping[str, Any] = {"batch_size": 16, "learning_rate": 5e-6, "epochs": 1, "beta": DEFAULT_BETA}
    small_model_rate = 5e-5
    rounding_scale = 30  # a margin is the small difference of two sums over many tokens, and has the errors of both
    beta: float
    reference: str | None  # names the model that training started from, if the loss needs it
    reference_columns: Sequence[str] = ("reference",)  # what `probe` gives under that model
    _reference_model: Any = None

    def check_job(self, job: Job) -> None:
        super().check_job(job)
        if job.train.beta == 0:
            raise InputError(f"train.beta cannot be 0: {job.task} would learn no preference. Raise it.")

    def prepare_run(self, plan: Plan, world: World, first_engine: Callable[[], Engine], channel: Channel) -> Plan:
        from scarabs.pretrained.causal.reference import with_reference

        if not self.reference:
            return plan
        return with_reference(plan, self, self.reference_columns, world, first_engine, channel)

    def reference_model(self, beside: Any) -> Any:
        """For rows that no run has scored."""
        assert self.reference
        self._reference_model = self._reference_model or stored_reference(self.model_source, self.reference, beside)
        return self._reference_model

    def loss_terms(self, examples: Examples) -> int:
        return len(examples)
