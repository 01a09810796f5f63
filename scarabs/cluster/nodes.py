"""What a cluster has: now, unused, and at most."""

import os
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ruamel.yaml import YAML

from scarabs.cluster.workarounds import is_embedded

Nodes = list[tuple[dict[str, float], int]]  # the resources of a type of node, and how many there are

ANSWER_SECONDS = 300  # for a question to a node, which may first have to set up the job's environment
_ON_HEAD = "node:__internal_head__"  # a resource that only the head has


def on_node(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def live_nodes() -> Nodes:
    return [(node["Resources"], 1) for node in alive()]


def free_nodes() -> Nodes:
    """Ray tells where placement groups lie. Other work, of which it tells the total, is taken to be spread evenly."""
    free = {node["NodeID"]: {kind: node["Resources"].get(kind, 0.0) for kind in ("CPU", "GPU")} for node in alive()}
    for group in ray.util.placement_group_table().values():
        for index, node_id in group["bundles_to_node_id"].items():
            if group["state"] == "CREATED" and node_id in free:
                for kind in free[node_id]:
                    free[node_id][kind] -= group["bundles"][index].get(kind, 0)
    available = ray.available_resources()
    for kind in ("CPU", "GPU"):
        total = sum(node[kind] for node in free.values())
        if total > available.get(kind, 0):
            for node in free.values():
                node[kind] = round(node[kind] * available.get(kind, 0) / total, 4)
    return [(node, 1) for node in free.values()]


def possible_nodes() -> Nodes | None:
    """The cluster at its largest if it has an autoscaler, and else nothing. `None` if it may grow, nobody knows how."""
    if is_embedded():
        return []
    head = next(node for node in alive() if _ON_HEAD in node["Resources"])
    if head["NodeID"] == ray.get_runtime_context().get_node_id():
        possible = _known_on_head()
    else:
        asked = ray.remote(_known_on_head).options(num_cpus=0, scheduling_strategy=on_node(head["NodeID"]))
        possible = ray.get(asked.remote())
    if possible == [] and not head["Resources"].get("CPU"):  # such a head is there for nodes that come and go
        return None
    return possible


def _known_on_head() -> Nodes | None:
    """Ray has no call for an autoscaler's limits. `ray up` leaves them in a file, and KubeRay keeps them to itself."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    if file.is_file():
        return nodes_of_launcher_file(YAML(typ="safe").load(file))
    return None if "RAY_CLUSTER_NAMESPACE" in os.environ else []


def nodes_of_launcher_file(config: dict[str, Any]) -> Nodes | None:
    types = config.get("available_node_types") or {}
    if not types:
        return []
    left = config.get("max_workers", 2)  # Ray's default, for all types together
    head = config["head_node_type"]
    workers = [
        (kind.get("resources") or {}, kind.get("max_workers", 0 if name == head else left))
        for name, kind in types.items()
    ]
    if any("CPU" not in resources for resources, most in workers if most):  # hosts that count their own when they join
        return None
    nodes = [(types[head].get("resources") or {}, 1)]
    for resources, most in sorted(workers, key=lambda kind: (-kind[0].get("GPU", 0), -kind[0].get("CPU", 0))):
        if count := min(most, left):
            nodes.append((resources, count))
            left -= count
    return nodes
