"""How many workers a job gets, and with what. Ray would wait for ever for workers that cannot exist."""

from dataclasses import dataclass, replace

import ray

from scarabs.cluster.workarounds import autoscaler_node_types, free_resources
from scarabs.core.console import say
from scarabs.core.errors import InputError
from scarabs.core.job import Cluster
from scarabs.core.machine import threads_for

# Two workers may share a core, which lets a laptop try a job at a cluster's worker count.
LEAST_CPUS = 0.5

Nodes = list[tuple[dict[str, float], int]]  # the resources of a type of node, and how many there are


@dataclass(frozen=True)
class Workers:
    count: int
    cpus: float
    use_gpu: bool
    most: int | None = None  # if elastic; `count` is then the fewest

    @property
    def threads(self) -> int:
        return threads_for(self.cpus)


def room(nodes: Nodes, cpus: float, use_gpu: bool) -> int:
    """How many workers fit. A worker cannot span nodes."""
    return sum(
        count * int(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if use_gpu else 10**9)) for node, count in nodes
    )


def choose_workers(cluster: Cluster, live: Nodes, possible: Nodes) -> Workers:
    """`possible` holds the nodes that an autoscaler could reach."""
    gpus_now, gpus_ever = (room(nodes, LEAST_CPUS, use_gpu=True) for nodes in (live, possible))
    use_gpu = cluster.device == "gpu" or (cluster.device == "auto" and max(gpus_now, gpus_ever) > 0)
    if isinstance(cluster.workers, tuple):
        # Sized for as many as the nodes hold at a core each, so that there is room for the run to grow into.
        fewest, most = cluster.workers
        reachable = max(room(nodes, cluster.cpus_per_worker or 1, use_gpu) for nodes in (live, possible))
        fixed = cluster.model_copy(update={"workers": max(min(most, reachable), fewest)})
        return replace(choose_workers(fixed, live, possible), count=fewest, most=most if most > fewest else None)
    count = cluster.workers or (max(gpus_now, 1) if use_gpu else 1)
    # The most whole cores at which all workers fit: on the nodes of today, or else on those to come.
    for nodes in (live, possible):
        largest = int(max((node.get("CPU", 0) for node, _ in nodes), default=0))
        sizes = [cluster.cpus_per_worker] if cluster.cpus_per_worker else range(largest, 0, -1)
        for cpus in sizes:
            if room(nodes, cpus, use_gpu) >= count:
                return Workers(count, cpus, use_gpu)
    least = cluster.cpus_per_worker or LEAST_CPUS
    most = max(room(nodes, least, use_gpu) for nodes in (live, possible))
    if most >= count:
        return Workers(count, least, use_gpu)
    if use_gpu and not max(gpus_now, gpus_ever):
        raise InputError("cluster.device is gpu, but the cluster has none. Use cluster.device=auto, or add GPU nodes.")
    each = f"a GPU and {least:g} CPUs" if use_gpu else f"{least:g} CPUs"
    lower = "cluster.workers or cluster.cpus_per_worker" if cluster.cpus_per_worker else "cluster.workers"
    raise InputError(
        f"cluster.workers is {count}, but the cluster can never give more than {most} (each with {each}). "
        f"Lower {lower}, or use a larger cluster."
    )


def live_nodes() -> Nodes:
    return [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]


def plan_workers(cluster: Cluster, is_embedded: bool) -> Workers:
    live = live_nodes()
    workers = choose_workers(cluster, live, [] if is_embedded else autoscaler_node_types())
    if room(live, workers.cpus, workers.use_gpu) < workers.count:
        say(f"The autoscaler has to add nodes for {workers.count} workers, which may take minutes.")
    return workers


def fit_to_what_is_free(cluster: Cluster, workers: Workers) -> Workers:
    """The workers with fewer cores each, if that lets them start now: after a lost node, or beside other jobs."""
    same = {"device": "gpu" if workers.use_gpu else "cpu"}
    try:
        return choose_workers(cluster.model_copy(update=same), [(free, 1) for free in free_resources()], [])
    except InputError:
        return workers
