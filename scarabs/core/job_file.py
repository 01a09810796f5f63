"""Jobs as YAML: reading a file, laying `key=value` overrides over it, and writing one out."""

import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from scarabs.core.charsets import encoding_of
from scarabs.core.errors import InputError, check_version, quoted
from scarabs.core.job import Job, is_path
from scarabs.core.job_paths import anchored_job, moved_job
from scarabs.core.location import as_location
from scarabs.core.settings.features import KINDS

FORMAT_VERSION = 2
MOST_BYTES, MOST_VALUES, MOST_NESTING = 8 << 20, 1_000_000, 64
_FIXES = {
    "duplicate key": "Keep one of the two.",
    "escape": "Put a path with backslashes in single quotes.",
    "\\t": "Indent with spaces, not tabs.",
    "```": "Remove the lines of backticks.",
}


class _Constructor(SafeConstructor):
    """Keeps dates and zero-padded numbers as text: in a job they are names of folders and columns."""

    def construct_whole(self, node: Any) -> Any:
        padded = re.fullmatch(r"0\d+", node.value)
        return node.value if padded else self.construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_whole)


def _parse_yaml(text: str | bytes) -> Any:
    # YAML 1.2: `2e-5` is a number, `no` is a word, and a key given twice is an error.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    node = yaml.compose(text)
    if node is not None and _size(node, {}) > MOST_VALUES:
        raise ValueError(f"with its aliases written out it has over {MOST_VALUES:,} values")
    return None if node is None else yaml.constructor.construct_document(node)


def _size(node: Any, sizes: dict[int, int], depth: int = 0) -> int:
    """Counted before anything is built, since a few aliases can stand for billions of values."""
    if depth > MOST_NESTING:
        raise RecursionError
    if isinstance(node.value, list) and id(node) not in sizes:
        inner = (part for item in node.value for part in (item if isinstance(item, tuple) else [item]))
        sizes[id(node)] = 1 + sum(_size(part, sizes, depth + 1) for part in inner)
    return sizes.get(id(node), 1)


def _decoded(raw: bytes, name: object) -> str:
    if len(raw) > MOST_BYTES:
        raise InputError(f"{name} is larger than {MOST_BYTES >> 20} MB, so it is no job file. Data goes in data.train.")
    try:
        text = raw.decode(encoding_of(raw) or "utf-8")
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{name}, line {line} is in an unknown encoding. Save the job file as UTF-8.") from None
    # Text that is copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(^|[:,-])[ \xa0]+", lambda found: found[0].replace("\xa0", " "), text.removeprefix("\ufeff"))
    with suppress(YAMLError, ValueError, TypeError, RecursionError):
        if "\t" not in text or _parse_yaml(text):
            return text
    # YAML allows tabs after a key, before a comment and at the end of a line, but the parser does not.
    return re.sub(r"(?m)(?<=[:,-])[ \t]+|(?<![ \t])[ \t]++(?=#|\r?$)", lambda found: found[0].replace("\t", " "), text)


def _problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"it has over {MOST_NESTING} levels"
    problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
    return problem.partition(" with value ")[0][:200]  # a duplicate key's values may hold secrets


def parse_job_text(text: bytes, name: object) -> dict[str, Any]:
    decoded = _decoded(text, name)
    try:
        keys = _parse_yaml(decoded)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        problem = _problem(error)
        line = decoded.splitlines()[mark.line : mark.line + 1] if mark else []
        fix = next((fix for sign, fix in _FIXES.items() if sign in f"{problem} {line}"), "A job file is YAML.")
        raise InputError(f"{where}: {problem}. {fix}") from None
    if not isinstance(keys, dict):
        raise InputError(f"{name} holds no job. A job file is YAML with keys such as 'task' and 'data'.")
    check_version(version := keys.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, name)
    if version == 1 and isinstance(data := keys.get("data"), dict) and data.get("split_by") is None:
        data["split_by"] = False  # unset, it held out seeded rows
    return {str(key): value for key, value in keys.items()}


def read_job_file(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the job file {as_location(path)}: {error.strerror}. Check its path.") from None
    keys = parse_job_text(text, path)
    if text.startswith(b"format_version:"):
        keys = _following_its_run(keys, path)
    return anchored_job(keys, os.path.dirname(os.path.abspath(path)))


def _following_its_run(keys: dict[str, Any], path: str) -> dict[str, Any]:
    """The job.yaml of a run or a sweep belongs to the folder that it lies in, wherever that is by now."""
    folder, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else os.path.abspath(path))
    output = keys.get("output_dir")
    # scarabs stores an absolute path, so any other is the user's own choice.
    if name != "job.yaml" or not (isinstance(output, str) and is_path(output)):
        return keys
    if os.path.exists(os.path.join(folder, "run.json")):
        old = output
    elif os.path.exists(os.path.join(folder, "sweep.json")) and (again := re.search(r"/again-\d+(\?|$)", output)):
        old = output[: again.start()]
    else:
        return keys
    return keys if os.path.realpath(old) == os.path.realpath(folder) else moved_job(keys, old, folder)


