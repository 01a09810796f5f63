"""A run's folder: what lies where, and who may write to it."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any

from scarabs.core.checksums import read_record, write_record
from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.core.job_file import job_text
from scarabs.core.lock import locked
from scarabs.core.result import Result
from scarabs.core.storage import Place, is_partial, refuse_file_as_folder
from scarabs.training.model_folder import PREPROCESSING_FILE, STATE_FILE, own_files, remove_model
from scarabs.training.run_record import Record

FORMAT_VERSION = 2
CARD_FILE, CARD_SIGNATURE = "README.md", "<!-- Written by scarabs. Remove this line to keep your own changes. -->"
REPORT_SIGNATURE = '<meta name="generator" content="scarabs">'
_CACHE_ENTRY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}")
_PRIVATE_FILE = re.compile(r"choices-[0-9a-f]{8}\.parquet|events-[0-9a-f]{16}\.arrow")


class RunFolder:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.model, self.checkpoints, self.cache = place / "model", place / "checkpoints", place / "cache"
        self.job, self.record, self.result = place / "job.yaml", place / "run.json", place / "result.json"
        self.metrics, self.tensorboard = place / "metrics.jsonl", place / "tensorboard"
        self.ray_log, self.report = place / "ray.log", place / "report.html"
        self.start = self.checkpoints / "start"  # the model that the run began with, for as long as it is the best
        self.base = place / "base"  # the trained models that an adapter or DPO's rewards depend on

    @property
    def final(self) -> "RunFolder":
        """Of the second run, which learns the held-out rows too."""
        return RunFolder(self.place / "final")

    def __str__(self) -> str:
        return str(self.place)

    @contextmanager
    def claimed(self, check: Callable[[], None] | None = None) -> Iterator[None]:
        """Hold the folder for one run. If the run is refused, no new folder is left behind."""
        refuse_file_as_folder(self.place, "output_dir")
        with ExitStack() as stack:
            created, place = [], self.place
            while place.is_local and not place.exists():
                created.append(place)
                place = place.parent
            for folder in [*reversed(created), self.cache]:
                stack.callback(_remove_if_empty, folder)
            try:
                self.place.make_folder()
            except OSError as error:
                raise InputError(f"Cannot create {self}: {error.strerror}. Choose another output_dir.") from None
            if self.place.is_local and not os.access(self.place.path, os.W_OK):
                raise InputError(f"Cannot write to {self}: permission denied. Choose another output_dir.")
            stack.enter_context(locked(self.place))
            (check or self._refuse_foreign_files)()
            yield

    def _refuse_foreign_files(self) -> None:
        has_our_job = self.job.exists() and self.job.read_bytes().startswith(b"format_version:")
        if self.run_id() or (has_our_job and (self.record.exists() or self.checkpoint_steps())):
            return
        for place in self.record, self.job, *self._outputs():
            if place.exists():
                raise InputError(
                    f"{self} already holds {quoted(place.name)}, which is not from a scarabs run and would be "
                    "replaced. Choose another output_dir."
                )

    def _outputs(self) -> list[Place]:
        return [self.result, self.model, self.checkpoints, self.metrics, self.tensorboard, self.ray_log]

    def checkpoint(self, step: int) -> Place:
        return self.checkpoints / f"step-{step}"

    def best(self, step: int) -> Place:
        """The folder that has the model of this step."""
        return self.start if step == 0 and self.start.exists() else self.checkpoint(step)

    def checkpoint_steps(self) -> list[int]:
        """Whole or not. A folder in which only a user's files are left is no checkpoint."""
        steps = []
        for place in self.checkpoints.children():
            if name := re.fullmatch(r"step-(\d+)", place.name):
                with suppress(FileNotFoundError):  # another process has just removed it
                    if (place / STATE_FILE).exists() or own_files(place):
                        steps.append(int(name[1]))
        return sorted(steps)

    def read_record(self) -> Record | None:
        """`None` if it is missing or damaged."""
        stored = read_record(self.record, FORMAT_VERSION) or {}
        stored.pop("format_version", None)
        with suppress(TypeError):
            return Record(**stored)
        return None

    def earlier_run(self) -> Record | None:
        """The record of the run in this folder, if it has saved anything that could be lost."""
        if not (self.checkpoint_steps() or (self.record.exists() and self.has_model())):
            return None
        if record := self.read_record():
            return record
        problem = "damaged" if self.record.exists() else "missing"
        raise InputError(f"{self.record} is {problem}. Restore it, or start again with overwrite=true.")

    def run_id(self) -> str | None:
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            record = self.record.read_json()
            return record["format_version"] and record["run_id"]
        return None

    def read_metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, without any that a kill cut short."""
        lines = []
        with suppress(FileNotFoundError):
            for text in self.metrics.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):
                    line = json.loads(text)
                    lines.append(line | {"step": int(line["step"])})
        return lines

    def finished_result(self) -> dict[str, Any] | None:
        return read_record(self.result, FORMAT_VERSION)

    def write_result(self, report: dict[str, Any]) -> None:
        write_record(self.result, report | {"format_version": FORMAT_VERSION})

    def clear(self) -> None:
        """Give up an earlier run. Its model stays until another is written, and the user's own files for good."""
        self.result.remove()
        # Newest first, so that an interrupted clearing leaves a run that can still continue.
        for step in reversed(self.checkpoint_steps()):
            self.remove_checkpoint(step)
        remove_model(self.start)
        self.metrics.remove()
        if self.may_write_report():
            self.report.remove()
        self.ray_log.remove()
        for place in self.tensorboard.children():
            if place.name.startswith("events.out.tfevents."):
                place.remove()

    def remove(self) -> None:
        """All that scarabs wrote for a run whose model lies elsewhere."""
        self.clear()
        self.tidy()
        self.keep_private_files(())
        remove_model(self.place / "origin")
        for place in (self.job, self.record):
            place.remove()
        for place in (self.checkpoints, self.tensorboard, self.cache, self.place):
            _remove_if_empty(place)

    def may_write_card(self) -> bool:
        """Earlier releases wrote neither a card nor a report, so a file of that name may be the user's."""
        card = self.model / CARD_FILE
        return not card.exists() or CARD_SIGNATURE.encode() in card.read_bytes()

    def may_write_report(self) -> bool:
        return not self.report.exists() or REPORT_SIGNATURE.encode() in self.report.read_bytes()[:500]

    def has_model(self) -> bool:
        return (self.model / PREPROCESSING_FILE).exists()

    def remove_checkpoint(self, step: int) -> None:
        remove_model(self.checkpoint(step))

    def tidy(self, cache_in_use: Place | None = None) -> None:
        """Remove what a killed run left half-written, and data that was prepared for an earlier job."""
        for place in (*self.place.children(), *self.checkpoints.children(), *self.model.children()):
            if is_partial(place.name):
                place.remove()
        for place in self.cache.children():
            if _CACHE_ENTRY.fullmatch(place.name) and not (cache_in_use and place.path == cache_in_use.path):
                place.remove()

    def keep_private_files(self, names: Collection[str]) -> None:
        """Remove the other files of choices and events, which lay beside a model that has been replaced."""
        for place in self.place.children():
            if _PRIVATE_FILE.fullmatch(place.name) and place.name not in names:
                place.remove()

    def write_job(self, job: Job, record: Record) -> None:
        write_record(self.record, {"format_version": FORMAT_VERSION, **asdict(record)})
        self.job.write_bytes(job_text(job).encode())

    def to_result(self, report: dict[str, Any]) -> Result:
        names = ("steps", "best_step", "resumed_from_step", "train_seconds", "examples_per_second")
        metrics: dict[str, Any] = {split: report[split] for split in ("valid", "test") if split in report}
        figures = {name: report[name] for name in names}
        figures |= {name: report[name] for name in ("skipped_rows", "baseline", "start") if name in report}
        return Result(str(self), str(self.model), metrics, **figures)


def _remove_if_empty(folder: Place) -> None:
    if folder.is_local:
        with suppress(OSError):
            os.rmdir(folder.path)
