"""Which of a job's values are paths. They are made absolute, since a worker's current folder is not the driver's."""

import glob
import os
import re
from collections.abc import Mapping
from typing import Any

from scarabs.job import SPLITS
from scarabs.location import as_location
from scarabs.task_registry import LANGUAGE_TASKS, PRETRAINED_TASKS
from scarabs.zoo import ZOO

_URI = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_PATHS = ("output_dir", "code", "data.cache_dir", "train.deepspeed", *(f"data.{split}" for split in SPLITS))
_PATHS_OR_NAMES = ("model.name", "model.tokenizer", "model.chat_template")
_SECTIONS = ("data", "model", "train", "tune")
LISTING_KINDS = ("choice", "grid", "grid_search")  # the distributions of a search that list their values


def absolute(path: str, folder: str) -> str:
    if _URI.match(path):
        return as_location(path)
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def anchored_job(keys: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """The keys need not have been checked: what is not of the expected form stays as it is."""
    return {key: anchored_value(key, value, keys.get("task"), folder) for key, value in keys.items()}


def anchored_value(key: str, value: Any, task: Any, folder: str) -> Any:
    """One dotted key's value, as a job would have it."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if key in _SECTIONS and isinstance(value, Mapping):
        return {name: anchored_value(f"{key}.{name}", inner, task, folder) for name, inner in value.items()}
    if key == "tune.space" and isinstance(value, Mapping):
        return {name: _anchored_spec(str(name), spec, task, folder) for name, spec in value.items()}
    if key in _PATHS and isinstance(value, list):
        return [absolute(item, folder) if isinstance(item, str) and item else item for item in value]
    if not (isinstance(value, str) and value):
        return value
    if key == "train.mlflow":
        return as_location(value)
    is_path = key in _PATHS or (key in _PATHS_OR_NAMES and _names_a_path(value, key, task, folder))
    return absolute(value, folder) if is_path else value


def _anchored_spec(key: str, spec: Any, task: Any, folder: str) -> Any:
    """What a search's space has under a key: a fixed value, a distribution or further keys."""
    if not isinstance(spec, Mapping):
        return anchored_value(key, spec, task, folder)
    return {
        name: [anchored_value(key, value, task, folder) for value in inner]
        if name in LISTING_KINDS and isinstance(inner, list)
        else _anchored_spec(f"{key}.{name}", inner, task, folder)
        for name, inner in spec.items()
    }


def moved_job(keys: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    """The job that a run stored in the folder `old`, once that folder has been moved or copied to `new`."""
    moved = {name: dict(value) if isinstance(value, Mapping) else value for name, value in keys.items()}
    for key in (*_PATHS, *_PATHS_OR_NAMES):
        section, _, name = key.rpartition(".")
        holder = moved.get(section) if section else moved
        if isinstance(holder, dict) and (value := holder.get(name)):
            follow = _moved_output if key in ("output_dir", "data.cache_dir") else _moved_input
            paths = [follow(path, old, new) for path in (value if isinstance(value, list) else [value])]
            holder[name] = paths if isinstance(value, list) else paths[0]
    return moved


def _relative(path: Any, folder: str) -> str | None:
    """The way from a folder to a path, if both are on a disk or the path lies inside."""
    if not isinstance(path, str):
        return None
    if path.startswith("/") and folder.startswith("/"):
        return os.path.relpath(path, folder)
    inner, outer = (text.partition("?")[0].rstrip("/") + "/" for text in (path, folder))
    return inner.removeprefix(outer) or "." if inner.startswith(outer) else None


def _is_there(path: str) -> bool:
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _moved_input(path: Any, old: str, new: str) -> Any:
    if (relative := _relative(path, old)) is None:
        return path
    moved, is_inside = os.path.normpath(os.path.join(new, relative)), relative.split("/")[0] != ".."
    return moved if _is_there(moved) and (is_inside or not _is_there(path)) else path


def _moved_output(path: Any, old: str, new: str) -> Any:
    """A cache outside the run may be shared, and stays so. If it is gone, the run makes its own."""
    if (relative := _relative(path, old)) is None:
        return path
    moved, is_inside = os.path.normpath(os.path.join(new, relative)), relative.split("/")[0] != ".."
    if is_inside or os.path.isdir(moved):
        return moved
    return path if os.path.isdir(path) else None


def located(name: str) -> str:
    """A language model's name from the command line, as a job would have it."""
    return anchored_value("model.name", name, LANGUAGE_TASKS[0], os.getcwd())


def _names_a_path(name: str, key: str, task: Any, folder: str) -> bool:
    path = absolute(name, folder)
    if key == "model.chat_template":
        return "{" not in name
    if task not in PRETRAINED_TASKS:
        return name not in ZOO and ("/" in name or os.path.isdir(path))
    # A hub id is `owner/name`. It is taken for a path if that exists, or the folder `owner` does.
    is_hub_like = name.count("/") == 1 and not name.startswith((".", "~"))
    return os.path.isdir(os.path.dirname(path)) if is_hub_like else "/" in name or os.path.isdir(path)
