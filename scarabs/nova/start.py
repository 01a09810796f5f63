"""Where a 0.1.2 job starts: afresh, from an earlier model, or in the middle of a run that was stopped."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from scarabs.core.errors import InputError, suggestion
from scarabs.core.storage import Place
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.inheritance import inherit
from scarabs.nova.log import logger
from scarabs.nova.models.base import NovaModel
from scarabs.nova.outputs import RunState, checkpoints_in, read_state
from scarabs.nova.task import NovaTask
from scarabs.training.checkpoints import load_optimizer
from scarabs.training.engines.ddp import Engine
from scarabs.training.model_folder import OPTIMIZER_FILE
from scarabs.training.progress import Progress


@dataclass
class Start:
    source: Place | None = None
    carry: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, tensor: tensor
    run: RunState = field(default_factory=RunState)
    progress: Progress = field(default_factory=Progress)
    history: list[dict[str, Any]] = field(default_factory=list)

    def check_identity(self, identity: dict[str, Any]) -> None:
        if changed := [key for key, value in self.run.identity.items() if identity.get(key) != value]:
            raise InputError(
                f"resume_from_checkpoint continues the run of {self.source}, but its {changed[0]} has changed. To "
                "start a new run from those weights, use load_resume_from_checkpoint."
            )
        self.run.identity = identity

    def restore(self, engine: Engine) -> None:
        if self.source is None:
            return
        is_there = (self.source / OPTIMIZER_FILE).exists()
        if is_there and load_optimizer(engine, Path(self.source.path), self.carry):
            if self.progress.loss_scaler:
                engine.scaler.load_state_dict(self.progress.loss_scaler)
        elif is_there or (self.source / "optimizer.pt").exists():
            reason = "is of another optimizer" if is_there else "is a pickle, and those are never loaded"
            logger.warning(f"🔔 The optimizer starts afresh: its state in {self.source} {reason}")


def stopped_run(args: TaskArguments, output: Place) -> str | None:
    """The checkpoint that `resume_from_checkpoint` means."""
    if (args.resume_from_checkpoint or "").lower() != "true":
        return args.resume_from_checkpoint
    if not (found := checkpoints_in(output)):
        raise InputError(f"resume_from_checkpoint is true, but {output} has no checkpoint. Remove the key.")
    return str(found[-1])


def open_start(args: TaskArguments, model: NovaModel, output: Place) -> Start:
    """Loads the weights that the arguments name into `model`."""
    continued, incremental = args.load_resume_from_checkpoint, args.incremental_resume_from_checkpoint
    if location := stopped_run(args, output):
        return resumed(load_weights(model, "resume_from_checkpoint", location), output)
    if continued and incremental and Place.of(continued) != Place.of(incremental):
        raise InputError("load_resume_from_checkpoint and incremental_resume_from_checkpoint differ. Keep one of them.")
    if incremental:
        return load_weights(model, "incremental_resume_from_checkpoint", incremental)
    return load_weights(model, "load_resume_from_checkpoint", continued) if continued else Start()


def load_weights(model: NovaModel, key: str, location: str) -> Start:
    folder, may_grow = Place.of(location), key.startswith("incremental")
    if not (folder.is_local and folder.is_folder()):
        others = [place.name for place in checkpoints_in(folder.parent)] if folder.parent.is_folder() else []
        hint = suggestion(folder.name, others, "checkpoints there") if others else "Check the path."
        raise InputError(f"{key} is {os.fspath(location)}, which is not a folder on this machine. {hint}")
    earlier = NovaTask.restore({}, folder)
    if earlier.model_name != model.config_class.model_type:
        raise InputError(f"{key} names a {earlier.model_name}, but the model is a {type(model).__name__}.")
    for name, own in () if may_grow else model.encoder.vocabularies.items():
        if name in earlier.encoder.tables and own.ids != earlier.encoder.vocabularies[name].ids:
            raise InputError(
                f"The vocabulary of {name!r} is not the one in {folder}. Build the model from the config.json there, "
                "or use incremental_resume_from_checkpoint to take in new values."
            )
    carry = inherit(model, earlier.encoder, folder, _log_resizing)
    logger.warning(f"🔔 {'Incremental load' if may_grow else 'Load'} state dict model from {location}")
    return Start(folder, carry, RunState(first_step=read_state(folder)["global_step"], from_trained=True))


def _log_resizing(name: str, before: torch.Size, now: torch.Size) -> None:
    logger.warning(f"🔔 {name} shape mismatched, current: {now} != history:{before}")
    logger.warning(f"🔔 {name} is updated from history:{before} to current:{now}")


def resumed(start: Start, output: Place) -> Start:
    assert start.source is not None
    state = read_state(start.source)
    start.history = state.get("log_history", [])
    if "scarabs" not in state:  # 0.1.2 wrote it, and only the step is known
        start.progress.step = state["global_step"]
        start.run = RunState(logged_steps=state["global_step"])
        return start
    if not start.source.name.startswith("checkpoint-") and not (start.source / OPTIMIZER_FILE).exists():
        raise InputError(f"{start.source} is a final model. Name a checkpoint, or use load_resume_from_checkpoint.")
    start.run, start.progress = RunState(**state["scarabs"]["run"]), Progress(**state["scarabs"]["progress"])
    run, progress = start.run, start.progress
    had_best = progress.best_step in run.saved_steps
    run.saved_steps = [step for step in run.saved_steps if (output / f"checkpoint-{run.first_step + step}").exists()]
    if had_best and progress.best_step not in run.saved_steps:
        logger.warning(f"🔔 The best checkpoint is not in {output}, so a later one takes its place")
        progress.best_step = progress.best_score = progress.evaluated_step = None
    return start
