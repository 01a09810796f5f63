"""From a job to the plan that its workers follow. Only the cache is written."""

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import scarabs
from scarabs.cluster.backends import Backend, Shared
from scarabs.commands.reporting.tracker import imported_mlflow
from scarabs.core import checksums, plugins
from scarabs.core.errors import InputError
from scarabs.core.hashing import fingerprint
from scarabs.core.job import IN_MEMORY, SPLITS, Job, is_path
from scarabs.core.lock import in_turn
from scarabs.core.storage import Place, refuse_file_as_folder
from scarabs.core.submitted import earlier_output, persistent_output, within_working_copy
from scarabs.core.task_registry import new_task
from scarabs.data.agreement import checked_splits
from scarabs.data.formats.file import File
from scarabs.data.formats.memory import is_dataset, is_dataset_dict, open_memory
from scarabs.data.inputs import paths_in
from scarabs.data.known import KnownColumns
from scarabs.data.source import Source, every_input, every_source
from scarabs.data.splits import Mapper, open_splits
from scarabs.training.plan import Plan, with_loop_defaults
from scarabs.training.preparation.label_columns import align_splits
from scarabs.training.preparation.origin import Origin, open_origin, refuse_as_output
from scarabs.training.preparation.prepare import Prepared, cache_key, find_prepared, prepare
from scarabs.training.preparation.sample import load_sample
from scarabs.training.preparation.splits import open_data
from scarabs.training.run_folder import RunFolder
from scarabs.training.run_record import (
    OtherJob,
    Record,
    defining_keys,
    naming_keys,
    with_first_default_model,
    with_stored_defaults,
    with_stored_optimizer,
    with_stored_split,
)
from scarabs.training.tasks.abilities import LooksUp
from scarabs.training.tasks.loading import load_task
from scarabs.training.tasks.task import Task

WORTH_RAY_DATA = 32 << 20  # bytes of input


@dataclass(frozen=True)
class Inputs:
    job: Job
    sources: dict[str, list[Source]]
    origin: Origin | None
    data_commits: dict[str, str] = field(default_factory=dict)

    def are_small(self) -> bool:
        if new_task(self.job.task).encoder.reads == "images":  # a short table may name any number of them
            return False
        # Each size may be a request to an object store.
        return all(total < WORTH_RAY_DATA for total in accumulate(one.size() for one in every_input(self.sources)))


def open_inputs(job: Job, kind: str = "", *more: Any) -> Inputs:
    """Also settles where the output goes, and puts a note in the job in place of each table in memory.

    `kind` and `more` go into the name of a folder that the job leaves open.
    """
    if job.starts_from_folder:
        job = job.updated(model={"name": earlier_output(str(job.model.name))})
    if job.train.mlflow:
        imported_mlflow()
    origin = open_origin(job)
    task = origin.task if origin else new_task(job.task)
    known = task.encoder.known_columns() if origin else KnownColumns(task.encoder.roles.expected(job))
    job = job.updated(data=_opened_tables(job))
    output = job.output_dir or _default_output(job, kind, more)
    cache = job.data.cache_dir and persistent_output(job.data.cache_dir, "data.cache_dir")
    job = job.updated(output_dir=persistent_output(output, "output_dir"), data={"cache_dir": cache})
    folder = RunFolder(Place.of(str(job.output_dir)))
    earlier = folder.read_record() if folder.place.is_folder() and not job.overwrite else None
    commits = dict(earlier.data_commits) if earlier else {}
    # A run or a sweep of 0.2.0 goes on with the split and the model that it began with.
    if earlier:
        keeps_its_rows = not earlier.release
    else:
        sweep = folder.place.parent.parent if folder.place.parent.name == "trials" else folder.place
        keeps_its_rows = not job.overwrite and is_first_format_sweep(sweep)
    if keeps_its_rows:
        job = with_first_default_model(job)
        sources = open_splits(job, task.encoder.reads, known)
    else:
        job, sources = open_data(job, known, commits)
        sources = checked_splits(sources)
    in_memory = [split for split, opened in sources.items() if not isinstance(opened[0], File)]
    job = job.updated(data=dict.fromkeys(in_memory, IN_MEMORY))
    if origin and not origin.stands_in_for:
        named = Place.of(str(job.model.name))
        is_converted = not named.holds(origin.folder)
        refuse_as_output(named if is_converted else origin.folder, Place.of(str(job.output_dir)))
    if isinstance(encoder := (task if origin else task.for_job(job)).encoder, LooksUp):
        job = encoder.open_lookups(job, sources)
    task.check_input(job, sources, origin)
    if not keeps_its_rows:
        align_splits(task.encoder, job, sources, origin)
    return Inputs(job, sources, origin, commits)


