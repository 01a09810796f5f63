"""A sweep's folder, and the record of its trials. It continues from this alone, never from Tune's pickles."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import pyarrow as pa

import scarabs
from scarabs.core import checksums
from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.core.job_file import job_text, parse_job_text
from scarabs.core.location import with_locations
from scarabs.core.lock import InUse, locked
from scarabs.core.settings.base import flatten, keys_of
from scarabs.core.storage import Place
from scarabs.inference.output import write_delimited
from scarabs.inference.schema import as_json
from scarabs.pretrained.kept import keep_start_of, remove_unused
from scarabs.training.model_folder import facts_of, publish_model
from scarabs.training.run_folder import CARD_FILE, RunFolder

FORMAT_VERSION = 2


@dataclass
class Trial:
    number: int
    settings: dict[str, Any]
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    history: list[dict[str, Any]] = field(default_factory=list)  # each validation's step and metrics
    seconds: float = 0.0
    error: str | None = None
    is_bad_input: bool = False
    is_mishap: bool = False  # it keeps its checkpoints, and runs again when the sweep continues

    def finish(self, report: dict[str, Any]) -> None:
        """The report has validations that the driver missed, having been killed or having stopped the trial."""
        lines = {report["best_step"]: report["valid"]} | {line["step"]: line for line in self.history}
        lines.setdefault(report["steps"], {})
        self.status, self.history = "finished", [{"step": step, **lines[step]} for step in sorted(lines)]


class Ledger:
    def __init__(self, place: Place) -> None:
        self.place, self.run = place, RunFolder(place)
        self.file, self.table = place / "sweep.json", place / "trials.csv"
        self.trials, self.search, self.seconds = list[Trial](), dict[str, Any](), 0.0
        self.metric, self.sign = "", 1
        self.release: str | None = scarabs.__version__  # that began the sweep. 0.2.0 did not note it

    def folder_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.place / "trials" / f"{trial.number:03d}")

    def refuse_foreign_files(self) -> None:
        run = self.run
        own = run.record, run.job, run.result, run.model, run.metrics, self.table, self.file, self.place / "trials"
        is_ours = bool(self.folder_of(Trial(0, {})).run_id())
        with suppress(FileNotFoundError, ValueError, TypeError):
            is_ours = is_ours or {"format_version", "search", "trials"} <= set(self.file.read_json())
        if not is_ours and (found := next((place for place in own if place.exists()), None)):
            raise InputError(
                f"{self.place} holds {quoted(found.name)}, which is not from a sweep. Choose another output_dir."
            )

    def open(
        self,
        search: dict[str, Any],
        metric: str,
        sign: int,
        overwrite: bool,
        refuse_other_rows: Callable[[Trial], None] = lambda trial: None,
    ) -> None:
        """`search` holds all that must stay the same when the sweep continues."""
        self.search, self.metric, self.sign = flatten(search), metric, sign
        if overwrite:
            self.withdraw_winner()
            (self.place / "trials").remove()
        elif self.file.exists():
            self._continue(refuse_other_rows)
        self.save()

    def _continue(self, refuse_other_rows: Callable[[Trial], None]) -> None:
        earlier = checksums.read_record(self.file, FORMAT_VERSION) or {}
        try:
            trials, before = [Trial(**trial) for trial in earlier["trials"]], with_locations(earlier["search"])
        except (KeyError, TypeError):
            raise InputError(f"{self.file} is damaged. Restore it, or start again with overwrite=true.") from None
        if earlier.get("release") != scarabs.__version__:  # its digests of the data are of another encoding
            before = {key: value for key, value in before.items() if not key.startswith("the data.")}
            kept = [trial for trial in trials if self.folder_of(trial).checkpoint_steps()]
            if kept and not self._changed(before):
                refuse_other_rows(kept[0])
        changed = self._changed(before)
        is_worthless = not any(trial.history or self.folder_of(trial).checkpoint_steps() for trial in trials)
        if is_worthless and (changed or all(trial.status == "failed" for trial in trials)):
            (self.place / "trials").remove()  # the cause may have been mended
            return
        if changed:
            raise InputError(
                f"{self.place} holds a different sweep: {changed} has changed. Choose another output_dir, or pass "
                "overwrite=true to replace it."
            )
        for trial in trials:
            if trial.is_mishap:
                trial.status, trial.error, trial.is_mishap = "running", None, False
        self.trials, self.seconds, self.search = trials, earlier["seconds"], before | self.search
        self.release = earlier.get("release")

    def _changed(self, before: dict[str, Any]) -> str | None:
        """A setting that one release lacks says nothing, and nor does data that one command did not prepare."""
        settings = {f"job.{key}" for key in keys_of(Job)}
        for key in sorted({*before, *self.search}):
            is_data = key.startswith("the data.")
            is_compared = key in before.keys() & self.search.keys() or not (is_data or key in settings)
            if is_compared and before.get(key) != self.search.get(key):
                return "the data" if is_data else key.removeprefix("job.")
        return None

    def add(self, settings: dict[str, Any]) -> Trial:
        self.trials.append(trial := Trial(len(self.trials), settings))
        self.save()
        return trial

    def is_late(self, minutes: float | None) -> bool:
        return bool(minutes and self.trials and self.seconds > 60 * minutes)

    def score(self, trial: Trial) -> float | None:
        """Its best so far."""
        scores = [line[self.metric] for line in trial.history if line.get(self.metric) is not None]
        return max(scores, key=lambda score: self.sign * score, default=None)

    def ranked(self) -> list[Trial]:
        """Those with a score, best first. One that ran to its end comes before any that did not."""
        scored = [trial for trial in self.trials if trial.status != "failed" and self.score(trial) is not None]
        return sorted(scored, key=lambda trial: (trial.status != "finished", -self.sign * (self.score(trial) or 0)))

    def rows(self) -> list[dict[str, Any]]:
        keys = dict.fromkeys(key for trial in self.trials for key in trial.settings)
        return [
            {
                "trial": trial.number,
                "status": trial.status,
                self.metric: self.score(trial),
                **{key: trial.settings.get(key) for key in keys},
                "steps": trial.history[-1]["step"] if trial.history else 0,
                "seconds": round(trial.seconds, 1),
                "error": trial.error,
            }
            for trial in self.trials
        ]

    def save(self) -> None:
        trials = list(map(asdict, self.trials))
        record = {"release": self.release, "search": self.search, "seconds": self.seconds, "trials": trials}
        checksums.write_record(self.file, {"format_version": FORMAT_VERSION, **record})

    def write_table(self) -> None:
        if rows := self.rows():
            cells = {
                key: [row[key] if isinstance(row[key], str | None) else as_json(row[key]) for row in rows]
                for key in rows[0]
            }
            table = pa.table({key: pa.array(column, pa.string()) for key, column in cells.items()})
            with self.table.writing() as file:
                write_delimited([table], file, ",")

    def clean_up(self, trials: list[Trial]) -> list[Trial]:
        """Remove the weights of those that have lost. Returns the rest: the leader, and any that still write."""
        kept = []
        for trial in trials:
            folder = self.folder_of(trial)
            try:
                with locked(folder.place):
                    if trial.status == "stopped" and (report := folder.finished_result()):  # it got there first
                        trial.finish(report)
                        self.save()
                    if trial.is_mishap or [trial] == self.ranked()[:1]:
                        kept.append(trial)
                        continue
                    folder.checkpoints.remove()
                    folder.model.remove()
                    folder.keep_private_files(())
                    remove_unused(folder)
            except InUse:
                kept.append(trial)
            except FileNotFoundError:
                continue
        return kept

    def publish(self, winner: Trial, report: dict[str, Any]) -> None:
        run, folder = self.run, self.folder_of(winner)
        report = report | {"best_trial": winner.number, "settings": winner.settings}
        published = (run.finished_result() or {}) | {"format_version": report["format_version"]}
        if published != report or not run.has_model() or checksums.damaged_file(run.model):
            self.withdraw_winner()
            keep_start_of(folder.model, run.place)
            publish_model(folder.model, run.model)
            remove_unused(run)
            run.keep_private_files(facts_of(run.model).get("beside", ()))
            if (folder.model / CARD_FILE).exists() and run.may_write_card():
                (folder.model / CARD_FILE).copy_to(run.model / CARD_FILE)
            folder.metrics.copy_to(run.metrics)
            job = Job(**parse_job_text(folder.job.read_bytes(), folder.job))
            run.job.write_bytes(job_text(job.updated(output_dir=str(self.place / f"again-{winner.number}"))).encode())
            run.write_result(report)
        self.write_table()

    def withdraw_winner(self) -> None:
        """Its model stays until another is written."""
        for place in (self.run.result, self.run.job, self.run.metrics, self.table):
            place.remove()
        if self.run.may_write_report():
            self.run.report.remove()
