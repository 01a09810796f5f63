"""Strikes tiny runs with random faults, repeats each command, and compares its end with an unbroken run's.

A fault is a kill, a flipped byte, a deleted or truncated file, or a full disk. The runs lie on a small tmpfs in a mount
namespace of their own, so this needs Linux and `unshare`.
"""

import importlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from argparse import SUPPRESS
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import arguments, report
from fault_jobs import Scenario, scenarios

import scarabs
from scarabs.core.console import console
from scarabs.core.storage import Place, is_partial
from scarabs.training.loop import Loop

DAMAGES = ("flipped byte", "deleted file", "truncated file")
KINDS = ("kill", *DAMAGES, "full disk")
GOOD = ("same model", "refused by name")
BAD = ("traceback", "lost model", "other scores", "other refusal", "hang")
DISK_BYTES, SECONDS_UNTIL_HUNG = 32 << 20, 300


class Bad(Exception):
    """Its arguments are one of `BAD`, and what was seen."""


@dataclass(frozen=True)
class Ending:
    """What a call came to: a value, a refusal's message, or neither if its process was killed."""

    value: Any = None
    refusal: str | None = None


def in_child(function: Callable[..., Any], *given: Any) -> Ending:
    """A fork costs milliseconds, where a new interpreter would import torch again."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def call() -> None:
        try:
            sender.send(Ending(function(*given)))
        except (scarabs.InputError, scarabs.TrainingError) as error:
            sender.send(Ending(refusal=str(error)))
        except BaseException:
            sender.send(Bad("traceback", traceback.format_exc()))

    child = context.Process(target=call)
    child.start()
    sender.close()
    try:
        ending = receiver.recv() if receiver.poll(SECONDS_UNTIL_HUNG) else Bad("hang", function.__name__)
    except EOFError:
        child.join()
        ending = Ending() if child.exitcode == -signal.SIGKILL else Bad("traceback", f"exit code {child.exitcode}")
    child.kill()
    child.join()
    if isinstance(ending, Bad):
        raise ending
    return ending


def before_each_event(action: Callable[[], None]) -> None:
    """An event is a training step or a change on the disk. For the rest of this process's life."""

    def watched(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any, **named: Any) -> Any:
            action()
            return function(*given, **named)

        return call

    events = {os: ("rename", "replace", "fsync", "link", "unlink"), Place: ("writing", "remove"), Loop: ("step",)}
    for owner, names in events.items():
        for name in names:
            setattr(owner, name, watched(getattr(owner, name)))


def predict(scenario: Scenario, run: Path) -> Any:
    model = scarabs.load(run / "model")
    options = {"max_new_tokens": 4} if scenario.job["task"] == "pretrain" else {}
    return model.predict(scenario.rows, **options), model.evaluate(scenario.rows)


def train(scenario: Scenario, run: Path) -> dict[str, Any]:
    result = scarabs.train(scenario.job | {"output_dir": str(run)})
    return {"scores": result.metrics, "best step": result.best_step, "steps": result.steps}


def rehearse(scenario: Scenario, run: Path) -> tuple[dict[str, Any], int, list[str]]:
    """The unbroken run's result, its number of events, and the modules that it needed."""
    events = itertools.count()
    before_each_event(lambda: next(events))
    result, count = train(scenario, run), next(events)
    predict(scenario, run)
    return result, count, list(sys.modules)


def train_until(scenario: Scenario, run: Path, moment: int, strike: Callable[[], None]) -> dict[str, Any]:
    events = itertools.count()
    before_each_event(lambda: strike() if next(events) == moment else None)
    return train(scenario, run)