def is_first_format_sweep(folder: Place) -> bool:
    """Whether this is the folder of a sweep that 0.2.0 began."""
    with suppress(OSError, ValueError, AttributeError):
        return (folder / "sweep.json").read_json().get("release") is None
    return False


def _opened_tables(job: Job) -> dict[str, Any]:
    """Those in memory, so that each is converted once. A Dataset waits, since it may be a split of `data.train`."""
    opened = {}
    for split in SPLITS:
        rows, key = getattr(job.data, split), f"data.{split}"
        if rows is not None and paths_in(rows, key) is None and not (is_dataset(rows) or is_dataset_dict(rows)):
            opened[split] = open_memory(rows, key, exact_objects=bool(job.train.rewards))
    return opened


def _default_output(job: Job, kind: str, more: Sequence[Any]) -> str:
    """Named by the job, so that the same command continues its run and another job does not collide with it."""
    data: dict[str, Any] = {}
    given = {split: getattr(job.data, split) for split in SPLITS}
    for split, rows in (given | {f"join.{at}": join.table for at, join in enumerate(job.data.join)}).items():
        key = f"data.{split}"
        if is_dataset_dict(rows):
            data[split] = {str(name): open_memory(own, key).stamp() for name, own in rows.items()}
        elif rows is not None and paths_in(rows, key) is None:
            data[split] = open_memory(rows, key).stamp()
        elif rows is not None:
            data[split] = within_working_copy(str(rows)) or str(rows)
    name = fingerprint([naming_keys(job), data, *more])[:8]
    return os.path.abspath(f"runs/{job.task}-{kind and f'{kind}-'}{name}")


def shared_places(inputs: Inputs, folder: RunFolder) -> Shared:
    cache, origin = inputs.job.data.cache_dir, inputs.origin
    read = {
        f"data.{split}": [source.place for source in opened if isinstance(source, File)]
        for split, opened in inputs.sources.items()
    }
    side_tables = inputs.sources["train"][0].additions.tables
    if files := [source.place for table in side_tables for source in table if isinstance(source, File)]:
        read["data.join"] = files
    if inputs.job.starts_from_folder and (origin or Place.of(str(inputs.job.model.name)).exists()):
        read["model.name"] = [origin.folder / "config.json" if origin else Place.of(str(inputs.job.model.name))]
    for key, names in ("model.teacher", [inputs.job.model.teacher or ""]), ("train.rewards", inputs.job.train.rewards):
        if models := [Place.of(name) for name in names if is_path(name)]:
            read[key] = models
    written = {"output_dir": folder.place} | ({"data.cache_dir": Place.of(cache)} if cache else {})
    return Shared(read, written)


def prepared_for(
    inputs: Inputs, folder: RunFolder, backend: Backend, stored: Task | None = None, validated: Task | None = None
) -> tuple[Prepared, float | None]:
    """Also gives the seconds that preparing took, or `None` if the rows were in the cache."""
    job, sources, origin = inputs.job, inputs.sources, inputs.origin
    cache = Place.of(job.data.cache_dir) if job.data.cache_dir else folder.cache
    refuse_file_as_folder(cache, "data.cache_dir")
    variants = ["held-out rows too"] if validated else [stored.identity()] if stored else []
    key, started = cache_key(job, sources, origin, *variants), time.perf_counter()
    if cached := find_prepared(job, cache, key):
        return cached, None
    mapper = backend.mapper(shared_places(inputs, folder), inputs.are_small())
    return prepare(job, sources, origin, cache, key, mapper, stored, validated), time.perf_counter() - started


def prepared_once(inputs: Inputs, mapper: Mapper) -> Prepared:
    """Of a sweep's trials that need the same rows at the same time, one prepares them and the others wait."""
    job, cache = inputs.job, Place.of(str(inputs.job.data.cache_dir))
    key = cache_key(job, inputs.sources, inputs.origin)
    if found := find_prepared(job, cache, key):
        return found
    turn = cache / "turns" / key
    turn.make_folder()
    with in_turn(turn):
        return find_prepared(job, cache, key) or prepare(job, inputs.sources, inputs.origin, cache, key, mapper)


