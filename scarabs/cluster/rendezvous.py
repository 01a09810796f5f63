"""A process group for workers on one machine.

torch's TCP store listens on every interface and asks DNS for host names. A file does neither. Ray Train's
controller also starts seconds sooner, since this configuration, unlike `TorchConfig`, does not import torch.
"""

import os
import tempfile
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig

from scarabs.core.machine import importing


def _join(file: str, backend: str, rank: int, size: int) -> None:
    with importing():
        import torch.distributed as dist

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    dist.init_process_group(backend, store=dist.FileStore(file, size), rank=rank, world_size=size)


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, config: "FileRendezvous") -> None:
        self._folder = tempfile.TemporaryDirectory()
        file, size = os.path.join(self._folder.name, "store"), len(worker_group)
        ray.get([worker_group.execute_single_async(n, _join, file, config.backend, n, size) for n in range(size)])

    def on_shutdown(self, worker_group: Any, config: "FileRendezvous") -> None:
        self._folder.cleanup()


@dataclass
class FileRendezvous(BackendConfig):
    backend: str | None = None  # `TorchTrainer` chooses gloo or nccl

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend
