"""Which of a job's values are paths. They are made absolute, since a worker's current folder is not the driver's."""

import glob
import os
import re
from collections.abc import Mapping
from typing import Any

from scarabs.core.errors import nearest
from scarabs.core.job import SPLITS, location_keys, with_side_tables
from scarabs.core.location import as_location
from scarabs.core.task_registry import LANGUAGE_TASKS, PRETRAINED_TASKS
from scarabs.core.zoo import ZOO

HUB = "hf://datasets/"
_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(@[\w./-]+)?(#[\w./-]+)?", re.ASCII)
_FILE_NAME = re.compile(
    r"\.(parquet|arrow|feather|orc|csv|tsv|(nd)?jsonl?|xls\w?|ods|txt|md|dat|conllu?|gz|zstd?|bz2|xz|lz4|zip|jpe?g|png)$",
    re.IGNORECASE,
)
_USUAL_FOLDER = re.compile(r"data(sets?)?|inputs?|tmp|runs", re.IGNORECASE)
_SELECTOR = re.compile(r"(.+)#([\w.-]+(?:/[\w.-]+)?)", re.DOTALL)
_URI = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_DATA = tuple(f"data.{split}" for split in SPLITS)
_PATHS, _PATHS_OR_NAMES = location_keys("path"), location_keys("path or name")
_SECTIONS = ("data", "model", "train", "tune")
LISTING_KINDS = ("choice", "grid", "grid_search")  # the distributions of a search that list their values


def absolute(path: str, folder: str) -> str:
    if _URI.match(path):
        return as_location(path)
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def hub_address(name: object, folder: str = ".") -> str | None:
    """The full address for a data set's id, `owner/name`. Whatever looks more like a path is one, even if mistyped."""
    if not (isinstance(name, str) and (found := _HUB_ID.fullmatch(name))):
        return None
    owner, rest = found[1], found[2]
    if _FILE_NAME.search(rest) or _USUAL_FOLDER.fullmatch(owner) or rest in ("train", "valid", "validation"):
        return None
    siblings = os.listdir(folder) if os.path.isdir(folder) else []
    close = nearest(owner, siblings)
    is_nearly_there = close and os.path.exists(os.path.join(folder, close, rest))
    return None if owner in siblings or is_nearly_there else HUB + name


def split_address(address: str) -> tuple[str, str]:
    """`PATH#SPLIT` as its two parts. A local name may hold a `#` of its own."""
    found = _SELECTOR.fullmatch(getattr(address, "with_secrets", address))
    if not found or not (_URI.match(address) or (_is_there(found[1]) and not _is_there(address))):
        return address, ""
    return as_location(found[1]), found[2]


def with_selector(path: str, selector: str) -> str:
    return as_location(f"{getattr(path, 'with_secrets', path)}#{selector}") if selector else path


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
    if key == "data.join":
        return with_side_tables(value, lambda table: anchored_value("data.train", table, task, folder))
    if key == "data.vectors" and isinstance(value, Mapping):
        return {name: anchored_value(f"{key}.{name}", path, task, folder) for name, path in value.items()}
    if key.startswith("data.vectors.") and isinstance(value, str) and value:
        return absolute(value, folder)
    if key in (*_PATHS, *_PATHS_OR_NAMES) and isinstance(value, list):
        return [item if isinstance(item, list) else anchored_value(key, item, task, folder) for item in value]
    if not (isinstance(value, str) and value):
        return value
    if key == "train.mlflow":
        return as_location(value)
    if key in _DATA and (address := hub_address(value, folder)):
        return address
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
            holder[name] = _moved_paths(value, old, new, is_output=key in ("output_dir", "data.cache_dir"))
    if isinstance(data := moved.get("data"), dict) and "join" in data:
        data["join"] = with_side_tables(data["join"], lambda table: _moved_paths(table, old, new))
    if isinstance(data, dict) and isinstance(vectors := data.get("vectors"), Mapping):
        data["vectors"] = {name: _moved_paths(path, old, new) for name, path in vectors.items()}
    return moved


def _moved_paths(paths: Any, old: str, new: str, is_output: bool = False) -> Any:
    """One path, or a list of them."""
    if isinstance(paths, list):
        return [_moved(path, old, new, is_output) for path in paths]
    return _moved(paths, old, new, is_output)


def _relative(path: Any, folder: str) -> str | None:
    """The way from a folder to a path, if both are on a disk or the path lies inside."""
    if not isinstance(path, str):
        return None
    if path.startswith("/") and folder.startswith("/"):
        return os.path.relpath(path, folder)
    inner, outer = (text.partition("?")[0].rstrip("/") + "/" for text in (path, folder))
    return (inner.removeprefix(outer) or ".") if inner.startswith(outer) else None


def _is_there(path: str) -> bool:
    path = os.path.expanduser(path)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _moved(path: Any, old: str, new: str, is_output: bool) -> Any:
    if (relative := _relative(path, old)) is None:
        return path
    moved, is_inside = os.path.normpath(os.path.join(new, relative)), relative.split("/")[0] != ".."
    if is_output:  # a cache outside the run may be shared, and stays so. If it is gone, the run makes its own
        if is_inside or os.path.isdir(moved):
            return moved
        return path if os.path.isdir(path) else None
    is_at_new, is_at_old = (_is_there(split_address(address)[0]) for address in (moved, path))
    return moved if is_at_new and (is_inside or not is_at_old) else path


def located(name: str) -> str:
    """A language model's name from the command line, as a job would have it."""
    return anchored_value("model.name", name, LANGUAGE_TASKS[0], os.getcwd())


def _names_a_path(name: str, key: str, task: Any, folder: str) -> bool:
    path = absolute(name, folder)
    if key == "model.chat_template":
        return "{" not in name
    if key == "train.rewards" and "/" not in name:  # a function's name, whatever folders there are
        return False
    if task not in PRETRAINED_TASKS:
        return name not in ZOO and ("/" in name or os.path.isdir(path))
    # A hub id is `owner/name`. It is taken for a path if that exists, or the folder `owner` does.
    is_hub_like = name.count("/") == 1 and not name.startswith((".", "~"))
    return os.path.isdir(os.path.dirname(path)) if is_hub_like else "/" in name or os.path.isdir(path)
