"""Makes an embedded Ray wait for its own processes, however busy the machine is. It reaches into Ray's internals.

Ray's time-outs are there to notice a lost machine. Here every process is ours, so we can see whether one has ended.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from scarabs.core.errors import RecoverableError

_HOUR = 3600
_TIME_OUTS = {
    "RAY_gcs_server_port_wait_time_s": _HOUR,
    "RAY_gcs_server_request_timeout_seconds": _HOUR,
    "RAY_gcs_rpc_server_connect_timeout_s": _HOUR,
    "RAY_agent_register_timeout_ms": _HOUR * 1000,
    "RAY_worker_register_timeout_seconds": _HOUR,
    "RAY_health_check_timeout_ms": _HOUR * 1000,  # a raylet that has ended refuses the check at once
    "RAY_grpc_keepalive_timeout_ms": _HOUR * 1000,
    "RAY_grpc_client_keepalive_timeout_ms": _HOUR * 1000,
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": _HOUR,
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": _HOUR,
}
_NO_PORT = -1
_DASHBOARD_AGENT = "--dashboard_agent_command="


class _ProcessEnded(Exception):
    """No RuntimeError, which Ray would take for a node that is not there yet."""


@contextmanager
def waiting_for_ray() -> Iterator[None]:
    from ray._common.utils import get_default_ray_temp_dir
    from ray._private import node, services
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    started: list[subprocess.Popen[bytes]] = []
    start_process, start_raylet = services.start_ray_process, node.Node.start_raylet

    def start_and_watch(command: list[str], *arguments: Any, **options: Any) -> Any:
        # The raylet insists on a dashboard's agent, which would take seconds to import what nothing here asks for.
        idle = f"{_DASHBOARD_AGENT}sleep {2**31 - 1}"
        command = [idle if word.startswith(_DASHBOARD_AGENT) else word for word in command]
        info = start_process(command, *arguments, **options)
        started.append(info.process)
        return info

    def start_raylet_with_ports(head: Any, *arguments: Any, **options: Any) -> None:
        """It would give its agents 15 seconds to report ports of their own choice, and no setting changes that."""
        head._ray_params.runtime_env_agent_port = _free_port()
        for name in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port"):
            persist_port(head._session_dir, head._node_id, name, _NO_PORT)
        start_raylet(head, *arguments, **options)

    def wait_for_port(*arguments: Any, real: Any = node.wait_for_persisted_port, **_: Any) -> int:
        return _retry_while_running(started, lambda: real(*arguments, timeout_ms=200))  # short, so that Ctrl-C is heard

    def wait_for_node(*arguments: Any, real: Any = services.get_node) -> dict[str, Any]:
        return _retry_while_running(started, lambda: real(*arguments))

    time_outs = {name: str(value) for name, value in _TIME_OUTS.items() if name not in os.environ}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, time_outs))
        stack.enter_context(patch.object(services, "start_ray_process", start_and_watch))
        stack.enter_context(patch.object(node.Node, "start_raylet", start_raylet_with_ports))
        stack.enter_context(patch.object(services, "get_node", wait_for_node))
        stack.enter_context(patch.object(node, "wait_for_persisted_port", wait_for_port))
        if "ray.serve" in sys.modules:
            for module in ("api", "client"):
                stack.enter_context(patch(f"ray.serve._private.{module}.HTTP_PROXY_TIMEOUT", _HOUR))
        try:
            yield
        except _ProcessEnded:
            raise RecoverableError(
                f"Ray ended while starting. Its logs are in {get_default_ray_temp_dir()}/session_latest/logs. "
                "Run the same command again, or add cluster.workers=0 to do without Ray."
            ) from None


def _retry_while_running(processes: list[subprocess.Popen[bytes]], attempt: Callable[[], Any]) -> Any:
    while all(process.poll() is None for process in processes):
        try:
            return attempt()
        except RuntimeError:  # not there yet
            time.sleep(0.05)
    raise _ProcessEnded


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
