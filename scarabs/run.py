"""The driver: from a job to a finished run. Nothing in the run's folder changes until every check has passed."""

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from scarabs.cluster.backends import Backend, Shared, backend_for
from scarabs.console import say, warn
from scarabs.data.formats.file import File
from scarabs.data.known import Known
from scarabs.data.source import Source, every_source
from scarabs.data.splits import open_splits
from scarabs.display import Display, show_data, show_summary
from scarabs.errors import InputError, disk_errors
from scarabs.hashing import fingerprint
from scarabs.job import Job
from scarabs.job_file import load_job
from scarabs.reporting.tracker import imported_mlflow, tracked
from scarabs.result import Result
from scarabs.run_folder import RunFolder, defining_keys, naming_keys
from scarabs.signals import Interrupted, StopRequest
from scarabs.storage import Place, refuse_file_as_folder
from scarabs.submitted import earlier_output, lasting_output, within_working_copy
from scarabs.tasks.loading import task_class
from scarabs.tasks.origin import Origin, open_origin, refuse_as_output
from scarabs.tasks.preparation import Prepared, cache_key, find_prepared, prepare
from scarabs.tasks.rules import COLUMNS
from scarabs.training.plan import Plan, check_validation_is_there, with_loop_defaults

WORTH_RAY_DATA = 32 << 20  # bytes of input


@dataclass(frozen=True)
class Inputs:
    job: Job
    sources: dict[str, list[Source]]
    origin: Origin | None

    def are_small(self) -> bool:
        if task_class(self.job.task).reads == "images":  # a short table may name any number of them
            return False
        # Each size may be a request to an object store.
        return all(total < WORTH_RAY_DATA for total in accumulate(one.size() for one in every_source(self.sources)))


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
            folder = RunFolder(Place.of(str(inputs.job.output_dir)))
            with disk_errors(folder), folder.claimed():
                if changes := folder.first_reading(inputs.job):
                    inputs = open_inputs(job.updated(output_dir=inputs.job.output_dir, data=changes))
                report = run_in(folder, inputs, backend, stop, Display(stop))
        except Exception as error:
            backend.announce(error)
            raise
        backend.announce(result := folder.to_result(report))
    show_summary(report, folder)
    return result


def open_inputs(job: Job, kind: str = "", *more: Any) -> Inputs:
    """Also settles where the output goes, and puts a note in the job in place of each table in memory.

    `kind` and `more` go into the name of a folder that the job leaves open.
    """
    if job.starts_from_folder:
        job = job.updated(model={"name": earlier_output(str(job.model.name))})
    if job.train.mlflow:
        imported_mlflow()
    origin = open_origin(job)
    roles = [role for role in COLUMNS.get(job.task, ()) if role not in job.data.columns]
    sources = open_splits(job, task_class(job.task).reads, origin.task.known() if origin else Known(roles))
    in_memory = [split for split, opened in sources.items() if not isinstance(opened[0], File)]
    output = job.output_dir
    if output is None:
        # Named by the job, so that the same command continues its run and another job does not collide with it.
        paths = {split: str(getattr(job.data, split)) for split in sources if split not in in_memory}
        data = {split: within_working_copy(path) or path for split, path in paths.items()}
        data |= {split: sources[split][0].stamp() for split in in_memory}
        output = os.path.abspath(
            f"runs/{job.task}-{kind and f'{kind}-'}{fingerprint([naming_keys(job), data, *more])[:8]}"
        )
    cache = job.data.cache_dir and lasting_output(job.data.cache_dir, "data.cache_dir")
    notes = dict.fromkeys(in_memory, "(given in memory)")
    job = job.updated(output_dir=lasting_output(output, "output_dir"), data={**notes, "cache_dir": cache})
    if origin and not origin.stands_in_for:
        refuse_as_output(origin.folder, Place.of(str(job.output_dir)))
    (origin.task if origin else task_class(job.task)).check_input(job, sources, origin)
    return Inputs(job, sources, origin)


def shared_places(inputs: Inputs, folder: RunFolder) -> Shared:
    cache, origin = inputs.job.data.cache_dir, inputs.origin
    read = {
        f"data.{split}": [source.place for source in opened if isinstance(source, File)]
        for split, opened in inputs.sources.items()
    }
    if inputs.job.starts_from_folder:
        read["model.name"] = [origin.folder / "config.json" if origin else Place.of(str(inputs.job.model.name))]
    written = {"output_dir": folder.place} | ({"data.cache_dir": Place.of(cache)} if cache else {})
    return Shared(read, written)


