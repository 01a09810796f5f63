"""A run in the layout of 0.1.2: its logged lines, `checkpoint-N` folders, state and results."""

import math
import os
import re
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from safetensors import SafetensorError
from safetensors.torch import save_file
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from scarabs.core.errors import InputError, check_version
from scarabs.core.signals import StopRequest
from scarabs.core.storage import Place, is_partial
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.log import log_values, logger, print_metrics
from scarabs.nova.reporting import prefixed
from scarabs.training.engines.ddp import Snapshot
from scarabs.training.model_folder import OPTIMIZER_FILE
from scarabs.training.plan import Plan
from scarabs.training.progress import Progress
from scarabs.training.recorder import Recorder

FORMAT_VERSION = 1
STATE_FILE, ARGUMENTS_FILE = "trainer_state.json", "training_args.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass
class RunState:
    """What `resume_from_checkpoint` needs beside the loop's progress. It lies under "scarabs" in the state file."""

    first_step: int = 0  # that of the model which the run started from; the loop itself counts from 0
    identity: dict[str, Any] = field(default_factory=dict)
    saved_steps: list[int] = field(default_factory=list)
    loss_sum: float = 0.0  # over the steps that have been logged
    logged_steps: int = 0
    from_trained: bool = False  # if so, it leaves alone the rows of the ids that its data lacks


def read_state(folder: Place) -> dict[str, Any]:
    """A model folder need not have one."""
    file = folder / STATE_FILE
    try:
        state = file.read_json() if file.exists() else {}
        check_version(state.get("format_version", FORMAT_VERSION), FORMAT_VERSION, file)
        named = _CHECKPOINT.fullmatch(os.path.basename(os.path.realpath(folder.path)))
        return state | {"global_step": max(int(state.get("global_step", 0)), int(named[1]) if named else 0)}
    except InputError:
        raise
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {error}. Restore or remove it.") from None


def checkpoints_in(folder: Place) -> list[Place]:
    """The oldest first."""
    found = [place for place in folder.children() if _CHECKPOINT.fullmatch(place.name) and place.is_folder()]
    return sorted(found, key=lambda place: (place.info().mtime_ns, len(place.name), place.name))


def save_results(folder: Place, split: str, metrics: dict[str, Any]) -> None:
    print_metrics(split, metrics)
    everything, earlier = folder / "all_results.json", {}
    with suppress(OSError, ValueError, TypeError):
        earlier = _finite(dict(everything.read_json()))
    (folder / f"{split}_results.json").write_json(dict(sorted(metrics.items())))
    everything.write_json(dict(sorted((earlier | metrics).items())))


def _finite(line: dict[str, Any]) -> dict[str, Any]:
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in line.items()}


class Reporting(Protocol):
    """What a task adds for these outputs."""

    has_best: bool
    metric_signs: Mapping[str, int]

    def penalty(self) -> float: ...

    def write_model(self, folder: Place) -> None: ...


