"""The driver: from a job to a finished run. Nothing in the run's folder changes until every check has passed."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

from scarabs.cluster.backends import Backend
from scarabs.cluster.outages import outlasting_outages
from scarabs.cluster.selection import backend_for
from scarabs.commands.display import Display, show_data, show_summary
from scarabs.commands.planning import Inputs, forget_rows, open_inputs, plan_run, shared_places
from scarabs.commands.refit import plan_refit, with_replay
from scarabs.commands.reporting.tracker import tracked
from scarabs.core import checksums
from scarabs.core.console import say, warn
from scarabs.core.errors import InputError, RecoverableError, disk_errors
from scarabs.core.job import Job
from scarabs.core.job_file import load_job
from scarabs.core.machine import importing
from scarabs.core.result import Result
from scarabs.core.signals import Interrupted, StopRequest
from scarabs.core.storage import Place
from scarabs.core.task_registry import new_task
from scarabs.pretrained.kept import remove_unused
from scarabs.training.card import write_card
from scarabs.training.model_folder import PREPROCESSING_FILE, copy_if_other, facts_of, own_files, publish_model
from scarabs.training.plan import Outcome, Plan, check_validation_is_there
from scarabs.training.preparation.ineffective_keys import refuse_ineffective_keys
from scarabs.training.preparation.prepare import unchanged
from scarabs.training.results import full_report
from scarabs.training.run_folder import RunFolder
from scarabs.training.schedules import DECAYING


def train(job: Job | Mapping[str, Any] | str | os.PathLike[str]) -> Result:
    """Run a job, given as a dict, a `Job` or the path of a YAML file, or continue it where it stopped.

    Raises `InputError` for a bad job or bad data, and `TrainingError` if a sound job cannot finish.
    """
    job, stop = load_job(job), StopRequest()
    check_validation_is_there(job)
    with stop.listening(), closing(backend_for(job.cluster)) as backend:
        if backend.is_follower:
            return backend.follow(stop)
        try:
            inputs = open_inputs(job)
            check_validation_is_there(inputs.job)  # data.train may have brought a validation split
            folder = RunFolder(Place.of(str(inputs.job.output_dir)))
            with disk_errors(folder), folder.claimed():
                restarts = job.cluster.max_restarts if backend.can_restart else 0
                report = outlasting_outages(
                    lambda: run_in(folder, inputs, backend, stop, Display(stop)), restarts, stop
                )
        except Exception as error:
            backend.announce(error)
            raise
        backend.announce(result := folder.to_result(report))
    show_summary(report, folder)
    return result


def run_in(
    folder: RunFolder,
    inputs: Inputs,
    backend: Backend,
    stop: StopRequest,
    display: Display,
    is_trial: bool = False,
    in_sweep: bool = False,
) -> dict[str, Any]:
    """Prepare, train and report, in a folder that the caller has claimed. A sweep checks keys and reports by itself."""
    job, sources, origin = inputs.job, inputs.sources, inputs.origin
    if not in_sweep:
        refuse_ineffective_keys(job, sources, origin, continues=not job.overwrite and bool(folder.earlier_run()))
    with unchanged(sources):
        plan, seconds = plan_run(inputs, folder, backend)
        plan = replace(plan, is_trial=is_trial)
        try:
            if not in_sweep:
                refuse_ineffective_keys(job, sources, origin, plan.continues, plan.job, plan.total_steps)
            finished = _finished(plan) if plan.continues else None
            refit = None
            if not finished:
                backend.start(shared_places(inputs, folder))
                refit = plan_refit(inputs, plan, backend) if plan.awaits_refit else None
        except InputError:
            forget_rows(job, plan.prepared, seconds)
            raise
    if finished:
        folder.tidy(plan.prepared.folder)
        if not in_sweep and not folder.report.exists():
            write_report(plan, inputs, folder)
        return finished

    show_data(plan, seconds)
    is_decaying = plan.job.train.schedule in DECAYING
    if plan.continues and is_decaying and plan.began.total_steps != plan.total_steps:
        say(f"The {plan.job.train.schedule} schedule now follows the new length of {plan.total_steps:,} steps.")
    with closing(display), tracked(plan) if job.train.mlflow else nullcontext():
        outcome, refitted = _fit(plan, backend, stop, display), None
        plan = plan.with_precision(outcome.precision)
        if refit:
            refit = with_replay(refit.with_precision(outcome.precision), plan, outcome)
            refitted = _fit(refit, backend, stop, display)
        report = full_report(plan, outcome, refit, refitted)
        _finish_run(plan, refit, report)
    if not in_sweep:
        write_report(plan, inputs, folder)
    return folder.finished_result() or report


def _fit(plan: Plan, backend: Backend, stop: StopRequest, display: Display) -> Outcome:
    folder = plan.folder
    if not folder.run_id():  # marks the folder as ours
        plan.record()
    folder.tidy(plan.prepared.folder)
    _keep_what_the_model_needs(plan)
    try:
        if stop.signal_number:  # it came as an earlier run ended
            raise Interrupted
        backend.fit(plan, display)
    except Interrupted as stopped:
        raise Interrupted(stop.signal_number or stopped.signal_number, stopped.saved_step) from None
    if not (outcome := display.take_outcome()):
        raise RecoverableError("The workers ended without a result. Run the same command to continue.")
    return outcome


def _keep_what_the_model_needs(plan: Plan) -> None:
    new_task(plan.job.task).model_source.keep_start(plan.job, plan.identity)
    for name in plan.prepared.private_files:
        copy_if_other(plan.prepared.folder / name, plan.folder.place / name)


def _finish_run(plan: Plan, refit: Plan | None, report: dict[str, Any]) -> None:
    """`result.json` comes last, and marks the run as finished."""
    folder = plan.folder
    write_card(refit or plan, report, folder)
    folder.keep_private_files([*plan.prepared.private_files, *facts_of(folder.model).get("beside", ())])
    if not refit and folder.final.run_id():  # of the run that this one replaced
        folder.final.remove()
    remove_unused(folder)
    folder.write_result(report)
    plan.record(is_finished=True)


def write_report(plan: Plan, inputs: Inputs, into: RunFolder, trials: Sequence[dict[str, Any]] = ()) -> None:
    if not plan.job.train.report:
        return
    try:
        if not into.may_write_report():
            raise FileExistsError("a file of yours has its name")
        with importing():
            from scarabs.commands.reporting.report import run_page

        into.report.write_bytes(run_page(plan, inputs.sources, trials))
    except Exception as error:  # the model is saved, and must not be reported as lost for a picture
        cause = str(error).partition("\n")[0]
        warn(f"{into.report} was not written: {type(error).__name__}: {cause}")


def _finished(plan: Plan) -> dict[str, Any] | None:
    """The result of the run in the folder, unless there is more to do."""
    folder = plan.folder
    report = folder.finished_result()
    is_tested = report and (plan.is_trial or "test" not in plan.prepared.splits or "test" in report)
    if report and is_tested and (not plan.awaits_refit or "refit" in report):
        is_long_enough = report["stopped_early"] or report["steps"] >= plan.total_steps
        if is_long_enough and _has_whole_model(plan, report):
            more = "" if report["stopped_early"] else "Raise train.epochs or train.max_steps to extend it. "
            say(f"The run in {folder} is already finished. {more}Pass overwrite=true to train it again.")
            return report
    if (report or folder.has_model()) and not plan.began.keeps_older_model and not folder.checkpoint_steps():
        if damaged := _damage_in_model(folder, None):
            raise InputError(
                f"{checksums.problem_with(damaged)}, and no checkpoint is left to restore it from. Restore it, or "
                "start again with overwrite=true."
            )
        cause = "" if report else f"{checksums.problem_with(folder.result)}, and "
        raise InputError(
            f"{cause}{folder} has no checkpoint left to continue from. Start from its model, with "
            f"model.name={folder.model} and another output_dir."
        )
    return None


def _has_whole_model(plan: Plan, report: dict[str, Any]) -> bool:
    """A damaged one is restored from the checkpoint that it is a copy of, if that is whole."""
    folder = plan.folder
    source = folder.final.best(report["refit"]["steps"]) if "refit" in report else folder.best(report["best_step"])
    _keep_what_the_model_needs(plan)
    if damaged := _damage_in_model(folder, source):
        if not (source / PREPROCESSING_FILE).exists() or checksums.damaged_file(source):
            return False
        problem = checksums.problem_with(damaged)
        publish_model(source, folder.model, **({"is_refitted": True} if "refit" in report else {}))
        if _damage_in_model(folder, source):
            return False
        warn(f"{problem}, so the model has been restored from {source}.")
    return True


def _damage_in_model(folder: RunFolder, source: Place | None) -> Place | None:
    model = folder.model
    if damaged := checksums.damaged_file(model) or (None if folder.has_model() else model / PREPROCESSING_FILE):
        return damaged
    for name, expected in facts_of(model).get("beside", {}).items():
        if not (file := folder.place / name).exists() or checksums.file_checksum(file) != expected:
            return file
    if source and not any((place / checksums.CHECKSUMS_FILE).exists() for place in (model, source)):
        sizes, expected = model.sizes(), source.sizes()  # of 0.2.0, which noted no checksums
        return next((model / name for name in own_files(source) if sizes.get(name, -1) < expected[name]), None)
    return None
