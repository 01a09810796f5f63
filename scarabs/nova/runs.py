"""Each call of `train` is a run of its own under `runs/`. Its model and checkpoints are published in `output_dir`."""

import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from scarabs.core.errors import InputError, suggestion
from scarabs.core.result import Result
from scarabs.core.storage import Place
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.config import KEYS_FILE
from scarabs.nova.log import logger
from scarabs.pretrained.kept import link_or_copy
from scarabs.training.model_folder import publish_model
from scarabs.training.run_folder import RunFolder

STATE_FILE = "trainer_state.json"  # in each published folder
CALL_FILE = "call.json"  # in a run's folder
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass
class Call:
    """What a call's arguments came to. It is stored, so that a later call can resume the run."""

    start: str | None = None  # the trained model that it starts from
    first_step: int = 0  # that model's step. Checkpoints are numbered from there
    steps_done: int = 0  # of the run's length, if that model is a checkpoint of it
    grows: bool = False


class Run:
    def __init__(self, args: TaskArguments) -> None:
        self.args, self.output = args, args.output_folder
        self.runs = Place.of(args.task_name_or_path) / "runs"
        self.is_new = True
        stopped = self._stopped_run()
        if stopped and (stopped / CALL_FILE).exists():  # it was killed before it could publish anything
            self.folder, self.is_new = RunFolder(stopped), False
            self.call = Call(**(stopped / CALL_FILE).read_json())
            return
        earlier = self.runs.parent / str(_read_state(stopped).get("run")) if stopped else None
        if stopped and earlier and (earlier / CALL_FILE).exists():
            self.call = Call(**(earlier / CALL_FILE).read_json())
            self._copy_up_to(stopped, RunFolder(earlier))
            return
        self.call = _call_resuming(stopped) if stopped else call_of(args)
        self._make_folder()

    def _earlier_runs(self) -> dict[int, Place]:
        """Those with this output, by their numbers."""
        found = ((re.fullmatch(rf"{re.escape(self.output.name)}-(\d+)", run.name), run) for run in self.runs.children())
        return dict(sorted((int(match[1]), run) for match, run in found if match))

    def _make_folder(self) -> None:
        self.folder = RunFolder(self.runs / f"{self.output.name}-{max(self._earlier_runs(), default=0) + 1}")
        os.makedirs(self.folder.place.path)
        (self.folder.place / CALL_FILE).write_json(asdict(self.call))

    def _stopped_run(self) -> Place | None:
        """The checkpoint or the run that `resume_from_checkpoint` means."""
        location = self.args.resume_from_checkpoint
        if not location or location.lower() != "true":
            return _folder("resume_from_checkpoint", location) if location else None
        killed = [run for run in list(self._earlier_runs().values())[-1:] if RunFolder(run).checkpoint_steps()]
        if not (found := killed or _checkpoints_in(self.output)):
            raise InputError(f"resume_from_checkpoint is true, but {self.output} has no checkpoint. Remove the key.")
        return found[-1]

    def _copy_up_to(self, checkpoint: Place, earlier: RunFolder) -> None:
        """Make this run what the earlier one was when it saved the checkpoint."""
        state = _read_state(checkpoint)
        if "step" not in state:
            raise InputError(f"{checkpoint} is a final model. Name a checkpoint, or use load_resume_from_checkpoint.")
        self._make_folder()
        for file in (earlier.record, earlier.job, earlier.metrics):
            file.copy_to(self.folder.place / file.name)
        if earlier.start.exists():
            _link_files(earlier.start, self.folder.start)
        _link_files(checkpoint, self.folder.checkpoint(state["step"]))
        for other in _checkpoints_in(checkpoint.parent):  # an earlier one may be the best so far
            other_state = _read_state(other)
            if other_state.get("run") == state["run"] and other_state["step"] < state["step"]:
                _link_files(other, self.folder.checkpoint(other_state["step"]))

    def publish_checkpoints(self, describe: Callable[[Place], None]) -> list[Place]:
        """Move them out of the run. `describe` adds a factory's own files to each."""
        published = []
        for step in self.folder.checkpoint_steps():
            source, target = self.folder.checkpoint(step), self._checkpoint(step)
            if self.call.start and target.holds(Place.of(self.call.start)):  # step 0, which is that model
                continue
            describe(source)
            (source / STATE_FILE).write_json(self._state(step) | {"step": step})
            self.output.make_folder()
            target.remove()
            published.append(Place.of(shutil.move(source.path, target.path)))
        return published

    def publish(self, result: Result, describe: Callable[[Place], None]) -> None:
        args, folder = self.args, self.folder
        delivered = result.best_step if args.load_best_model_at_end else result.steps
        model = folder.model if delivered == result.best_step else folder.checkpoint(delivered)
        publish_model(model, self.output)
        describe(self.output)
        own = [] if args.save_strategy == "no" else self.publish_checkpoints(describe)
        best = self._checkpoint(result.best_step) if "valid" in result.metrics else None
        best_keys = {"best_model_checkpoint": str(best) if best in own else None}
        (self.output / STATE_FILE).write_json(self._state(result.steps) | best_keys)
        self._prune(self._checkpoint(delivered))
        for place in (folder.checkpoints, folder.cache, folder.place / "start"):
            place.remove()
        speed = {"train_runtime": result.train_seconds, "train_samples_per_second": result.examples_per_second}
        losses = [line["loss"] for line in self._history() if "loss" in line]
        save_results(self.output, "train", speed | {"train_loss": sum(losses) / max(len(losses), 1)})
        logger.info(f"The model is in {self.output}, and its run with the report in {folder}")

    def _prune(self, delivered: Place) -> None:
        """Keep the delivered checkpoint and then the newest. The one that the run started from always stays."""
        if not self.args.save_total_limit:
            return
        newest_first = _checkpoints_in(self.output)[::-1]
        ranked = sorted(newest_first, key=lambda place: place != delivered)
        if self.call.start:
            ranked = [place for place in ranked if not place.holds(Place.of(self.call.start))]
        for place in ranked[self.args.save_total_limit :]:
            place.withdraw(last=STATE_FILE)

    def _checkpoint(self, step: int) -> Place:
        return self.output / f"checkpoint-{self.call.first_step + step}"

    def _history(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.folder.metrics.read_bytes().splitlines()]

    def _state(self, step: int) -> dict[str, Any]:
        first, history = self.call.first_step, []
        for line in self._history():
            if line["step"] <= step:
                valid = {key.removeprefix("valid_"): line.pop(key) for key in list(line) if key.startswith("valid_")}
                history.append(line | prefixed("eval", valid) | {"step": first + line["step"]})
        return {"global_step": first + step, "run": f"runs/{self.folder.place.name}", "log_history": history}


