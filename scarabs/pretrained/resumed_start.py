"""Which model a run that continues started from. It keeps to that one, whatever its name now stands for."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from scarabs.core import checksums
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.pretrained.kept import kept_folder
from scarabs.pretrained.named import Named
from scarabs.training.model_folder import PREPROCESSING_FILE
from scarabs.training.run_folder import RunFolder


def as_kept(named: Named, identity: str, job: Job) -> Named:
    """The run's own copy of the model, once it has one. A damaged copy gives way to the original, which restores it."""
    folder = kept_folder(Place.of(str(job.output_dir)), identity)
    if checksums.damaged_file(folder, with_weights=False) and named.has_identity(identity):
        return named
    kept = replace(named, name=str(folder))
    return kept if kept.has_identity(identity) else named


def earlier_record(job: Job) -> dict[str, Any]:
    """The preprocessing that the run in the job's folder saved last, if the job continues that run."""
    run = RunFolder(Place.of(str(job.output_dir)))
    record = run.read_record()
    # A job with overwrite=true continues only a run that itself began so, and has not finished.
    if not record or (job.overwrite and not record.overwrites_with):
        return {}
    folders = [run.checkpoint(step) for step in reversed(run.checkpoint_steps())]
    if not record.keeps_older_model:
        folders.append(run.model)
    for saved in folders:
        with suppress(FileNotFoundError, ValueError):
            if not checksums.damaged_file(saved, with_weights=False):
                return (saved / PREPROCESSING_FILE).read_json()
    return {}