class Outputs(Recorder):
    def __init__(
        self, args: TaskArguments, plan: Plan, task: Reporting, run: RunState, history: list[Any], stop: StopRequest
    ) -> None:
        self.args, self.plan, self.task, self.run, self.history, self.stop = args, plan, task, run, history, stop
        self.folder, self._evaluation = plan.folder.place, dict[str, Any]()
        self._board = None
        for place in self.folder.children():
            if is_partial(place.name):  # left by a killed run
                place.remove()
        if args.report_to is None or {"all", "tensorboard"}.intersection(args.report_to):
            named = f"{args.output_dir}/runs/{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}"
            events = Place.of(os.path.join(args.task_name_or_path, args.logging_dir or named))
            events.make_folder()
            self._board = EventsWriter((events / "events").path)

    def checkpoint(self, step: int) -> Place:
        return self.folder / f"checkpoint-{self.run.first_step + step}"

    def shown(self, place: Place) -> str:
        """As the arguments spell the folder."""
        return os.path.join(self.args.task_name_or_path, self.args.output_dir, place.name)

    def epoch(self, progress: Progress) -> float:
        return progress.step / self.plan.order.steps_per_epoch

    def best(self, progress: Progress) -> int | None:
        """The step of the best checkpoint, if the job asks for one."""
        return progress.best_step if self.task.has_best and progress.best_step in self.run.saved_steps else None

    def add(self, progress: Progress, line: dict[str, Any]) -> None:
        line, step = _finite(line) | {"epoch": self.epoch(progress)}, self.run.first_step + progress.step
        self.history.append(line | {"step": step})
        log_values(line)
        if self._board:
            tags = {name: name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}" for name in line}
            shown = [{"tag": tags[name], "simple_value": value} for name, value in line.items() if value is not None]
            self._board.write_event(Event(wall_time=time.time(), step=step, summary=Summary(value=shown)))
            self._board.flush()

    def log(self, progress: Progress, line: dict[str, float]) -> None:
        loss, run = line["loss"] + self.task.penalty(), self.run
        run.loss_sum, run.logged_steps = run.loss_sum + loss * (progress.step - run.logged_steps), progress.step
        if self.args.logging_strategy != "no":
            rest = {name: value for name, value in line.items() if name not in ("loss", "examples_per_second")}
            self.add(progress, {"loss": round(loss, 4), "grad_norm": line["grad_norm"], **rest})

    def validated(self, progress: Progress, metrics: dict[str, Any]) -> None:
        self._evaluation = prefixed("eval", metrics)  # held back, since the step's training line comes first

    def stepped(self, progress: Progress) -> None:
        evaluation, self._evaluation = self._evaluation, {}
        if evaluation:
            self.add(progress, evaluation)

    def _is_due(self, progress: Progress) -> bool:
        args, every, step = self.args, self.plan.job.train.save_every, progress.step
        is_last = step >= self.plan.total_steps or progress.stopped_early
        # The final model may replace the very one that the run started from, and then needs a copy beside it.
        keeps_last = args.save_strategy in ("steps", "epoch") or self.plan.origin == self.folder
        keeps_best = args.load_best_model_at_end or args.save_strategy == "best"
        is_regular = step % (self.plan.order.steps_per_epoch if every == "epoch" else every) == 0
        is_asked_for = is_regular or (is_last and keeps_last) or (keeps_best and progress.best_step == step)
        return is_asked_for or self.stop.signal_number is not None

    def save(self, snapshot: Snapshot, progress: Progress) -> None:
        self.stepped(progress)
        if not self._is_due(progress):
            return
        place, run = self.checkpoint(progress.step), self.run
        logger.info(f"Saving model checkpoint to {self.shown(place)}")
        run.saved_steps = sorted({*run.saved_steps, progress.step})
        with place.publishing(last=STATE_FILE) as new:
            if not self.args.save_only_model:
                try:
                    save_file(snapshot.optimizer, new / OPTIMIZER_FILE)
                except SafetensorError as error:
                    raise OSError(str(error)) from None
            self.save_model(Place.of(new), progress)
        own = [self.checkpoint(step) for step in run.saved_steps]
        self._prune(own, [progress.step, self.best(progress)])

    def save_model(self, folder: Place, progress: Progress) -> None:
        self.task.write_model(folder)
        (folder / ARGUMENTS_FILE).write_json({"format_version": FORMAT_VERSION, **self.args.to_dict()})
        best, first, metric = self.best(progress), self.run.first_step, next(iter(self.task.metric_signs))
        state = {
            "format_version": FORMAT_VERSION,
            "best_global_step": best and first + best,
            "best_metric": progress.best_metrics.get(metric),
            "best_model_checkpoint": best and self.shown(self.checkpoint(best)),
            "epoch": self.epoch(progress),
            "global_step": first + progress.step,
            "log_history": self.history,
            "max_steps": first + self.plan.total_steps,
            "num_train_epochs": math.ceil(self.plan.total_steps / self.plan.order.steps_per_epoch),
            "train_batch_size": self.args.per_device_train_batch_size,
            "scarabs": {"run": asdict(self.run), "progress": asdict(progress)},
        }
        (folder / STATE_FILE).write_json(state)

    def finish(self, progress: Progress) -> None:
        """Write the final model. Only then do the checkpoints of earlier runs count towards the limit."""
        logger.info(f"Saving model checkpoint to {os.path.dirname(self.shown(self.folder))}")
        self.save_model(self.folder, progress)
        own = [self.checkpoint(step) for step in self.run.saved_steps]
        earlier = [place for place in checkpoints_in(self.folder) if place not in own]
        self._prune(earlier + own, [self.best(progress) or progress.step])

    def _prune(self, oldest_first: list[Place], spared_steps: list[int | None]) -> None:
        spared, present = (
            [self.checkpoint(step) for step in spared_steps if step],
            list(filter(Place.exists, oldest_first)),
        )
        excess = max(len(present) - (self.args.save_total_limit or len(present)), 0)
        for place in [place for place in present if place not in spared][:excess]:
            logger.info(f"Deleting older checkpoint [{self.shown(place)}] due to args.save_total_limit")
            place.withdraw(last=STATE_FILE)
        self.run.saved_steps = [step for step in self.run.saved_steps if self.checkpoint(step).exists()]

    def close(self) -> None:
        with suppress(OSError):
            if self._board:
                self._board.close()
