"""Files on the driver's disk, which any node can have a copy of. No process holds more than a few blocks of them."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from scarabs.cluster.nodes import alive, on_node
from scarabs.core.node_copies import node_copy, remove_copy
from scarabs.core.storage import Place

BLOCK_BYTES = 16 << 20
_PATIENCE_SECONDS = 30


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str, start: int, size: int) -> bytes:
        with open(self.folder / name, "rb") as file:
            file.seek(start)
            return file.read(size)


@dataclass(frozen=True)
class DriverFiles:
    key: str
    sizes: dict[str, int]
    reader: Any  # an actor on the driver's node

    def on_disk(self) -> AbstractContextManager[Path]:
        """On the driver's node, this is the driver's own copy."""
        return node_copy(self.key, self.sizes, self._fetch)

    def _fetch(self, name: str, target: Path) -> None:
        with Place.of(target).writing() as stream:
            for start in range(0, self.sizes[name], BLOCK_BYTES):
                stream.write(ray.get(self.reader.read.remote(name, start, BLOCK_BYTES)))

    def close(self) -> None:
        """Ray kills the workers, which then cannot remove their copies."""
        ray.kill(self.reader)
        here = ray.get_runtime_context().get_node_id()
        others = [node["NodeID"] for node in alive() if node["NodeID"] != here]
        removal = ray.remote(remove_copy)
        if asked := [removal.options(**_options_for(node)).remote(self.key) for node in others]:
            ray.wait(asked, num_returns=len(asked), timeout=_PATIENCE_SECONDS)


@dataclass(frozen=True)
class LocalFiles:
    """For a command that starts no Ray."""

    folder: Path

    def on_disk(self) -> AbstractContextManager[Path]:
        return nullcontext(self.folder)


@contextmanager
def local_files(names: Sequence[str], write: Callable[[str, Path], object]) -> Iterator[LocalFiles]:
    with node_copy(uuid.uuid4().hex, names, write) as folder:
        yield LocalFiles(folder)


@contextmanager
def driver_files(names: Sequence[str], write: Callable[[str, Path], object]) -> Iterator[DriverFiles]:
    """Ray must be running. `write` makes each of the files, and they last until the context ends."""
    key = uuid.uuid4().hex
    try:
        with node_copy(key, names, write) as folder:
            here = _options_for(ray.get_runtime_context().get_node_id())
            reader = ray.remote(_Reader).options(max_concurrency=4, max_restarts=-1, max_task_retries=-1, **here)
            with closing(DriverFiles(key, Place.of(folder).sizes(), reader.remote(folder))) as files:
                yield files
    finally:
        remove_copy(key)


def _options_for(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": on_node(node)}
