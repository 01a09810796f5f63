"""A run under `torchrun`, without Ray. Every process runs the same program: the first drives, and the rest follow."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from scarabs.cluster.backends import InProcess, Shared
from scarabs.cluster.interfaces import bind_gloo_towards
from scarabs.core.errors import InputError, TrainingError
from scarabs.core.job import Cluster
from scarabs.core.machine import machine_cores, threads_for
from scarabs.core.result import Result
from scarabs.core.signals import Interrupted, StopRequest
from scarabs.training.hardware import choose_device
from scarabs.training.plan import Channel, Plan
from scarabs.training.worker import run_worker
from scarabs.training.world import World, is_lost_peer


class Torchrun(InProcess):
    can_restart = False  # its processes end with the first error

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        size = int(os.environ["WORLD_SIZE"])
        low, high = cluster.workers if isinstance(cluster.workers, tuple) else (cluster.workers or size,) * 2
        if not low <= size <= high:
            raise InputError(f"cluster.workers is {cluster.workers}, but torchrun started {size}. Leave the key out.")
        self.device = choose_device(cluster.device)
        if self.device.type == "cuda":
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        if size > int(os.environ["LOCAL_WORLD_SIZE"]):
            bind_gloo_towards(os.environ["MASTER_ADDR"])
        if not dist.is_initialized():
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        # The followers wait here while the first prepares the data, which may take hours.
        self._orders = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        self._is_training = False

    @property
    def is_follower(self) -> bool:
        return dist.get_rank() > 0

    def start(self, shared: Shared) -> None:
        pass

    def share(self, message: Any = None) -> Any:
        """The first process's message, in every process."""
        box = [message]
        dist.broadcast_object_list(box, 0, group=self._orders)
        return box[0]

    def fit(self, plan: Plan, channel: Channel) -> None:
        if not self.is_follower:
            self.share(plan)
        self._is_training = True
        threads = threads_for(self.cluster.cpus_per_worker or machine_cores() // int(os.environ["LOCAL_WORLD_SIZE"]))
        try:
            run_worker(plan, World(self.device, distributed=True), threads, channel)
        except RuntimeError as error:
            if is_lost_peer(error):
                raise TrainingError("Another process of this run has ended. The same command continues it.") from None
            raise
        self._is_training = False

    def announce(self, outcome: Result | BaseException) -> None:
        # In training the others are not listening, and learn of a failure from the connection that it closes.
        if not self._is_training and isinstance(outcome, Result | InputError | TrainingError):
            self.share(outcome)

    def follow(self, stop: StopRequest) -> Result:
        try:
            while isinstance(message := self.share(), Plan):
                stop.can_wait = True
                self.fit(message, _Silent(stop))
            if isinstance(message, Exception):
                raise message
        except (InputError, TrainingError, Interrupted):
            # torchrun ends all processes once one has failed, and the first has yet to save and to say why.
            time.sleep(2)
            raise
        return message


class _Silent:
    def __init__(self, stop: StopRequest) -> None:
        self._stop = stop

    def send(self, event: str, **details: Any) -> None:
        pass

    def stop_requested(self) -> bool:
        return self._stop.signal_number is not None
