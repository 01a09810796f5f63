"""How many workers a job gets, and with what. Ray would wait for ever for workers that cannot exist."""

from contextlib import suppress
from dataclasses import dataclass, replace

from scarabs.cluster.gpus import with_usable_device
from scarabs.cluster.nodes import Nodes, free_nodes, live_nodes, possible_nodes
from scarabs.core.errors import InputError
from scarabs.core.job import Cluster
from scarabs.core.machine import threads_for

# Two workers may share a core, which lets a laptop try a job at a cluster's worker count.
LEAST_CPUS = 0.5


@dataclass(frozen=True)
class Workers:
    count: int
    cpus: float
    use_gpu: bool
    most: int | None = None  # if elastic; `count` is then the fewest

    @property
    def threads(self) -> int:
        return threads_for(self.cpus)

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": 1} if self.use_gpu else {"CPU": self.cpus}


def room(nodes: Nodes, cpus: float, use_gpu: bool) -> int:
    """How many workers fit. A worker cannot span nodes."""
    return sum(
        count * int(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if use_gpu else 10**9)) for node, count in nodes
    )


def _share_of(node: dict[str, float], count: int, use_gpu: bool) -> int:
    """The most cores for one of `count` workers. Those with GPUs fill a node before they take another."""
    sharing = int(min(node.get("GPU", 0), count)) if use_gpu else 1
    return int(node.get("CPU", 0) // sharing) if sharing else 0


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
    count = cluster.workers or (max(gpus_now, gpus_ever, 1) if use_gpu else 1)
    # The most whole cores at which all workers fit, on the nodes of today or on those to come.
    largest = max((_share_of(node, count, use_gpu) for node, _ in (*live, *possible)), default=0)
    for cpus in [cluster.cpus_per_worker] if cluster.cpus_per_worker else range(largest, 0, -1):
        if any(room(nodes, cpus, use_gpu) >= count for nodes in (live, possible)):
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


def choose_for_unknown_growth(cluster: Cluster, live: Nodes) -> Workers:
    """Workers for the nodes of today if they fit there. Otherwise the job is taken at its word, and waits."""
    with suppress(InputError):
        return choose_workers(cluster, live, [])
    cpus = cluster.cpus_per_worker or 1
    use_gpu = cluster.device == "gpu" or (cluster.device == "auto" and room(live, LEAST_CPUS, use_gpu=True) > 0)
    suitable = (node for node, _ in live if room([(node, 1)], cpus, use_gpu))
    like = next(suitable, {"CPU": cpus, "GPU": int(use_gpu)})
    most = cluster.workers[1] if isinstance(cluster.workers, tuple) else cluster.workers or 1
    return choose_workers(cluster, live, [(like, most)])


def plan_workers(cluster: Cluster) -> Workers:
    cluster, live, possible = with_usable_device(cluster), live_nodes(), possible_nodes()
    return choose_for_unknown_growth(cluster, live) if possible is None else choose_workers(cluster, live, possible)


def fit_to_what_is_free(cluster: Cluster, workers: Workers) -> Workers:
    """The workers with fewer cores each, if that lets them start now: after a lost node, or beside other jobs."""
    if room(possible_nodes() or [], workers.cpus, workers.use_gpu) >= workers.count:
        return workers  # an autoscaler takes minutes, and the run would stay small for good
    same = {"device": "gpu" if workers.use_gpu else "cpu"}
    try:
        return choose_workers(cluster.model_copy(update=same), free_nodes(), [])
    except InputError:
        return workers
