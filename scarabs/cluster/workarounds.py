"""What reaches into Ray's internals, to keep an embedded Ray on loopback, silent and lean.

`tests/cluster/test_embedded_ray.py` watches the system calls of a whole run. Run it before allowing a newer Ray.
"""

import logging
import os
import secrets
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import ray

from scarabs.cluster.joining import connected, is_on_loopback
from scarabs.cluster.slow_start import waiting_for_ray
from scarabs.core.machine import thread_limit_for_workers

# A token of its own keeps other users of the machine out, and writes nothing into the home folder.
_TOKEN = secrets.token_hex(32)
_IS_EMBEDDED = "SCARABS_EMBEDDED_RAY"  # for a sweep's trials, which start their training from a worker
_LOOPBACK_ENVIRONMENT = {
    _IS_EMBEDDED: "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address, with no lookup of a route
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _log_instead_of_printing(batch: dict[str, Any], *_: Any, **__: Any) -> None:
    for line in batch["lines"]:
        logging.getLogger("ray").info("(%s) %s", batch.get("actor_name") or batch.get("pid"), line)


class _OneMachine:
    """In place of the autoscaler of a Ray Data pass."""

    def __init__(self, *_: Any, **__: Any) -> None:
        from ray.data import ExecutionResources

        self.resources = ExecutionResources.from_resource_dict(ray.cluster_resources())

    def get_total_resources(self) -> Any:
        return self.resources

    try_trigger_scaling = on_executor_shutdown = _nothing


def _spare_ray_data_its_actors(stack: ExitStack) -> None:
    """One feeds a dashboard and one an autoscaler, and each is a process that takes seconds to import Ray Data."""
    from ray.data._internal import stats
    from ray.data._internal.execution import streaming_executor

    stack.enter_context(patch.object(streaming_executor, "create_cluster_autoscaler", _OneMachine))
    for unneeded in ("register_dataset_to_stats_actor", "update_execution_metrics", "update_iteration_metrics"):
        stack.enter_context(patch.object(stats._StatsManager, unneeded, _nothing))
    stack.enter_context(patch.object(stats._StatsManager, "gen_dataset_id_from_stats_actor", lambda: uuid.uuid4().hex))


def _shorten_ray_datas_waits(stack: ExitStack) -> None:
    """It waits 0.1 s twice before it gives a core its next task, which is as long as many a task takes."""
    from ray.data._internal.execution import streaming_executor_state as state

    stack.enter_context(patch.object(state, "WAIT_FOR_TASK_COMPLETION_TIMEOUT_S", 0.025, create=True))


@contextmanager
def embedded_ray(**options: Any) -> Iterator[None]:
    from ray._private import node, ray_constants, services

    forget_token = ray._raylet.AuthenticationTokenLoader.instance().reset_cache  # Ray reads it once a process
    with ExitStack() as stack:
        stack.callback(forget_token)
        stack.enter_context(patch.dict(os.environ, _LOOPBACK_ENVIRONMENT | {"RAY_AUTH_TOKEN": _TOKEN}))
        stack.enter_context(patch.dict(os.environ, thread_limit_for_workers()))
        forget_token()
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))  # read when Ray was imported
        # The API server asks three clouds' metadata services where it runs, even with usage statistics off.
        # One machine needs neither it nor an autoscaler.
        for unneeded in ("start_api_server", "start_monitor"):
            stack.enter_context(patch.object(node.Node, unneeded, _nothing))
        _spare_ray_data_its_actors(stack)
        _shorten_ray_datas_waits(stack)
        # Ray gets a process group of its own, so that a SIGTERM to ours leaves the workers time to save. Its leader
        # ends that group once our end of the pipe closes, since after a SIGKILL Ray's agents would linger.
        guard = subprocess.Popen(["sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0)
        stack.enter_context(guard)
        in_group = partial(services.ConsolePopen, process_group=guard.pid)
        stack.enter_context(patch.object(services, "ConsolePopen", in_group))
        stack.enter_context(waiting_for_ray())
        stack.enter_context(patch.object(ray._private.worker, "print_worker_logs", _log_instead_of_printing))
        stack.enter_context(connected(address="local", include_dashboard=False, **options))
        yield


def is_embedded() -> bool:
    return bool(os.environ.get(_IS_EMBEDDED))


def keep_replica_on_loopback() -> None:
    """Once it is built, a replica of Ray Serve opens a port for other replicas on every interface."""
    if is_on_loopback():
        from ray.serve._private import replica

        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")


def hiding_arguments(shown: str) -> AbstractContextManager[object]:
    """Ray records the command line of a program that connects, for its logs and its dashboard. It may hold a key."""
    return patch.object(ray._private.utils, "get_entrypoint_name", lambda: shown)


def lean_trainer() -> type:
    """A `TorchTrainer` without the actors that an embedded Ray has no use for."""
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    # Workers read the cache themselves, so the actor that would deal out Ray Datasets only costs its start.
    # The cleaner needs the API server, and delays the end of a run while it waits for one.
    unwanted = {"DatasetsCallback", "PlacementGroupCleanerCallback"}

    class AskingNoAutoscaler(FixedScalingPolicy):
        _send_resource_request = _maybe_send_resource_request = _cancel_resource_request = _nothing

    class Trainer(TorchTrainer):
        def _initialize_and_run_controller(self, **keys: Any) -> Any:
            if isinstance(keys["scaling_policy"], FixedScalingPolicy):
                keys["scaling_policy"] = AskingNoAutoscaler(self.scaling_config)
            return super()._initialize_and_run_controller(**keys)

        def _create_default_callbacks(self) -> list[Any]:
            return [one for one in super()._create_default_callbacks() if type(one).__name__ not in unwanted]

    return Trainer
