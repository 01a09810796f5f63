"""Checks that every node sees a job's local paths, since a worker that does not would write into the void."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from scarabs.core.errors import not_shared
from scarabs.core.storage import Place, partial_name

_PATIENCE_SECONDS = 300  # a node may first have to set up the job's environment


@ray.remote(num_cpus=0)
def _first_missing(sizes: dict[str, int]) -> str | None:
    for path, size in sizes.items():
        if not os.path.isfile(path) or os.path.getsize(path) != size:
            return path
    return None


def check_visible(read: Mapping[str, Sequence[Place]], written: Mapping[str, Place]) -> None:
    """Both go by job key. A folder that is written must be the very same one, so it gets a file to be known by."""
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here and node["Resources"].get("CPU")]
    if not others:
        return
    probes = {key: folder / partial_name("probe") for key, folder in written.items() if folder.is_local}
    try:
        for probe in probes.values():
            probe.write_bytes(b"")
        keys = {probe.path: (key, written[key]) for key, probe in probes.items()}
        keys |= {file.path: (key, file) for key, files in read.items() for file in files if file.is_local}
        sizes = {path: os.path.getsize(path) for path in keys}
        placements = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in others]
        asked = [_first_missing.options(scheduling_strategy=placement).remote(sizes) for placement in placements]
        for node, answer in zip(others, asked, strict=True):
            with suppress(ray.exceptions.RayError):  # a node that has just gone will run no worker
                if missing := ray.get(answer, timeout=_PATIENCE_SECONDS):
                    key, place = keys[missing]
                    raise not_shared(f"{key} ({place})", f"The node {node['NodeManagerAddress']}")
    finally:
        for probe in probes.values():
            probe.remove()