def damage(run: Path, kind: str, draw: random.Random, note: Path) -> None:
    """A part of the folder is drawn first, or most faults would hit a checkpoint. `note` gets the file's name."""
    parts: dict[str, list[Path]] = {}
    for file in sorted(run.rglob("*")):
        names = file.relative_to(run).parts
        # A file that is still being written has no checksum yet.
        if file.is_file() and file.stat().st_size and not any(map(is_partial, names)):
            parts.setdefault(names[0], []).append(file)
    if not parts:
        return
    weights = [4 if len(files) > 1 else 1 for files in parts.values()]
    file = draw.choice(draw.choices(list(parts.values()), weights)[0])
    note.write_text(str(file.relative_to(run)))
    content = file.read_bytes()
    place = draw.randrange(len(content))
    if kind == "deleted file":
        os.remove(file)
    elif kind == "truncated file":
        os.truncate(file, place)
    else:
        with file.open("r+b") as stream:
            stream.seek(place)
            stream.write(bytes([content[place] ^ 1 << draw.randrange(8)]))


def fill(filler: Path, spared_bytes: int) -> None:
    with filler.open("wb") as stream:
        os.posix_fallocate(stream.fileno(), 0, max(shutil.disk_usage(filler).free - spared_bytes, 1))


class Trials:
    """The faults of one scenario."""

    def __init__(self, scenario: Scenario, scratch: Path) -> None:
        self.scenario, self.run, self.filler = scenario, scratch / "disk/run", scratch / "disk/filler"
        self.older, self.note = scratch / f"older-{scenario.name}", scratch / "damaged"
        self.older_predictions, self.was_stopped = None, False
        if scenario.older:
            in_child(scarabs.train, scenario.older | {"output_dir": str(self.run)})
            self.older_predictions = self.loaded().value
            shutil.move(self.run, self.older)
        self.reset()
        rehearsal = in_child(rehearse, scenario, self.run)
        assert rehearsal.value, rehearsal.refusal
        self.result, self.events, modules = rehearsal.value
        for name in modules:  # once here, and not in every child
            with suppress(ImportError):
                importlib.import_module(name)
        assert scenario.is_as_meant(self.result, self.run), f"{scenario.name} misses its point: {self.result}"
        self.predictions, self.weights = self.loaded().value, (self.run / "model/model.safetensors").read_bytes()
        self.reset()

    def reset(self) -> None:
        self.note.unlink(missing_ok=True)
        self.filler.unlink(missing_ok=True)
        shutil.rmtree(self.run, ignore_errors=True)
        if self.scenario.older:
            shutil.copytree(self.older, self.run)

    def loaded(self) -> Ending:
        return in_child(predict, self.scenario, self.run) if (self.run / "model").exists() else Ending()

    @property
    def damaged(self) -> str | None:
        return self.note.read_text() if self.note.exists() else None

    def check_refusal(self, message: str, when: str) -> None:
        if not (self.damaged and self.damaged in message):
            raise Bad("other refusal", f"{when}: {message}")

    def strike(self, kind: str, timing: str, moment: int, draw: random.Random) -> Any:
        """Run the job into its fault. Returns what its model predicts after that, if it has a whole one."""
        strikes = {
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "full disk": lambda: fill(self.filler, draw.choice([0, 4096, 32768])),
            "damage": lambda: damage(self.run, kind, draw, self.note),
        }
        first = strikes["kill" if timing == "after a kill" else "damage" if kind in DAMAGES else kind]
        ending = in_child(train_until, self.scenario, self.run, -1 if timing == "after the end" else moment, first)
        self.filler.unlink(missing_ok=True)
        self.was_stopped = ending.value is None
        if ending.refusal and not (kind == "full disk" and str(self.run) in ending.refusal):
            self.check_refusal(ending.refusal, "The struck run")
        if ending.value not in (None, self.result):
            raise Bad("other scores", f"The struck run gave {ending.value}, for {self.result}")

        model = self.loaded()
        self.check_model(model, has_ended=ending.value is not None)
        if timing != "while it runs":
            strikes["damage"]()
            before, model = model, self.loaded()
            if model.refusal and not before.refusal:
                self.check_refusal(model.refusal, "Loading")
            elif model.value and before.value and model.value != before.value:
                raise Bad("other scores", "The damaged model loads, and predicts otherwise")
        return model.value

    def check_model(self, model: Ending, has_ended: bool) -> None:
        """A run that has not ended may have no model yet, or its best so far. One that overwrites has the older one."""
        if not (has_ended or self.scenario.older):
            return
        if model.refusal and self.damaged:
            self.check_refusal(model.refusal, "Loading")
        elif not model.value:
            raise Bad("lost model", model.refusal or "There is no model/")
        elif model.value != self.predictions and (has_ended or model.value != self.older_predictions):
            raise Bad("other scores", "The struck run's model predicts otherwise")

    def repeat(self, predictions_before: Any) -> str:
        """The same command again. Returns one of `GOOD`."""
        ending, model = in_child(train, self.scenario, self.run), self.loaded()
        if ending.refusal:
            self.check_refusal(ending.refusal, "The repeated run")
            if predictions_before and model.value != predictions_before:
                raise Bad("lost model", f"After the refusal: {model.refusal}")
            return "refused by name"
        if not model.value:
            raise Bad("lost model", f"After the repeated run: {model.refusal}")
        if ending.value != self.result:
            raise Bad("other scores", f"The repeated run gave {ending.value}, for {self.result}")
        if model.value != self.predictions or (self.run / "model/model.safetensors").read_bytes() != self.weights:
            raise Bad("other scores", "The repeated run's model differs")
        return "same model"

    def attempt(self, kind: str, draw: random.Random) -> tuple[str, str]:
        """The outcome, and the story of the fault."""
        timings = ("while it runs", "after a kill", "after the end") if kind in DAMAGES else ("while it runs",)
        timing, moment, seen = draw.choice(timings), draw.randrange(self.events), ""
        self.reset()
        try:
            outcome = self.repeat(self.strike(kind, timing, moment, draw))
        except Bad as bad:
            outcome, seen = bad.args
        what = f"{kind} {self.damaged}" if self.damaged else kind
        return outcome, f"{self.scenario.name}, {what}, {timing}, event {moment} of {self.events}: {outcome}. {seen}"


