"""What a command's output must not replace: its input, the data that its model learnt from, and the files of a run."""

import glob
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from scarabs.core.checksums import path_checksum, read_checksums
from scarabs.core.errors import InputError
from scarabs.core.job import SPLITS
from scarabs.core.job_file import parse_job_text, read_job_file
from scarabs.core.storage import Place
from scarabs.training.model_folder import PREPROCESSING_FILE

_RUN_MARKERS = ("run.json", "sweep.json")
_RUN_ENTRY = re.compile(
    r"model|checkpoints|cache|tensorboard|trials|final|base|origin|metrics\.jsonl|trials\.csv|choices(-.+)?\.parquet"
)


def refuse_replacing(output: Place, inputs: Iterable[Place], model: Place | None = None) -> None:
    """`output` is a file or a folder. Links of either kind are seen through."""
    if not (replaced := _files_at(output)):
        return
    identities = set(map(_identity, replaced))
    if any(output.holds(place) or _identity(place) in identities for place in inputs):
        raise InputError(f"--output {output} would replace the input. Choose another path.")
    if model is None:
        return
    noted = set((read_checksums(model) or {}).get("inputs", ()))
    is_noted = any(path_checksum(file) in noted for file in replaced)
    if is_noted or _is_data_of(_run_of(model), replaced):
        raise InputError(f"--output {output} would replace the model's own data. Choose another path.")
    if model.holds(output) or _belongs_to_a_run(output) or _belongs_to_a_run(output.resolved()):
        raise InputError(f"--output {output} would replace a file of a model or its run. Choose another path.")


def _identity(file: Place) -> tuple[object, object]:
    if file.is_local and os.path.exists(file.path):
        found = os.stat(file.path)
        return found.st_dev, found.st_ino
    return file.scheme, file.path


def _files_at(place: Place) -> list[Place]:
    if place.is_folder():
        return [place / name for name in place.sizes()]
    return [place] if place.exists() else []


def _belongs_to_a_run(place: Place) -> bool:
    while (folder := place.parent).path not in ("/", place.path):
        if _RUN_ENTRY.fullmatch(place.name) and any((folder / marker).exists() for marker in _RUN_MARKERS):
            return True
        if place.name in ("vocabularies", "catalogue.parquet") and (folder / PREPROCESSING_FILE).exists():
            return True
        place = folder
    return False


def _run_of(model: Place) -> Place:
    folder = model.resolved().parent
    return folder.parent if folder.name == "checkpoints" else folder


def _named_data(run: Place) -> list[str]:
    """The files, folders and globs that the run's job reads."""
    if run.path == "/" or not (stored := run / "job.yaml").exists():
        return []
    try:
        keys = read_job_file(stored.path) if run.is_local else parse_job_text(stored.read_bytes(), stored)
    except InputError:  # not a file of ours
        return []
    data = keys["data"] if isinstance(keys.get("data"), dict) else {}
    paths: list[object] = list(data["vectors"].values()) if isinstance(data.get("vectors"), dict) else []
    for value in map(data.get, (*SPLITS, "cache_dir")):
        paths += value if isinstance(value, list) else [value]
    return [path for path in paths if isinstance(path, str)]


def _is_data_of(run: Place, replaced: list[Place]) -> bool:
    identities = set(map(_identity, replaced))
    for location in _named_data(run):
        if "://" in location:  # compared by name, since this command may have no credentials for that store
            named = location.partition("?")[0].rstrip("/")
            patterns = glob.escape(named), named, f"{named}/*", named.replace("/**/", "/")
            if any(fnmatchcase(file.scheme + file.path, pattern) for file in replaced for pattern in patterns):
                return True
            continue
        for place in map(Place.of, {location, *glob.glob(location, recursive=True)}):
            found = [file for file in _files_at(place) if _identity(file) in identities]
            # A run may lie in its data's folder, and what lies in the run is then no data.
            if any(not (place.holds(run) and run.holds(file)) for file in found):
                return True
    return False
