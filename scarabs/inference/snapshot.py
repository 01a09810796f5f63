"""A model as it was when a command started, kept in Ray's object store.

Replicas and workers start at any time, and by then the folder may hold another model or none. They read only this.
"""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

import ray
import xxhash

from scarabs.checksums import CHECKSUMS_FILE, checksum, read_checksums
from scarabs.errors import InputError, disk_errors
from scarabs.inference.opening import Opening
from scarabs.inference.predictor import Predictor
from scarabs.pretrained.sources import ADAPTER_FILE, Named
from scarabs.run_folder import PREPROCESSING_FILE
from scarabs.storage import Place
from scarabs.tasks.base import Task

_BLOCK_BYTES = 64 << 20


@dataclass(frozen=True)
class _File:
    blocks: list[ray.ObjectRef]
    checksum: str


@dataclass(frozen=True)
class Snapshot:
    opening: Opening
    folders: list[dict[str, _File]]  # the model, then the base of each adapter

    @staticmethod
    def of(opening: Opening) -> "Snapshot":
        """Ray must be running. The files last as long as this process holds the snapshot."""
        folder = opening.folder
        with disk_errors(folder):
            folders = [_stored(folder) | _stored_beside(folder, (read_checksums(folder) or {}).get("beside", ()))]
            base = Named(str(folder)).adapted()
            while base and base.folder:
                folders.append(_stored(base.folder))
                base = base.adapted()
        return Snapshot(opening, folders)

    @property
    def checksum(self) -> str:
        """Tells this model from any other that has lain in the folder."""
        return checksum(" ".join(file.checksum for files in self.folders for file in files.values()).encode())

    def load(self) -> tuple[Predictor, Task]:
        with tempfile.TemporaryDirectory() as scratch:
            places = [Place.of(scratch) / str(depth) for depth in range(len(self.folders))]
            for place, files in zip(places, self.folders, strict=True):
                for name, file in files.items():
                    with (place / name).writing() as stream:
                        for block in file.blocks:
                            stream.write(ray.get(block))
            for adapter, base in reversed(list(pairwise(places))):
                _point_at(adapter, base)
            try:
                task = replace(self.opening, folder=places[0]).task()
                return Predictor(places[0], task), task
            except InputError as error:
                raise InputError(str(error).replace(str(places[0]), str(self.opening.folder))) from None


def _stored(folder: Place) -> dict[str, _File]:
    """All but what only training needs. Checksums are compared on the way, as the folder may be being replaced."""
    expected, files = (read_checksums(folder) or {}).get("files", {}), {}
    for name in sorted({*folder.sizes(), *expected}):
        if name == CHECKSUMS_FILE or name.startswith((".", "optimizer")):
            continue
        files[name] = file = _stored_file(folder / name)
        if file.checksum != expected.get(name, file.checksum):
            raise InputError(f"{folder / name} is damaged, or changed while it was read. Run the command again.")
    return files


def _stored_beside(folder: Place, names: Iterable[str]) -> dict[str, _File]:
    """What a model keeps in its run's folder, such as its users' choices."""
    places = [above / name for name in names for above in (folder.parent.parent, folder.parent)]
    return {place.name: _stored_file(place) for place in places if place.exists()}


def _stored_file(place: Place) -> _File:
    blocks, digest = [], xxhash.xxh3_64()
    with place.open() as stream:
        while block := stream.read_buffer(_BLOCK_BYTES):
            digest.update(block)
            blocks.append(ray.put(block))
    return _File(blocks, digest.hexdigest())


def _point_at(adapter: Place, base: Place) -> None:
    """The base was checked when it was stored. One that is itself an adapter has another digest once it is edited."""
    config, record = adapter / ADAPTER_FILE, adapter / PREPROCESSING_FILE
    config.write_json(config.read_json() | {"base_model_name_or_path": base.path})
    if record.exists() and (base / ADAPTER_FILE).exists():
        record.write_json(record.read_json() | {"base": Named(base.path).identity()})
