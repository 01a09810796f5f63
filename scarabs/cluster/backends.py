"""Where a run's work happens: in this process, on Ray, or in the processes of `torchrun`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from scarabs.core.job import Cluster
from scarabs.core.machine import importing, machine_cores, threads_for
from scarabs.core.result import Result
from scarabs.core.signals import StopRequest
from scarabs.core.storage import Place
from scarabs.data.splits import Mapper, map_in_threads
from scarabs.training.plan import Channel, Plan


@dataclass(frozen=True)
class Shared:
    """What every worker must see, by the job's key."""

    read: Mapping[str, Sequence[Place]] = field(default_factory=dict)
    written: Mapping[str, Place] = field(default_factory=dict)


class Backend:
    """Only `torchrun` has followers: processes that run the user's program too, and wait for the first one's word."""

    can_restart = True

    @property
    def is_follower(self) -> bool:
        return False

    def start(self, shared: Shared) -> None:
        """Get ready, or refuse what cannot be done. May be called again."""
        raise NotImplementedError

    def mapper(self, shared: Shared, is_small: bool = False) -> Mapper:
        """Small work is what the driver would finish before new workers of Ray Data have started."""
        return map_in_threads

    def fit(self, plan: Plan, channel: Channel) -> None:
        raise NotImplementedError

    def announce(self, outcome: Result | BaseException) -> None:
        """Tell the followers how the run ended."""

    def follow(self, stop: StopRequest) -> Result:
        raise NotImplementedError

    def close(self) -> None:
        pass


class InProcess(Backend):
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def start(self, shared: Shared) -> None:
        with importing():
            from scarabs.training.hardware import choose_device

        self.device = choose_device(self.cluster.device)

    def fit(self, plan: Plan, channel: Channel) -> None:
        with importing():
            from scarabs.training.worker import run_worker
            from scarabs.training.world import World

        threads = threads_for(self.cluster.cpus_per_worker or machine_cores())
        run_worker(plan, World(self.device, distributed=False), threads, channel)