def main() -> int:
    parser = arguments(__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first fault, to repeat just one")
    parser.add_argument("--job", help="the name of one of the jobs in fault_jobs.py. Unset: all of them")
    parser.add_argument("--verbose", action="store_true", help="tell the faults that end well too")
    parser.add_argument("--scratch", type=Path, help=SUPPRESS)  # set once its disk/ is mounted
    options = parser.parse_args()
    if not options.scratch:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "disk").mkdir()
            mounted = ["sh", "-c", f'mount -t tmpfs -o size={DISK_BYTES} tmpfs "$0/disk" && exec "$@"', scratch]
            again = [sys.executable, *sys.argv, "--scratch", scratch]
            return subprocess.run(["unshare", "--map-root-user", "--mount", *mounted, *again]).returncode

    console.quiet = True
    outcomes, trials = Counter[tuple[str, str]](), dict[str, Trials]()
    choices = [one for one in in_child(scenarios, options.scratch).value if options.job in (None, one.name)]
    for number in range(options.first, options.first + options.faults):
        draw, kind = random.Random(f"{options.seed}/{number}"), KINDS[number % len(KINDS)]
        if (scenario := draw.choice(choices)).name not in trials:
            shutil.rmtree(options.scratch / "disk/run", ignore_errors=True)
            trials[scenario.name] = Trials(scenario, options.scratch)
        outcome, story = trials[scenario.name].attempt(kind, draw)
        outcomes[kind, outcome] += 1
        outcomes[kind, "stopped the run"] += trials[scenario.name].was_stopped
        if outcome in BAD or options.verbose:
            print(f"Fault {number}: {story}", file=sys.stderr, flush=True)
    columns = ("stopped the run", *GOOD, *BAD)
    rows = [[kind.capitalize(), *(outcomes[kind, column] for column in columns)] for kind in KINDS]
    report(["Fault", *map(str.capitalize, columns)], rows)
    return int(any(outcome in BAD for _, outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
