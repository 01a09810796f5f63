"""The checksums of a large folder's files, for which every worker reads a share."""

from collections.abc import Callable
from contextlib import suppress

from scarabs.core import checksums
from scarabs.core.storage import Place
from scarabs.training.model_folder import is_optimizer_file, own_files
from scarabs.training.world import World


class SharedChecksums:
    def __init__(self, world: World) -> None:
        self.world = world.for_saving()
        self._known: dict[str, str] = {}  # by path

    def read(self, folder: Place, is_wanted: Callable[[str], bool] = lambda name: True) -> None:
        """The wanted files of a model or a checkpoint. All workers call this together."""
        world = self.world
        names = world.run_on_first(lambda: list(filter(is_wanted, _largest_first(folder))))
        own = world.run_on_each(lambda: _checksums([folder / name for name in names[world.rank :: world.size]]))
        self._known |= world.merge(own)

    def of(self, file: Place) -> str:
        """A file that the workers have not read together is read now, by this one."""
        return self._known.get(file.path) or checksums.file_checksum(file)


def _largest_first(folder: Place) -> list[str]:
    sizes, own = folder.sizes(), set(own_files(folder))
    return sorted((name for name in sizes if name in own or is_optimizer_file(name)), key=lambda name: -sizes[name])


def _checksums(files: list[Place]) -> dict[str, str]:
    found = {}
    for file in files:
        with suppress(FileNotFoundError):  # whoever needs the file reports that
            found[file.path] = checksums.file_checksum(file)
    return found
