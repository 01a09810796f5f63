"""Paths in a job that `ray job submit` started. With `--working-dir` it runs in a copy that Ray later deletes."""

import os
import re

from scarabs.core.console import say
from scarabs.core.location import Location, as_location

_WORKING_COPY = re.compile(r".*/runtime_resources/working_dir_files/[^/]+(?:/|$)")


def within_working_copy(path: str) -> str | None:
    """The path from the top of Ray's copy of the working folder, if it lies in one."""
    match = _WORKING_COPY.match(path)
    return path[match.end() :] if match else None


def _persistent(relative: str) -> str:
    root = os.environ.get("SCARABS_OUTPUT_ROOT") or "~/scarabs-output"
    root = Location(os.path.expanduser(root))
    folder, mark, query = root.partition("?")
    return root.lent_to(f"{folder.rstrip('/')}/{relative}".rstrip("/") + mark + query)


def persistent_output(path: str, key: str) -> str:
    """Where to write what was asked for at `path`."""
    if (relative := within_working_copy(path if "://" in path else os.path.abspath(path))) is None:
        return as_location(path)
    say(f"Ray deletes this job's working folder, so {key} is {_persistent(relative)} on {os.uname().nodename}.")
    return _persistent(relative)


def earlier_output(path: str) -> str:
    """Where to read what an earlier submitted job was asked to write at `path`."""
    relative = None if "://" in path or os.path.exists(path) else within_working_copy(os.path.abspath(path))
    return as_location(path) if relative is None else _persistent(relative)
