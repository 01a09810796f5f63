"""Scoring on a pool of Ray Data's actors, each of which loads the model once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from scarabs.cluster.nodes import Nodes, live_nodes
from scarabs.cluster.own_code import install
from scarabs.cluster.ray_data import stream_on_actors
from scarabs.cluster.resources import LEAST_CPUS, room
from scarabs.core.console import console, say
from scarabs.core.errors import counted
from scarabs.core.job import Cluster
from scarabs.core.machine import importing, threads_for
from scarabs.data.source import Piece
from scarabs.data.splits import Mapper
from scarabs.inference.predictor import Predictor
from scarabs.inference.snapshot import Snapshot

R = TypeVar("R")


class PoolSize(NamedTuple):
    first: int  # those that fit now
    most: int  # if the cluster grows
    cpus: float  # of each


def pool_size(cluster: Cluster, nodes: Nodes, pieces: int, on_gpus: bool) -> PoolSize:
    asked = cluster.workers[1] if isinstance(cluster.workers, tuple) else cluster.workers
    most = min(pieces, asked or pieces)
    if on_gpus:
        shares = (node.get("CPU", 0) // node["GPU"] for node, _ in nodes if node.get("GPU"))
        cpus = min(shares, default=1) or LEAST_CPUS
    else:  # few pieces each get several cores
        cores = [node.get("CPU", 0) for node, count in nodes for _ in range(count)]
        cpus = max(min(sum(cores) // most, max(cores)), 1)
    cpus = cluster.cpus_per_worker or cpus
    return PoolSize(min(max(room(nodes, cpus, on_gpus), 1), most), most, cpus)


@dataclass(frozen=True)
class ActorPool:
    snapshot: Snapshot
    code: bytes
    on_gpus: bool
    mapper: Mapper

    def score(
        self, work: Callable[[Predictor, Piece], Iterable[R]], pieces: Sequence[Piece]
    ) -> AbstractContextManager[Iterator[R]]:
        cluster = self.snapshot.opening.cluster
        size = pool_size(cluster, live_nodes(), len(pieces), self.on_gpus)
        say(f"Scoring {counted(len(pieces), 'piece')} of input on Ray Data, with {counted(size.first, 'worker')}.")
        scorer = _Scorer(self.snapshot, self.code, size.cpus, cluster.device if self.on_gpus else "cpu", work)
        resources = {"num_cpus": size.cpus, "num_gpus": int(self.on_gpus)}
        return closing(stream_on_actors(scorer, pieces, size.first, size.most, **resources))


@dataclass
class _Scorer:
    """It loads the model with its first piece, so that a refusal reaches the driver as that piece's result."""

    snapshot: Snapshot
    code: bytes
    cpus: float
    device: str
    work: Callable[[Predictor, Piece], Iterable[Any]]
    predictor: Predictor | None = None

    def __call__(self, piece: Piece) -> Iterable[Any]:
        if self.predictor is None:
            with importing():
                import torch

            install(self.code)
            torch.set_num_threads(threads_for(self.cpus))
            console.quiet = True
            self.predictor = self.snapshot.load(self.device)
        return self.work(self.predictor, piece)
