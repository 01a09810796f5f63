"""Refusing a search in which a key has no effect on any trial."""

from contextlib import suppress
from itertools import islice

from scarabs.commands.planning import Inputs
from scarabs.commands.sweep.space import Settings, Space, draws, with_settings
from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.training.plan import Plan
from scarabs.training.preparation.ineffective_keys import ineffective_keys, is_written_out

_DRAWS_CHECKED = 32


def refuse_idle_search(job: Job, space: Space, inputs: Inputs, plan: Plan) -> None:
    """A key may belong to just one of the models or schedules that are tried. `plan` is that of any trial."""

    def idle_in(settings: Settings) -> dict[str, str]:
        with suppress(InputError):  # the trial itself will say what is wrong with it
            settled = with_settings(plan.job, settings)
            return ineffective_keys(
                with_settings(job, settings), inputs.sources, inputs.origin, settled, plan.total_steps
            )
        return {}

    trials = list(islice(draws(space, job.seed), _DRAWS_CHECKED))
    suspects = {key: (trial, reason) for trial in trials for key, reason in idle_in(trial).items()}
    for key, (trial, reason) in suspects.items():
        if key not in space and is_written_out(job):
            continue
        value = {key: trial[key]} if key in trial else {}
        if all(key in idle_in(other | value) for other in trials):
            raise InputError(f"{key} has no effect on any trial: {reason}. Remove it.")
