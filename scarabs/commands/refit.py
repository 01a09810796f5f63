"""The second run of a job, which learns the held-out rows too. The first has found how long to train, and how."""

from dataclasses import replace

from scarabs.cluster.backends import Backend
from scarabs.commands.planning import Inputs, make_plan, prepared_for
from scarabs.core.errors import InputError
from scarabs.training.model_folder import STATE_FILE, copy_if_other, copy_model, optimizer_files
from scarabs.training.plan import Outcome, Plan, Replay
from scarabs.training.preparation.origin import Origin, open_model
from scarabs.training.run_folder import RunFolder
from scarabs.training.schedules import DECAYING
from scarabs.training.tasks.loading import find_model


def plan_refit(inputs: Inputs, plan: Plan, backend: Backend) -> Plan:
    """Its rows are prepared before the first run starts, while the files are as that one read them."""
    folder = plan.folder.final
    if not folder.run_id() and (others := [one.name for one in folder.place.children() if _is_foreign(one.name)]):
        raise InputError(
            f"{folder} holds {others[0]!r}, which is not from a scarabs run, and the run needs that folder. Move it, "
            "or choose another output_dir."
        )
    inputs = Inputs(plan.job.updated(overwrite=False), inputs.sources, _origin(inputs, folder))
    prepared, _ = prepared_for(inputs, folder, backend, validated=plan.prepared.task())
    return make_plan(inputs, prepared, folder, None)


def _is_foreign(name: str) -> bool:
    return name not in ("cache", "origin", "run.json") and not name.startswith((".", "choices-", "events-"))


def _origin(inputs: Inputs, folder: RunFolder) -> Origin | None:
    """Once a run has a checkpoint it must not need the model that it started from, so a copy of that is kept."""
    origin, copy = inputs.origin, folder.place / "origin"
    if not origin:
        return None
    if origin.stands_in_for:
        return open_model(inputs.job, find_model(str(copy)))
    copy_model(origin.folder, copy)
    for name in {STATE_FILE, *(file.name for file in (*optimizer_files(origin.folder), *optimizer_files(copy)))}:
        if (origin.folder / name).exists():
            copy_if_other(origin.folder / name, copy / name)
        else:
            (copy / name).remove()
    return replace(origin, folder=copy)


def with_replay(refit: Plan, first: Plan, outcome: Outcome) -> Plan:
    """The same epochs and the same schedule, stretched over the additional rows."""
    stretch = refit.order.steps_per_epoch / first.order.steps_per_epoch
    replay = Replay(
        steps=round(outcome.report["best_step"] * stretch),
        schedule_steps=round(first.total_steps * stretch),
        plateau_steps=[round(step * stretch) for step in outcome.plateau_steps],
        calibration=outcome.calibration,
        thresholds=outcome.thresholds,
        model=first.folder.model,
    )
    # It continues from its own checkpoints for as long as the first run's findings stay the same.
    is_decaying = first.job.train.schedule in DECAYING
    run_id = f"{first.run_id}-{replay.steps}" + (f"-{replay.schedule_steps}" if is_decaying else "")
    began = replace(refit.began, run_id=run_id, overwrites_with=None, keeps_older_model=False)
    return replace(refit, replay=replay, run_id=run_id, began=began)
