"""Waiting until a cluster has room for the workers."""

import os
import time
from collections.abc import Callable

from ray.util import placement_group, remove_placement_group

from scarabs.cluster.nodes import live_nodes
from scarabs.cluster.resources import Workers, fit_to_what_is_free, room
from scarabs.core.errors import counted
from scarabs.core.job import Cluster
from scarabs.core.signals import Interrupted

PATIENCE_VARIABLE, PATIENCE_SECONDS = "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", 30


def wait_for_room(
    cluster: Cluster, workers: Workers, note: Callable[[str], None], must_stop: Callable[[], bool] = lambda: False
) -> Workers:
    """The workers that can start now. They are fewer or smaller if the room for these is not going to come."""
    if (fitting := room(live_nodes(), workers.cpus, workers.use_gpu)) < workers.count:
        note(f"The cluster has room for {fitting} of {_described(workers)}. Waiting for nodes, which may take minutes.")
    while not _finds_room(workers, must_stop):
        before, workers = workers, fit_to_what_is_free(cluster, workers)
        note(f"{'Still waiting for room for' if workers == before else 'Continuing with'} {_described(workers)}.")
    return workers


def _described(workers: Workers) -> str:
    return f"{counted(workers.count, 'worker')} with cpus_per_worker={workers.cpus:g}"


def _finds_room(workers: Workers, must_stop: Callable[[], bool]) -> bool:
    """A placement group that waits is also what makes an autoscaler add nodes."""
    deadline = time.monotonic() + float(os.environ.get(PATIENCE_VARIABLE, PATIENCE_SECONDS))
    group = placement_group([workers.resources] * workers.count)
    try:
        while not group.wait(1):
            if must_stop():
                raise Interrupted
            if time.monotonic() > deadline:
                return False
        return True
    finally:
        remove_placement_group(group)