def plan_run(inputs: Inputs, folder: RunFolder, backend: Backend) -> tuple[Plan, float | None]:
    """The plan that continues the run in the folder, or starts one; and the seconds of `prepared_for`."""
    earlier, stored = None if inputs.job.overwrite else folder.earlier_run(), None
    if earlier and earlier.release != scarabs.__version__:
        inputs = replace(inputs, job=with_stored_defaults(inputs.job, earlier.job))
        stored = _stored_preprocessing(folder)
    if earlier:  # what the job states can be compared before any data is read
        inputs = replace(inputs, job=with_stored_optimizer(with_stored_split(inputs.job, earlier.job), earlier.job))
        stated = {key: value for key, value in defining_keys(inputs.job).items() if value not in (None, "auto", {})}
        if inputs.origin:  # its features come from the earlier model, whatever defaults the job's own have
            stated = {key: value for key, value in stated.items() if not key.startswith("data.features.")}
        earlier.refuse_other_job(folder, stated, {})
    prepared, seconds = prepared_for(inputs, folder, backend, stored)
    try:
        if inputs.job.overwrite and (stopped := _stopped_overwrite(inputs, prepared, folder)):
            return stopped, seconds
        if earlier and stored:  # it is the run's own, whatever this release would note with it
            earlier = replace(earlier, content=earlier.content | {"preprocessing": prepared.identity["preprocessing"]})
        return make_plan(inputs, prepared, folder, earlier), seconds
    except InputError:
        forget_rows(inputs.job, prepared, seconds)
        raise


def forget_rows(job: Job, prepared: Prepared, seconds: float | None) -> None:
    """A job that is refused leaves its `output_dir` as it was."""
    if seconds is not None and not job.data.cache_dir:
        prepared.folder.remove()


def _stored_preprocessing(folder: RunFolder) -> Task:
    """Another release may infer other kinds from the same rows, so its run goes on with what it fitted."""
    problems = []
    for place in (*map(folder.checkpoint, reversed(folder.checkpoint_steps())), folder.model):
        try:
            checksums.verify(place, with_weights=False)
            return load_task(place)
        except InputError as error:
            problems.append(error)
    raise problems[0]


def _stopped_overwrite(inputs: Inputs, prepared: Prepared, folder: RunFolder) -> Plan | None:
    """Repeating a command continues its run, also if it has overwrite=true. Any change to it starts again."""
    earlier = folder.read_record()
    if not earlier or earlier.overwrites_with != _code_digest() or folder.finished_result():
        return None
    with suppress(OtherJob):
        plan = make_plan(inputs, prepared, folder, earlier, inherits=False)
        return plan if plan.total_steps == earlier.total_steps else None
    return None


def _code_digest() -> str:
    files = [Path(file) for file in plugins.own_modules().values()]
    return fingerprint(sorted(checksums.checksum(file.read_bytes()) for file in files if file.is_file()))


def make_plan(
    inputs: Inputs, prepared: Prepared, folder: RunFolder, earlier: Record | None, inherits: bool = True
) -> Plan:
    """Unless it `inherits`, the job must have the earlier run's settings by its own defaults."""
    task, origin = prepared.task(), inputs.origin
    job = task.fill_defaults(inputs.job, len(prepared.splits["train"]), origin)
    job = with_loop_defaults(job, prepared, task, origin, earlier.job if earlier else {}, inherits)
    identity = prepared.identity | ({"origin": origin.identity()} if origin else task.model_source.start_identity(job))
    if earlier:
        earlier.refuse_other_job(folder, defining_keys(job), identity)
    record = earlier or Record(
        run_id=uuid.uuid4().hex,
        job={},
        content={},
        total_steps=0,
        release=scarabs.__version__,
        overwrites_with=_code_digest() if job.overwrite else None,
        keeps_older_model=folder.has_model(),
        data_commits=inputs.data_commits,
    )
    sources = every_source(inputs.sources)
    files = [source.place for source in every_input(inputs.sources) if isinstance(source, File)]
    files += map(Place.of, inputs.job.data.vectors.values())
    return Plan(
        job,
        prepared,
        folder,
        identity,
        origin.folder if origin else None,
        record.run_id,
        task.encoder.window_rows(),
        began=record,
        continues=bool(earlier),
        sample=load_sample(prepared.folder, sources),
        inputs=list(map(checksums.path_checksum, files)),
    )