def run_in(
    folder: RunFolder,
    inputs: Inputs,
    backend: Backend,
    stop: StopRequest,
    display: Display,
    scores_test: bool = True,
    reports: bool = True,
) -> dict[str, Any]:
    """Prepare, train and report, in a folder that the caller has claimed."""
    job, sources, origin, shared = inputs.job, inputs.sources, inputs.origin, shared_places(inputs, folder)
    earlier = None if job.overwrite else folder.earlier_run()
    if earlier:  # what the job states can be compared before any data is read
        stated = {key: value for key, value in defining_keys(job).items() if value not in (None, "auto", {})}
        if origin:  # its features come from the earlier model, whatever defaults the job's own have
            stated = {key: value for key, value in stated.items() if not key.startswith("data.features.")}
        folder.refuse_other_job(earlier, stated, {})
    cache = Place.of(job.data.cache_dir) if job.data.cache_dir else folder.cache
    refuse_file_as_folder(cache, "data.cache_dir")
    key, started = cache_key(job, sources, origin), time.perf_counter()
    cached = find_prepared(job, cache, key)
    prepared = cached or prepare(job, sources, origin, cache, key, backend.mapper(shared, inputs.are_small()))
    try:
        seconds = None if cached else time.perf_counter() - started
        plan = replace(make_plan(inputs, prepared, folder, earlier), scores_test=scores_test)
        if earlier and (report := _finished(plan)):
            folder.tidy(prepared.folder)
            if reports and not folder.report.exists():
                write_report(plan, inputs, folder)
            return report
        backend.start(shared)
    except InputError:
        if not cached and not job.data.cache_dir:
            prepared.folder.remove()
        raise

    show_data(prepared, seconds)
    if not folder.record.exists():  # marks the folder as ours
        plan.record()
    elif earlier and job.train.schedule in ("linear", "cosine") and earlier["total_steps"] != plan.total_steps:
        say(f"The {job.train.schedule} schedule now follows the new length of {plan.total_steps:,} steps.")
    folder.tidy(prepared.folder)
    with closing(display), tracked(plan) if job.train.mlflow else nullcontext():
        try:
            backend.fit(plan, display)
        except Interrupted as stopped:
            raise Interrupted(stop.signal_number or stopped.signal_number, stopped.saved_step) from None
    if reports:
        write_report(plan, inputs, folder)
    return folder.result.read_json()


def write_report(plan: Plan, inputs: Inputs, into: RunFolder, trials: Sequence[dict[str, Any]] = ()) -> None:
    if not plan.job.train.report:
        return
    try:
        if not into.may_write_report():
            raise FileExistsError("a file of yours has its name")
        from scarabs.reporting.report import run_page

        into.report.write_bytes(run_page(plan, inputs.sources, trials))
    except Exception as error:  # the model is saved, and must not be reported as lost for a picture
        warn(f"{into.report} was not written: {type(error).__name__}: {str(error).partition(chr(10))[0]}")


def make_plan(inputs: Inputs, prepared: Prepared, folder: RunFolder, earlier: dict[str, Any] | None) -> Plan:
    task, origin = prepared.task(), inputs.origin
    job = task.settle(inputs.job, len(prepared.splits["train"]), origin)
    job = with_loop_defaults(job, prepared, next(iter(task.metric_signs)), earlier["job"] if earlier else {})
    identity = prepared.identity | ({"origin": origin.identity()} if origin else task.starting_point(job))
    if earlier:
        folder.refuse_other_job(earlier, defining_keys(job), identity)
    run_id = earlier["run_id"] if earlier else uuid.uuid4().hex
    return Plan(job, prepared, folder, identity, origin.folder if origin else None, run_id, task.window_rows())


def _finished(plan: Plan) -> dict[str, Any] | None:
    """The result of the run in the folder, unless the job asks for more steps than it took."""
    folder = plan.folder
    report = folder.finished_result()
    if report and plan.scores_test and "test" in plan.prepared.splits and "test" not in report:
        return None
    if report and (report["stopped_early"] or report["steps"] >= plan.total_steps):
        more = "" if report["stopped_early"] else "Raise train.epochs or train.max_steps to extend it. "
        say(f"The run in {folder} is already finished. {more}Pass overwrite=true to train it again.")
        return report
    if folder.has_model() and not folder.checkpoint_steps():
        raise InputError(
            f"{folder} has no checkpoint left to continue from. Start from its model, with model.name={folder.model} "
            "and another output_dir."
        )
    return None
