"""The command line of the files in `jobs/`."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any

import scarabs
from scarabs.cli import plain_errors
from scarabs.core.console import say
from scarabs.core.job_file import apply_overrides, load_job


def run_script(
    job: Mapping[str, Any], demo_data: Callable[[], Mapping[str, Any]], about_demo: str, own_data: str
) -> None:
    """Train `job` with the command line laid over it. `data.train` there replaces the whole of the demo's data."""
    arguments = sys.argv[1:]
    python = min(sys.executable, os.path.relpath(sys.executable), key=len)
    example = f"{shlex.join([python, sys.argv[0]])} {own_data}"
    if {"-h", "--help"} & set(arguments):
        print(
            f"Usage: {sys.argv[0]} [key=value ...]\n\nWith no data.train, runs a demo. For your own file:\n  {example}"
        )
        return
    with plain_errors():
        data = apply_overrides({}, arguments).get("data")
        is_demo = not (isinstance(data, Mapping) and "train" in data)
        checked = load_job({**job, "data": demo_data()} if is_demo else job, arguments)
        if is_demo:
            say(about_demo, "bold")
        scarabs.tune(checked) if "tune" in job else scarabs.train(checked)
        if is_demo:
            say(f"\n{about_demo} For your own file:\n  {example}")
