"""A model as it was when a command started, copied to the driver's disk and from there once to each node's.

Replicas and workers start at any time, and by then the folder may hold another model or none. They read only this.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from scarabs.cluster.driver_files import BLOCK_BYTES, DriverFiles, LocalFiles, driver_files, local_files
from scarabs.core.checksums import checksum, read_checksums
from scarabs.core.errors import InputError, disk_errors
from scarabs.core.storage import Place
from scarabs.inference.opening import ModelRequest
from scarabs.inference.predictor import Predictor
from scarabs.pretrained.named import KEPT_FOLDER, Named
from scarabs.training.model_folder import find_beside
from scarabs.training.tasks.task import Task

_Originals = dict[str, tuple[Place, str | None]]  # by its name in a run's folder: each file, and any checksum of it


@dataclass(frozen=True)
class Snapshot:
    opening: ModelRequest
    files: DriverFiles | LocalFiles
    checksum: str  # tells this model from any other that has lain in the folder

    def load(self, device: str = "auto") -> Predictor:
        """The node's copy lasts as long as the predictor, so processes that map a table from it share its pages."""
        with ExitStack() as stack:
            with disk_errors("a node's temporary folder"):
                folder = Place.of(stack.enter_context(self.files.on_disk())) / "model"
            try:
                task = replace(self.opening, folder=folder).task()
                predictor = Predictor(folder, task, device)
            except InputError as error:
                raise InputError(str(error).replace(str(folder), str(self.opening.folder))) from None
            weakref.finalize(predictor, stack.pop_all().close)
        return predictor


@contextmanager
def snapshot_of(
    opening: ModelRequest, task: Task, with_reference: bool = False, for_ray: bool = True
) -> Iterator[Snapshot]:
    """`with_reference` adds the model that DPO's rewards are measured against. `for_ray` needs a running Ray."""
    checksums: dict[str, str] = {}

    def copy(name: str, target: Path) -> None:
        original, expected = originals[name]
        checksums[name] = _copy(original, Place.of(target))
        if expected not in (None, checksums[name]):  # a run may be replacing the model
            raise InputError(f"{original} is damaged, or changed while it was read. Run the command again.")

    with ExitStack() as stack:
        with disk_errors(f"{opening.folder} or its copy in the temporary folder"):
            originals = _originals(opening.folder, task, with_reference)
            files: DriverFiles | LocalFiles
            if for_ray:
                files = stack.enter_context(driver_files(list(originals), copy))
            else:
                files = stack.enter_context(local_files(list(originals), copy))
        yield Snapshot(opening, files, checksum(" ".join(checksums[name] for name in originals).encode()))


def _originals(folder: Place, task: Task, with_reference: bool) -> _Originals:
    originals = _files_in(folder, "model")
    for name in task.private_files():
        if place := find_beside(folder, name):
            originals[name] = place, None
    model = Named(str(folder))
    base, record = model.adapted(), model.record()
    if with_reference and not base and "reference" in record:
        base = model.find_base(record["base"], [folder.beside(record["reference"])])
    while base and base.folder:
        identity = model.record().get("base") or base.identity()
        originals |= _files_in(base.folder, f"{KEPT_FOLDER}/{identity}")
        model, base = base, base.adapted()
    return originals


def _files_in(folder: Place, under: str) -> _Originals:
    """All but what only training needs."""
    expected = (read_checksums(folder) or {}).get("files", {})
    needed = (name for name in folder.sizes() if not name.startswith((".", "optimizer")))
    return {f"{under}/{name}": (folder / name, expected.get(name)) for name in sorted({*needed, *expected})}


def _copy(original: Place, target: Place) -> str:
    """Returns the checksum."""
    digest = xxhash.xxh3_64()
    with original.open() as source, target.writing() as stream:
        while block := source.read_buffer(BLOCK_BYTES):
            digest.update(block)
            stream.write(block)
    return digest.hexdigest()