def call_of(args: TaskArguments) -> Call:
    continued, incremental = args.load_resume_from_checkpoint, args.incremental_resume_from_checkpoint
    if continued and incremental and Place.of(continued) != Place.of(incremental):
        raise InputError("load_resume_from_checkpoint and incremental_resume_from_checkpoint differ. Keep one of them.")
    if incremental:
        return replace(_call_from(_folder("incremental_resume_from_checkpoint", incremental)), grows=True)
    return _call_from(_folder("load_resume_from_checkpoint", continued)) if continued else Call()


def _call_from(folder: Place) -> Call:
    named = _CHECKPOINT.fullmatch(folder.resolved().name)
    step_in_name = int(named[1]) if named else 0
    return Call(start=folder.path, first_step=max(_read_state(folder)["global_step"], step_in_name))


def _call_resuming(checkpoint: Place) -> Call:
    """For a checkpoint whose run is gone, or of an earlier release: a new run takes the steps that were left."""
    logger.warning(f"The run of {checkpoint} cannot be resumed exactly. A new one takes the steps that were left")
    call, state = _call_from(checkpoint), _read_state(checkpoint)
    progress = state["scarabs"]["progress"] if "scarabs" in state else state  # 0.2.0 wrote the former
    return replace(call, steps_done=progress.get("step", call.first_step))


def _folder(key: str, location: str) -> Place:
    folder = Place.of(location)
    if not (folder.is_local and folder.is_folder()):
        others = [place.name for place in _checkpoints_in(folder.parent)] if folder.parent.is_folder() else []
        hint = suggestion(folder.name, others, "checkpoints there") if others else "Check the path."
        raise InputError(f"{key} is {location}, which is not a folder on this machine. {hint}")
    return folder


def _read_state(folder: Place) -> dict[str, Any]:
    file = folder / STATE_FILE
    try:
        state = file.read_json() if file.exists() else {}
        return state | {"global_step": int(state.get("global_step", 0))}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {error}. Restore or remove it.") from None


def _link_files(source: Place, target: Place) -> None:
    """Those that a run wrote, without what publishing added."""
    for name in source.sizes().keys() - {STATE_FILE, KEYS_FILE}:
        (target / name).parent.make_folder()
        link_or_copy(source / name, target / name)


def _checkpoints_in(folder: Place) -> list[Place]:
    """The oldest first."""
    found = [place for place in folder.children() if _CHECKPOINT.fullmatch(place.name) and place.is_folder()]
    return sorted(found, key=lambda place: (place.info().mtime_ns, len(place.name), place.name))


def prefixed(split: str, metrics: dict[str, Any]) -> dict[str, Any]:
    """Under the names that transformers' Trainer gave them."""
    names = {"log_loss": "loss", "rows": "samples"}
    return {f"{split}_{names.get(name, name)}": value for name, value in metrics.items()}


def save_results(folder: Place, split: str, metrics: dict[str, Any]) -> None:
    logger.info(f"{split} metrics: {metrics}")
    (folder / f"{split}_results.json").write_json(metrics)
    all_results: dict[str, Any] = {}
    for name in ("train", "eval", "test"):
        if (file := folder / f"{name}_results.json").exists():
            all_results |= file.read_json()
    (folder / "all_results.json").write_json(all_results)
