"""Checkpoints: a model folder, the optimizer's tensors and `state.json`, which lists the other files."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from scarabs.errors import InputError, check_version
from scarabs.models.loading import save_model
from scarabs.run_folder import OPTIMIZER_FILE, PREPROCESSING_FILE, STATE_FILE, RunFolder
from scarabs.storage import Place
from scarabs.training.engine import Engine, Snapshot
from scarabs.training.progress import Progress

if TYPE_CHECKING:
    from scarabs.tasks.base import Carry

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, folder: RunFolder, preprocessing: Place, keep: int) -> None:
        self.folder, self.preprocessing, self.keep = folder, preprocessing, keep

    def save(self, snapshot: Snapshot, progress: Progress) -> None:
        place = self.folder.checkpoint(progress.step)
        with place.publishing(last=STATE_FILE) as new:
            try:
                save_model(snapshot.model, new, snapshot.weights)
                save_file(snapshot.optimizer, new / OPTIMIZER_FILE)
            except SafetensorError as error:
                raise OSError(str(error)) from None
            for name in self.preprocessing.sizes():
                (self.preprocessing / name).copy_to(Place.of(new) / name)
            state = {"format_version": FORMAT_VERSION, "progress": asdict(progress), "files": Place.of(new).sizes()}
            (Place.of(new) / STATE_FILE).write_json(state)
        self._prune()

    def _prune(self) -> None:
        steps = self.folder.checkpoint_steps()
        newest = steps[-self.keep :]
        # Should the newest be damaged, the one before it needs its own best too.
        states = filter(None, (read_state(self.folder.checkpoint(step)) for step in newest))
        kept = {*newest, *(state["progress"]["best_step"] for state in states)}
        for step in steps:
            if step not in kept:
                self.folder.remove_checkpoint(step)

    def find_newest(self) -> tuple[Progress | None, list[str]]:
        """The newest whole checkpoint, and warnings about the damaged ones that were passed over."""
        warnings = []
        for step in reversed(self.folder.checkpoint_steps()):
            place = self.folder.checkpoint(step)
            if not (state := read_state(place)):
                warnings.append(f"The checkpoint {place} is damaged, so the run continues from before it.")
                self.folder.remove_checkpoint(step)
                continue
            progress = Progress(**state["progress"])
            if progress.best_step is not None and not self._secure_best(progress.best_step):
                best = self.folder.checkpoint(progress.best_step)
                warnings.append(f"The best checkpoint {best} is damaged or gone, so a later one takes its place.")
                progress.best_step = progress.best_score = progress.evaluated_step = None
            return progress, warnings
        return None, warnings

    def _secure_best(self, step: int) -> bool:
        """Whether the best weights are there. The run's finished model can replace a lost copy of them."""
        place, result = self.folder.checkpoint(step), self.folder.finished_result()
        if read_state(place, spare=OPTIMIZER_FILE):
            return True
        if not result or result["best_step"] != step:
            return False
        with place.publishing(last=STATE_FILE) as new:
            for name in self.folder.model.sizes():
                (self.folder.model / name).copy_to(Place.of(new) / name)
            files = Place.of(new).sizes() | {OPTIMIZER_FILE: -1}  # no run can continue from here
            (Place.of(new) / STATE_FILE).write_json({"format_version": FORMAT_VERSION, "files": files})
        return True

    def export(self, step: int) -> None:
        """Make one checkpoint the run's model. Within a run only the weights differ, so files go one by one."""
        source = self.folder.checkpoint(step)
        if "model.safetensors.index.json" in source.sizes():  # half-replaced shards must not pass for a model
            (self.folder.model / PREPROCESSING_FILE).remove()
        for name in sorted(source.sizes(), key=lambda name: name == PREPROCESSING_FILE):
            if name not in (STATE_FILE, OPTIMIZER_FILE):
                (source / name).copy_to(self.folder.model / name)


def read_state(checkpoint: Place, spare: str = "") -> dict[str, Any] | None:
    """`None` unless every file but `spare` is there at its full size."""
    try:
        state = (checkpoint / STATE_FILE).read_json()
        version, files = state["format_version"], state["files"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    check_version(version, FORMAT_VERSION, checkpoint)
    sizes = checkpoint.sizes()
    return state if all(sizes.get(name) == size for name, size in files.items() if name != spare) else None


@torch.no_grad()
def load_optimizer(engine: Engine, checkpoint: Path, carry: "Carry" = lambda name, tensor: tensor) -> bool:
    """Returns whether the state there is of this engine's kind of optimizer, and so was loaded."""
    try:
        with safe_open(checkpoint / OPTIMIZER_FILE, "pt") as file:

            def read(name: str) -> torch.Tensor:
                return carry(name.rpartition("/")[0], file.get_tensor(name))

            return engine.load_optimizer({name: partial(read, name) for name in file.keys()})  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(
            f"{checkpoint / OPTIMIZER_FILE} is damaged: {error}. Remove or restore that checkpoint."
        ) from None
