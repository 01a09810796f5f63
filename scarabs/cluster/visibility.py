"""Checks that every node sees a job's local paths, since a worker that does not would write into the void."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice

import ray

from scarabs.cluster.nodes import ANSWER_SECONDS, alive, on_node
from scarabs.core.errors import not_shared
from scarabs.core.storage import Place, partial_name

_ENTRIES = 8  # by which a folder is known. One of images may have millions


def _known_by(place: Place) -> list[str]:
    """A folder by some of what it holds, since a node that lacks the mount may well have the empty mount point."""
    if not place.is_folder():
        return [place.path]
    with os.scandir(place.path) as entries:
        lasting = (entry.path for entry in entries if not entry.name.startswith(".") and os.path.exists(entry))
        return [place.path, *islice(lasting, _ENTRIES)]


def _size(path: str) -> int | None:
    """A folder's own size differs between file systems, and so between the server of a share and its clients."""
    return None if os.path.isdir(path) else os.path.getsize(path)


@ray.remote(num_cpus=0)
def _first_missing(sizes: dict[str, int | None]) -> str | None:
    for path, size in sizes.items():
        if not os.path.exists(path) or _size(path) != size:
            return path
    return None


def check_visible(read: Mapping[str, Sequence[Place]], written: Mapping[str, Place]) -> None:
    """Both go by job key. A folder that is written must be the very same one, so it gets a file to be known by."""
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in alive() if node["NodeID"] != here and node["Resources"].get("CPU")]
    if not others:
        return
    probes = {key: folder / partial_name("probe") for key, folder in written.items() if folder.is_local}
    try:
        for probe in probes.values():
            probe.write_bytes(b"")
        keys = {probe.path: (key, written[key]) for key, probe in probes.items()}
        for key, places in read.items():
            keys |= {path: (key, place) for place in places if place.is_local for path in _known_by(place)}
        sizes = {path: _size(path) for path in keys}
        asked = [_first_missing.options(scheduling_strategy=on_node(node["NodeID"])).remote(sizes) for node in others]
        for node, answer in zip(others, asked, strict=True):
            with suppress(ray.exceptions.RayError):  # a node that has just gone will run no worker
                if missing := ray.get(answer, timeout=ANSWER_SECONDS):
                    key, place = keys[missing]
                    raise not_shared(f"{key} ({place})", f"The node {node['NodeManagerAddress']}")
    finally:
        for probe in probes.values():
            probe.remove()
