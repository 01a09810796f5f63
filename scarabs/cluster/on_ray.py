"""A run on Ray: one that is already there, or an embedded one that starts only when there is work for it."""

import os
import sys
import tempfile
from contextlib import ExitStack, chdir
from dataclasses import replace
from typing import TYPE_CHECKING

from scarabs.cluster.backends import Backend, Shared
from scarabs.cluster.ray_log import RayLog
from scarabs.core.console import say
from scarabs.core.job import Cluster
from scarabs.core.machine import importing, machine_cores
from scarabs.core.submitted import within_working_copy
from scarabs.data.splits import Mapper, map_in_threads
from scarabs.training.plan import Channel, Plan

if TYPE_CHECKING:
    from scarabs.cluster.resources import Workers


def has_ray_address() -> bool:
    """Whether the user has named a cluster to join."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


class OnRay(Backend):
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self._stack, self._is_started = cluster, ExitStack(), False
        self.log = RayLog()
        if "ray.data" in sys.modules:  # a Ray Dataset among the inputs runs before `start`
            self._stack.enter_context(self.log.capturing())

    @staticmethod
    def without_training(cluster: Cluster) -> "OnRay":
        """For a command that places its own actors or trials. The cluster need only have room for one worker."""
        return OnRay(cluster.model_copy(update={"workers": 1}))

    def start(self, shared: Shared) -> None:
        if self._is_started:
            return
        with importing():
            import ray
            import ray.data

            from scarabs.cluster import joining, own_code, visibility, workarounds

        self._is_started = True
        own_code.send_by_value()
        self._stack.enter_context(self.log.capturing())
        if within_working_copy(os.getcwd()) is not None:
            # A second node on this machine unpacks that folder anew, and torch cannot load without a current one.
            self._stack.enter_context(chdir(tempfile.gettempdir()))
        is_embedded = not ray.is_initialized() and not has_ray_address()
        if is_embedded:  # Ray would count cores that an affinity, such as a scheduler sets, keeps us from using
            self._stack.enter_context(workarounds.embedded_ray(num_cpus=machine_cores()))
        elif not ray.is_initialized():
            self._stack.enter_context(joining.joined_ray())
        joining.log_session_folder()
        self.is_embedded = is_embedded
        self.workers = self._plan_workers()
        visibility.check_visible(shared.read, shared.written)

    def _plan_workers(self) -> "Workers":
        """A cluster that scales from zero first gets one node, which shows whether its GPUs and the paths will do."""
        from scarabs.cluster.resources import LEAST_CPUS, live_nodes, plan_workers, room
        from scarabs.cluster.waiting import wait_for_room

        workers = plan_workers(self.cluster)
        if room(live_nodes(), min(workers.cpus, LEAST_CPUS), workers.use_gpu):
            return workers
        one = self.cluster.model_copy(update={"workers": 1})
        wait_for_room(one, replace(workers, count=1, most=None), say)
        return plan_workers(self.cluster)

    def mapper(self, shared: Shared, is_small: bool = False) -> Mapper:
        self.start(shared)
        if self.is_embedded and is_small:
            return map_in_threads
        from scarabs.cluster.ray_data import map_on_ray_data

        return map_on_ray_data

    def fit(self, plan: Plan, channel: Channel) -> None:
        from scarabs.cluster.ray_train import fit_on_ray_train

        self.log.keep_at(plan.folder.ray_log)
        fit_on_ray_train(plan, self.workers, channel, self.log)

    def close(self) -> None:
        try:
            self._stack.close()
        finally:
            self.log.close()
