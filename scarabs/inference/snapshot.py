"""A model as it was when a command started, kept in Ray's object store.

Replicas and workers start at any time, and by then the folder may hold another model or none. They read only this.
"""

import tempfile
from dataclasses import dataclass, replace

import ray
import xxhash

from scarabs.core.checksums import checksum, read_checksums
from scarabs.core.errors import InputError, disk_errors
from scarabs.core.storage import Place
from scarabs.inference.opening import ModelRequest
from scarabs.inference.predictor import Predictor
from scarabs.pretrained.named import KEPT_FOLDER, Named
from scarabs.training.model_folder import find_beside
from scarabs.training.tasks.task import Task

_BLOCK_BYTES = 64 << 20


@dataclass(frozen=True)
class _File:
    blocks: list[ray.ObjectRef]
    checksum: str


@dataclass(frozen=True)
class Snapshot:
    opening: ModelRequest
    files: dict[str, _File]  # laid out as in a run's folder

    @staticmethod
    def of(opening: ModelRequest, task: Task) -> "Snapshot":
        """Ray must be running. The files last as long as this process holds the snapshot."""
        folder = opening.folder
        with disk_errors(folder):
            files = _stored(folder, "model")
            for name in task.private_files():
                if place := find_beside(folder, name):
                    files[name] = _stored_file(place)
            adapter = Named(str(folder))
            while (base := adapter.adapted()) and base.folder:
                identity = adapter.record().get("base") or base.identity()
                files |= _stored(base.folder, f"{KEPT_FOLDER}/{identity}")
                adapter = base
        return Snapshot(opening, files)

    @property
    def checksum(self) -> str:
        """Tells this model from any other that has lain in the folder."""
        return checksum(" ".join(file.checksum for file in self.files.values()).encode())

    def load(self) -> tuple[Predictor, Task]:
        with tempfile.TemporaryDirectory() as scratch:
            run, folder = Place.of(scratch), Place.of(scratch) / "model"
            for name, file in self.files.items():
                with (run / name).writing() as stream:
                    for block in file.blocks:
                        stream.write(ray.get(block))
            try:
                task = replace(self.opening, folder=folder).task()
                return Predictor(folder, task), task
            except InputError as error:
                raise InputError(str(error).replace(str(folder), str(self.opening.folder))) from None


def _stored(folder: Place, under: str) -> dict[str, _File]:
    """All but what only training needs. Checksums are compared on the way, in case a run is replacing the model."""
    expected, files = (read_checksums(folder) or {}).get("files", {}), {}
    needed = (name for name in folder.sizes() if not name.startswith((".", "optimizer")))
    for name in sorted({*needed, *expected}):
        files[f"{under}/{name}"] = file = _stored_file(folder / name)
        if file.checksum != expected.get(name, file.checksum):
            raise InputError(f"{folder / name} is damaged, or changed while it was read. Run the command again.")
    return files


def _stored_file(place: Place) -> _File:
    blocks, digest = [], xxhash.xxh3_64()
    with place.open() as stream:
        while block := stream.read_buffer(_BLOCK_BYTES):
            digest.update(block)
            blocks.append(ray.put(block))
    return _File(blocks, digest.hexdigest())
