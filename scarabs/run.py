"""The driver: from a job to a finished run. Nothing in the run's folder changes until every check has passed."""

import os
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from scarabs.cluster.backends import Backend, backend_for
from scarabs.console import say
from scarabs.data.prepare import Prepared, cache_key, find_prepared, prepare
from scarabs.data.source import Source
from scarabs.data.splits import open_splits
from scarabs.display import Display, show_data, show_summary
from scarabs.errors import InputError, disk_errors
from scarabs.hashing import fingerprint
from scarabs.job import Job
from scarabs.job_file import load_job
from scarabs.result import Result
from scarabs.run_folder import RunFolder, defining_keys
from scarabs.signals import Interrupted, StopRequest
from scarabs.storage import Place
from scarabs.tasks.base import task_class
from scarabs.training.plan import Plan, check_validation_is_there, with_loop_defaults


def train(job: Job | Mapping[str, Any] | str | os.PathLike[str]) -> Result:
    """Run a job, given as a dict, a `Job` or the path of a YAML file, or continue it where it stopped.

    Raises `InputError` for a bad job or bad data, and `TrainingError` if a sound job cannot finish.
    """
    job, stop = load_job(job), StopRequest()
    check_validation_is_there(job)
    with stop.listening(), closing(backend_for(job.cluster)) as backend:
        sources = open_splits(job)
        task_class(job.task).check_input(job, sources)
        job = _with_paths_only(job, sources)
        folder = RunFolder(Place.of(str(job.output_dir)))
        with disk_errors(folder), folder.claimed():
            report = _run(job, sources, folder, backend, stop)
    show_summary(report, str(folder.model))
    return folder.to_result(report)


def _with_paths_only(job: Job, sources: Mapping[str, list[Source]]) -> Job:
    """The job with an output folder, and with a note in place of each table in memory."""
    given = {split: getattr(job.data, split) for split in sources}
    in_memory = [split for split, opened in sources.items() if not opened[0].is_file]
    if job.output_dir is None:
        # Named by the job, so that the same command continues its run and another job does not collide with it.
        data = given | {split: sources[split][0].stamp() for split in in_memory}
        job = job.updated(output_dir=os.path.abspath(f"runs/{job.task}-{fingerprint([defining_keys(job), data])[:8]}"))
    return job.updated(data=dict.fromkeys(in_memory, "(given in memory)"))


def _run(
    job: Job, sources: dict[str, list[Source]], folder: RunFolder, backend: Backend, stop: StopRequest
) -> dict[str, Any]:
    earlier = None if job.overwrite else folder.earlier_run()
    if earlier:  # what the job states can be compared before any data is read
        stated = {key: value for key, value in defining_keys(job).items() if value not in (None, "auto")}
        folder.refuse_other_job(earlier, stated, {})
    cache = Place.of(job.data.cache_dir) if job.data.cache_dir else folder.cache
    key, started = cache_key(job, sources), time.perf_counter()
    cached = find_prepared(cache, key)
    prepared = cached or prepare(job, sources, cache, key, backend.mapper(folder.place, cache))
    try:
        seconds = None if cached else time.perf_counter() - started
        plan = _make_plan(job, prepared, folder, earlier)
        if earlier and (report := _finished(plan)):
            folder.tidy(prepared.folder)
            return report
        backend.start(folder.place, cache)
    except InputError:
        if not cached and not job.data.cache_dir:
            prepared.folder.remove()
        raise

    show_data(prepared, seconds)
    if not earlier:
        folder.clear()
        folder.write_job(plan.job, prepared.identity)
    folder.tidy(prepared.folder)
    with closing(Display(stop)) as display:
        try:
            backend.fit(plan, display)
        except Interrupted as stopped:
            raise Interrupted(stop.signal_number or stopped.signal_number, stopped.saved_step) from None
    return folder.result.read_json()


def _make_plan(job: Job, prepared: Prepared, folder: RunFolder, earlier: dict[str, Any] | None) -> Plan:
    task = prepared.task()
    job = task.settle(job, len(prepared.splits["train"]))
    job = with_loop_defaults(job, prepared, next(iter(task.metric_signs)), earlier["job"] if earlier else {})
    if earlier:
        folder.refuse_other_job(earlier, defining_keys(job), prepared.identity)
    return Plan(job, prepared, folder)


def _finished(plan: Plan) -> dict[str, Any] | None:
    """The result of the run in the folder, unless the job asks for more steps than it took."""
    folder = plan.folder
    report = folder.finished_result()
    if report and (report["stopped_early"] or report["steps"] >= plan.total_steps):
        more = "" if report["stopped_early"] else "Raise train.epochs or train.max_steps to extend it. "
        say(f"The run in {folder} is already finished. {more}Pass overwrite=true to train it again.")
        return report
    if report and not folder.checkpoint_steps():
        raise InputError(f"{folder} has no checkpoint left to extend its run from. Choose another output_dir.")
    if report and plan.job.train.schedule in ("linear", "cosine"):
        say(f"The {plan.job.train.schedule} schedule now follows the new length of {plan.total_steps:,} steps.")
    return None
