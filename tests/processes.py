"""Starting real runs, and finding the processes that they start."""

import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import ray

import psutil  # isort: skip

from tests.helpers import clean_environment


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return found


class Running:
    """A command in a session of its own, with its messages in a file."""

    def __init__(self, command, folder, **options):
        self.log = Path(folder) / f"{uuid.uuid4().hex}.log"
        with open(self.log, "w") as log:
            options = {"env": clean_environment(), **options}
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        self._seen = set()

    @property
    def output(self):
        return self.log.read_text()

    def descendants(self):
        """Those still alive, of all that were ever seen."""
        with suppress(psutil.Error):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        alive = []
        for process in self._seen:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def wait_for(self, condition):
        def is_met():
            assert self.process.poll() is None, self.output
            return condition()

        wait_until(is_met)
        self.descendants()

    def kill(self):
        for process in [*self.descendants(), self.process]:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def finish(self):
        return self.process.wait(300)


@contextmanager
def running(command, folder, **options):
    started = Running(command, folder, **options)
    try:
        yield started
    finally:
        started.kill()


def torchrun(processes, *program):
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = clean_environment(GLOO_SOCKET_IFNAME="lo")
    return subprocess.run([*launch, *program], env=environment, capture_output=True, text=True, timeout=300)


def assert_nothing_is_left():
    """Of workers and placement groups, on the tests' own Ray."""

    def is_clear():
        groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
        return not groups and ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]

    wait_until(is_clear, 30)
