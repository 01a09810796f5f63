"""Writing what the workers hold into one folder. Each writes its own files, and large ones while training goes on."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from scarabs.core.errors import TrainingError
from scarabs.core.machine import memory_at_hand
from scarabs.core.storage import Place
from scarabs.models.loading import save_all_but_weights
from scarabs.models.tensor_files import TensorFile, Written
from scarabs.training.engines.engine import Engine, NonFiniteWeights, Shard
from scarabs.training.model_folder import OPTIMIZER_FILE, WEIGHTS_INDEX, is_weights_shard, shard_name, write_index
from scarabs.training.world import World, is_lost_peer

# A smaller save takes too little time to be worth a copy.
BACKGROUND_FROM_BYTES = 64 << 20
Files = dict[str, TensorFile]


class Saver:
    """All workers make each call together."""

    def __init__(self, world: World) -> None:
        self.world = world.for_saving()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        # Kept from save to save, since most of the time of a first copy goes to getting its pages.
        self._copies: dict[tuple[str, str], Tensor] = {}

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        """For the last save. If any worker could not write its files, all raise that error."""
        if self._thread:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error:
            raise error

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._copies = {}
        if not (isinstance(error, Exception) and is_lost_peer(error)):  # that save can never end
            self.wait()

    def save(
        self,
        engine: Engine,
        place: Place,
        *,
        last: str,
        with_optimizer: bool,
        complete: Callable[[Place, Mapping[str, Written]], object],
        afterwards: Callable[[], None] = lambda: None,
    ) -> None:
        """The first worker calls `complete` with the new folder and all workers' files, and then `afterwards`.

        The folder appears whole or not at all. In an object store, the file `last` shows that it is whole.
        """
        self.wait()
        world, shard = self.world, engine.shard()
        if not shard.is_finite:
            raise NonFiniteWeights("The model has weights that are NaN or infinite, so it is not saved.")
        with ExitStack() as stack:
            staging = world.run_on_first(lambda: stack.enter_context(_publishing(place, last)))
            files = world.run_on_each(lambda: _own_files(engine, shard, staging, with_optimizer))
            in_background = self._suits_background(files, shard.is_a_copy)
            if in_background and not shard.is_a_copy:
                files = self._copied(files)
            publishing = stack.pop_all()
        # For an object store, only the first worker's node has the staging folder.
        target = Place.of(staging) if place.is_local else place

        def finish() -> None:
            with publishing:
                own = world.run_on_each(lambda: {name: file.write(target / name) for name, file in files.items()})
                written = world.merge(own)
                if shard.spreads_weights:
                    _index(files, Place.of(staging), world)
                world.run_on_first(lambda: complete(Place.of(staging), written))
                world.run_on_first(publishing.close)
            world.run_on_first(afterwards)

        if not in_background:
            return finish()
        # A daemon, so that a worker can end while it waits for one that is gone.
        self._thread = threading.Thread(target=self._keep_error, args=[finish], daemon=True)
        self._thread.start()

    def _keep_error(self, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException as error:
            self._error = error

    def _suits_background(self, files: Files, is_a_copy: bool) -> bool:
        """Whether the save is large, and a copy of it takes at most half of each host's free memory."""
        size = sum(tensor.nbytes for file in files.values() for tensor in file.tensors.values())
        needed = 0 if is_a_copy else size - sum(copy.nbytes for copy in self._copies.values())
        workers = self.world.gather((os.uname().nodename, size, needed, memory_at_hand()))
        if max(size for _, size, _, _ in workers) < BACKGROUND_FROM_BYTES:
            return False
        return all(
            2 * sum(needed for other, _, needed, _ in workers if other == host) <= free for host, _, _, free in workers
        )

    def _copied(self, files: Files) -> Files:
        copies = {}
        for file_name, file in files.items():
            tensors = {name: self._copy(tensor, (file_name, name)) for name, tensor in file.tensors.items()}
            copies[file_name] = TensorFile(tensors, file.shares)
        return copies

    def _copy(self, tensor: Tensor, key: tuple[str, str]) -> Tensor:
        if key not in self._copies or self._copies[key].shape != tensor.shape:
            self._copies[key] = torch.empty(tensor.shape, dtype=tensor.dtype)
        return self._copies[key].copy_(tensor.detach())


def _own_files(engine: Engine, shard: Shard, staging: Path, with_optimizer: bool) -> Files:
    """The tensors that this worker is to write. The first has then written the model's small files."""
    world, files = engine.world, Files()
    try:
        if world.is_first:
            files = save_all_but_weights(engine.model, staging, shard.weights)
        elif shard.weights:  # transformers may store them under other names than the model's
            with tempfile.TemporaryDirectory() as scratch:
                files = save_all_but_weights(engine.model, Path(scratch), shard.weights)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    if shard.spreads_weights or shard.rows:
        if (world.is_first or shard.weights) and not files:
            raise TrainingError("This model, or this release of transformers, cannot be saved in shards.")
        # No file is named model.safetensors, or transformers would take it for the whole model.
        weights = TensorFile({name: held for file in files.values() for name, held in file.tensors.items()})
        files = {shard_name("model", world.rank, world.size if shard.spreads_weights else 1): weights} if files else {}
        if shard.rows:
            files[shard_name("model-rows", world.rank, world.size)] = shard.rows
        if world.is_first:
            (staging / WEIGHTS_INDEX).unlink(missing_ok=True)  # transformers' own, of files that are not written
    if with_optimizer and shard.spreads_optimizer:
        files[shard_name("optimizer", world.rank, world.size)] = shard.optimizer
    elif with_optimizer and world.is_first:
        files[OPTIMIZER_FILE] = shard.optimizer
    return files


def _index(files: Files, staging: Place, world: World) -> None:
    """With it, transformers loads a checkpoint whose files each have whole tensors."""
    own = {name: file for name, file in files.items() if is_weights_shard(name)}
    sizes = {file_name: {name: held.nbytes for name, held in file.tensors.items()} for file_name, file in own.items()}
    gathered = world.merge(sizes)
    world.run_on_first(lambda: write_index(staging, gathered))


@contextmanager
def _publishing(place: Place, last: str) -> Iterator[Path]:
    """As `Place.publishing`, but an object store is cleared first, since workers send their files straight there."""
    if place.is_local:
        with place.publishing(last) as staging:
            yield staging
        return
    place.withdraw(last)
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        Place.of(scratch).copy_files_to(place, last)
