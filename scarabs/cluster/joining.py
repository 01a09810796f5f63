"""Connecting to a Ray cluster that is already there, with Ray's public calls alone."""

import json
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

import scarabs
from scarabs.cluster import hub_access
from scarabs.core.errors import InputError, first_line
from scarabs.core.machine import thread_limit_for_workers
from scarabs.core.submitted import within_working_copy


@contextmanager
def connected(**options: Any) -> Iterator[None]:
    terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**options)
        if threading.current_thread() is threading.main_thread() and terminate is not None:
            signal.signal(signal.SIGTERM, terminate)  # Ray's own handler would exit without a checkpoint
        yield
    finally:
        ray.shutdown()


def _runtime_environment() -> dict[str, Any]:
    """Workers get the driver's own copy of scarabs, whichever they have installed, unless the job ships it itself."""
    package = os.path.dirname(scarabs.__file__)
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    environment: dict[str, Any] = {}
    if "py_modules" not in submitted and within_working_copy(package) != "scarabs":
        environment["py_modules"] = [package]
    variables = thread_limit_for_workers() | hub_access.endpoint_for_workers()
    for name in submitted.get("env_vars") or ():  # Ray refuses a variable that is given twice
        variables.pop(name, None)
    if variables:
        environment["env_vars"] = variables
    return environment


@contextmanager
def joined_ray() -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(connected(runtime_env=_runtime_environment() or None, log_to_driver=False))
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(
                f"Cannot join the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {first_line(error)}. "
                "Start it, or unset RAY_ADDRESS to train on this machine."
            ) from None
        except RuntimeError as error:
            if "Version mismatch" not in str(error):
                raise
            raise InputError(f"Install the cluster's Ray and Python here. {' '.join(str(error).split())}") from None
        yield


def log_session_folder() -> None:
    context = ray.get_runtime_context()
    folder = os.path.join(context.get_temp_dir(), context.get_session_name(), "logs")
    logging.getLogger("ray").warning("The logs of Ray's own processes are in %s, on each node", folder)


def is_on_loopback() -> bool:
    return ray.util.get_node_ip_address() in ("127.0.0.1", "::1")
