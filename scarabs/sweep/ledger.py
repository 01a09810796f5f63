"""A sweep's folder, and the record of its trials. It continues from this alone, never from Tune's pickles."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import pyarrow as pa

from scarabs.errors import InputError, check_version, quoted
from scarabs.inference.output import write_delimited
from scarabs.inference.schema import as_json
from scarabs.job import Job
from scarabs.job_file import job_text, parse_job_text
from scarabs.lock import InUse, locked
from scarabs.run_folder import CARD_FILE, PREPROCESSING_FILE, RunFolder
from scarabs.settings.base import flatten, keys_of
from scarabs.storage import Place

FORMAT_VERSION = 1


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

    def open(self, search: dict[str, Any], metric: str, sign: int, overwrite: bool) -> None:
        """`search` holds all that must stay the same when the sweep continues."""
        self.search, self.metric, self.sign = flatten(search), metric, sign
        if overwrite:
            self.withdraw_winner()
            (self.place / "trials").remove()
        elif self.file.exists():
            self._continue()
        self.save()

    def _continue(self) -> None:
        try:
            earlier = self.file.read_json()
            check_version(earlier["format_version"], FORMAT_VERSION, self.file)
            trials, before = [Trial(**trial) for trial in earlier["trials"]], earlier["search"]
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.file} is damaged. Restore it, or start again with overwrite=true.") from None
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
        self.file.write_json(
            {"format_version": FORMAT_VERSION, "search": self.search, "seconds": self.seconds, "trials": trials}
        )

    def write_table(self) -> None:
        if rows := self.rows():
            cells = {
                key: [row[key] if isinstance(row[key], str | None) else as_json(row[key]) for row in rows]
                for key in rows[0]
            }
            with self.table.writing() as file:
                write_delimited(
                    iter([pa.table({key: pa.array(column, pa.string()) for key, column in cells.items()})]), file, ","
                )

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
            except InUse:
                kept.append(trial)
            except FileNotFoundError:
                continue
        return kept

    def publish(self, winner: Trial, report: dict[str, Any]) -> None:
        run, folder = self.run, self.folder_of(winner)
        report = report | {"best_trial": winner.number, "settings": winner.settings}
        if run.finished_result() != report:
            self.withdraw_winner()
            for name in sorted(folder.model.sizes(), key=lambda name: name == PREPROCESSING_FILE):
                if name != CARD_FILE or run.may_write_card():
                    (folder.model / name).copy_to(run.model / name)
            folder.metrics.copy_to(run.metrics)
            job = Job(**parse_job_text(folder.job.read_bytes(), folder.job))
            run.job.write_bytes(job_text(job.updated(output_dir=str(self.place / f"again-{winner.number}"))).encode())
            run.result.write_json(report)
        self.write_table()

    def withdraw_winner(self) -> None:
        for place in (self.run.result, self.run.job, self.run.metrics, self.table):
            place.remove()
        self.run.clear_model()
        if self.run.may_write_report():
            self.run.report.remove()
