"""Where a run's work happens: in this process, or on Ray."""

from typing import Protocol

from scarabs.data.splits import Mapper, map_in_threads
from scarabs.job import Cluster
from scarabs.machine import cores
from scarabs.storage import Place
from scarabs.training.plan import Channel, Plan


class Backend(Protocol):
    def start(self, *shared: Place) -> None:
        """Get ready, or refuse what cannot be done. All workers must see the `shared` places. May be called again."""

    def mapper(self, *shared: Place) -> Mapper:
        """Start, and return the mapper for preparation."""

    def fit(self, plan: Plan, channel: Channel) -> None: ...

    def close(self) -> None: ...


class InProcess:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def start(self, *shared: Place) -> None:
        from scarabs.training.hardware import choose_device

        self.device = choose_device(self.cluster.device)

    def mapper(self, *shared: Place) -> Mapper:
        return map_in_threads

    def fit(self, plan: Plan, channel: Channel) -> None:
        from scarabs.training.worker import run_worker
        from scarabs.training.world import World

        threads = max(int(self.cluster.cpus_per_worker or cores()), 1)
        run_worker(plan, World(self.device, distributed=False), threads, channel)

    def close(self) -> None:
        pass


def backend_for(cluster: Cluster) -> Backend:
    if cluster.workers == 0:
        return InProcess(cluster)
    from scarabs.cluster.on_ray import OnRay

    return OnRay(cluster)
