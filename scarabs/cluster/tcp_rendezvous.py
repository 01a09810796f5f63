"""A process group for workers on several machines: Ray Train's own, on the network that Ray's nodes use."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch import TorchConfig

from scarabs.cluster.interfaces import bind_gloo_to


def _bind_gloo_to_node() -> None:
    bind_gloo_to(ray.util.get_node_ip_address())


class _NodeNetworkBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        worker_group.execute(_bind_gloo_to_node)  # beside NCCL too, since counts travel on gloo
        super().on_start(worker_group, backend_config)


@dataclass
class TcpRendezvous(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _NodeNetworkBackend