def is_override(argument: str) -> bool:
    """Whether a command-line argument is `key=value`, and not a path such as `day=3/part.csv`."""
    key, equals, _ = argument.partition("=")
    return bool(equals) and (key.startswith("data.") or "/" not in key) and not os.path.exists(argument)


def parse_override(argument: str) -> tuple[list[str], Any]:
    key, equals, text = argument.partition("=")
    is_uri = "://" in key and not key.startswith("data.features.")  # its query has an equals sign
    if not equals or is_uri or not all(key.split(".")):
        uri = re.search(r"[a-z][a-z0-9+]+://.*", argument)
        given = argument[: uri.start()] + as_location(uri[0]) if uri else argument
        raise InputError(f"Expected key=value, such as train.epochs=3, but got {quoted(given)}.")
    path = key.split(".")
    if path[:2] == ["data", "features"] and len(path) > 3:  # a column's own name may hold dots
        last = -1 if not (text.startswith("{") or text in KINDS) or path[-1] == "kind" else len(path)
        path = [*path[:2], ".".join(path[2:last]), *path[last:]]
    if path[-1] == "pattern" and path[0] != "data" and text != "null":  # `[a-z]` is no list there
        return path, text
    # Only lists, mappings, quoted text and bare words go to YAML: `*.csv` and `|` mean themselves.
    if not re.fullmatch(r"[\[{\"'].*|[\w.+~-]*", text, re.DOTALL) or text == "-":
        return path, text
    try:
        return path, _parse_yaml(text)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        problem = _problem(error)
        raise InputError(f"The value of {key} is not YAML: {problem}. Quote it whole: '{key}=[a, b]'.") from None


def apply_overrides(keys: Mapping[str, Any], arguments: Iterable[str]) -> dict[str, Any]:
    result = dict(keys)
    for argument in arguments:
        path, value = parse_override(argument)
        result = _replace(result, path, value)
    return result


def _replace(section: Any, path: list[str], value: Any) -> dict[str, Any]:
    copy = dict(section) if isinstance(section, Mapping) else {}
    first, *rest = path
    inner = copy.get(first)
    if len(rest) == 1 and isinstance(inner, str) and rest != ["kind"] and first not in ("model", "data"):
        inner = {"kind": inner}  # the short form of a feature, `user: category`
    copy[first] = _replace(inner, rest, value) if rest else value
    return copy


def load_job(job: Job | Mapping[str, Any] | str | os.PathLike[str], overrides: Iterable[str] = ()) -> Job:
    """A checked job with absolute paths."""
    if isinstance(job, str | os.PathLike):
        keys = read_job_file(os.fspath(job))
    elif isinstance(job, Job | Mapping):
        keys = job.to_dict() if isinstance(job, Job) else {str(key): value for key, value in job.items()}
    else:
        raise InputError(f"A job is a dict, a scarabs.Job or the path of a YAML file, not a {type(job).__name__}.")
    overrides = list(overrides)
    given = apply_overrides({}, overrides).get("data")
    if isinstance(given, Mapping) and (given.get("valid") or given.get("valid_fraction") == 0):
        overrides.insert(0, "data.split_by=null")  # a run's job.yaml names the column that it found
    checked = Job(**apply_overrides(keys, overrides))
    return Job(**anchored_job(checked.to_dict(), os.getcwd()))


def job_from_arguments(arguments: Sequence[str], default: Mapping[str, Any] | None = None) -> Job:
    """The job of a command line: an optional file, then overrides."""
    if arguments and not is_override(arguments[0]):
        return load_job(arguments[0], arguments[1:])
    return load_job(default or {}, arguments)


def job_text(job: Job) -> str:
    """The job as YAML that trains the same model again."""
    keys = {"format_version": FORMAT_VERSION, **job.to_dict(), "overwrite": False}
    keys.pop("tune", None)
    return _as_yaml(json.dumps(keys))  # through JSON, so that equal lists get no YAML anchors


@lru_cache(maxsize=1)  # a run writes its job three times
def _as_yaml(json_text: str) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.width = 120
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(json.loads(json_text), text)
    return text.getvalue()
