"""The models that a run needs for good: an adapter's base, and the reference of a loss.

Each lies in the run's folder as `base/IDENTITY`, so that it outlasts the folder that it came from. Its weights are
hard links where they can be. scarabs replaces a file by renaming another, which leaves a link's content alone. A
program that writes into the file changes both, and the checksums of the kept folder show that.
A run that continues keeps to the model that it started from, whatever its name now stands for.
"""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from scarabs.core import checksums
from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.node_copies import keeping_copies
from scarabs.core.storage import Place, is_partial
from scarabs.pretrained.named import ADAPTER_FILE, CHANGED_BASE, KEPT_FOLDER, LOCAL_IDENTITY, SMALL_FILE, Named
from scarabs.training.model_folder import PREPROCESSING_FILE
from scarabs.training.run_folder import RunFolder


def kept_folder(run: Place, identity: str) -> Place:
    return run / KEPT_FOLDER / identity


def keep(model: Named, identity: str, run: Place) -> None:
    """Make sure that `run` has a whole copy of the model with this identity, and of each local one beneath it."""
    folder = kept_folder(run, identity)
    is_whole = (folder / checksums.CHECKSUMS_FILE).exists() and not checksums.damaged_file(folder)
    if not model.has_identity(identity):
        checksums.verify(folder)
        if not is_whole:
            raise InputError(f"{model.name} has changed since this job first read it. Repeat the command.")
        model = Named(str(folder))
    base = model.adapted()
    if base and base.folder:
        keep(base, base.identity(), run)
    if not is_whole:
        _copy(model, base, folder)


def _copy(model: Named, base: Named | None, folder: Place) -> None:
    assert model.folder
    weights, small = list(model.weight_files()), list(filter(SMALL_FILE.fullmatch, model.folder.sizes()))
    # Another program's adapter does not say which weights its base had.
    facts = {"adapts": {"identity": base.identity(), "commit": base.hub_commit()}} if base else {}
    with (
        keeping_copies(),
        model.located(with_weights=True) as local,
        folder.publishing(last=checksums.CHECKSUMS_FILE) as staging,
    ):
        model.verify_own_files()
        source, new = Place.of(local), Place.of(staging)
        for name in weights:
            link_or_copy(source / name, new / name)
        for name in small:  # transformers writes these in place
            (source / name).copy_to(new / name)
        if Named(str(new)).identity() != folder.name:
            raise InputError(f"{model.name} changed while it was read. Repeat the command.")
        checksums.write_checksums(new, [*weights, *small], **facts)


def link_or_copy(source: Place, target: Place) -> None:
    if source.is_local:
        with suppress(OSError):  # on another disk, or one that has no links
            os.link(os.path.realpath(source.path), target.path)
            return
    source.copy_to(target)


def keep_start_of(model: Place, run: Place) -> None:
    """Keep in `run` whatever a finished model of another run needs."""
    named = Named(str(model))
    if start := _start_of(named):
        keep(named.find_base(start, []) or Named(named.record()["start"]), start, run)


def _start_of(model: Named) -> str | None:
    """The identity of the local model that this one cannot do without."""
    record = model.record()
    is_needed = record.get("reference") or (model.folder and (model.folder / ADAPTER_FILE).exists())
    return record["base"] if is_needed and LOCAL_IDENTITY.fullmatch(record.get("base", "")) else None


def remove_unused(run: RunFolder) -> None:
    """Remove the kept models that neither the run's model nor any of its checkpoints needs."""
    if not (kept := (run.place / KEPT_FOLDER).children()):
        return
    needed, followed = set[str](), set[str]()
    for saved in (run.model, *map(run.checkpoint, run.checkpoint_steps())):
        try:
            identity = _start_of(Named(str(saved))) if (saved / PREPROCESSING_FILE).exists() else None
            if (saved / ADAPTER_FILE).exists():
                needed.add((saved / ADAPTER_FILE).read_json()["base_model_name_or_path"].rpartition("/")[2])
        except (InputError, ValueError, KeyError):  # what a damaged folder needs is unknown
            return
        while identity and LOCAL_IDENTITY.fullmatch(identity) and identity not in followed:
            followed.add(identity)
            facts = checksums.read_checksums(kept_folder(run.place, identity))
            if facts is None and kept_folder(run.place, identity).exists():
                return
            identity = (facts or {}).get("adapts", {}).get("identity")
    for folder in kept:
        has_our_name = LOCAL_IDENTITY.fullmatch(folder.name) or CHANGED_BASE.fullmatch(folder.name)
        is_ours = has_our_name and (folder / checksums.CHECKSUMS_FILE).exists()
        if is_partial(folder.name) or (is_ours and folder.name not in needed | followed):
            folder.remove()
    if not (run.place / KEPT_FOLDER).children():
        (run.place / KEPT_FOLDER).remove()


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
