"""What the user sees of a run: a bar on a terminal, and plain lines in a log."""

import math
import textwrap
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from rich import progress as bars

from scarabs.core.console import console, rich_table, say, warn
from scarabs.core.errors import counted, listed, quoted
from scarabs.core.signals import StopRequest
from scarabs.data.event_time import LOG_TASKS
from scarabs.training.plan import Outcome, Plan
from scarabs.training.run_folder import RunFolder

_SECONDS_BETWEEN_LINES = 15


def _metrics_text(metrics: dict[str, Any], names: Iterable[str]) -> str:
    def shown(value: float | None) -> str:
        if value is None:
            return "undefined"
        return f"{value:.3g}" if 0 < abs(value) < 0.01 else f"{value:.4f}"

    return ", ".join(f"{name} {shown(metrics[name])}" for name in names)


def show_data(plan: Plan, seconds: float | None) -> None:
    prepared, account = plan.prepared, plan.prepared.account
    header, *rows = prepared.findings.table
    console.print(rich_table(header, rows))
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in prepared.splits.items())
    say(f"Rows: {sizes} ({'from the cache' if seconds is None else f'prepared in {seconds:.1f} s'}).")
    if account.latest_by:
        then = " A second run then learns them too (train.refit)." if plan.job.train.refit else ""
        if plan.job.data.leave_one_out:
            say(f"Each user's last event by {quoted(account.latest_by)} is held out (data.leave_one_out).{then}")
        else:
            say(f"The latest rows by {quoted(account.latest_by)} are held out (data.split_by).{then}")
    elif plan.job.data.holds_out and plan.job.task in LOG_TASKS:
        say("Random rows are held out. If a column orders these rows in time, name it in data.split_by.")
    if account.rows["skipped"]:
        counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in account.rows.items())
        say(f"Rows of data.train: {counts}.")
    if account.columns["not_used"]:
        say(f"Columns not used: {listed(account.columns['not_used'])}.")
    for message in prepared.findings.notes:
        say(message)
    for message in prepared.findings.warnings:
        warn(message)


def show_summary(report: dict[str, Any], folder: RunFolder) -> None:
    unit = "tokens" if "tokens_per_second" in report else "examples"
    ending = " and stopped early" if report["stopped_early"] else ""
    say(
        f"Trained {report['steps']:,} steps{ending}: {report['train_seconds']:.1f} s at "
        f"{report[f'{unit}_per_second']:,.0f} {unit}/s."
    )
    for split in ("valid", "test"):
        if split in report:
            metrics = report[split]
            names = [name for name in metrics if name != "rows"]
            say(f"  {split:<5}  {_metrics_text(metrics, names[:2])} ({metrics['rows']:,} rows)", "bold")
            # NUL stands in for the spaces at which no line may break, so that a metric stays with its value.
            others = _metrics_text(metrics, names[2:]).replace(" ", "\0").replace(",\0", ", ")
            for line in textwrap.wrap(others, 100):
                say(" " * 9 + line.replace("\0", " "))
    for rival in ("baseline", "start"):
        if rival in report:
            names = [name for name in report["valid"] if name in report[rival] and name != "rows"]
            say(f"  {rival:<5}  {_metrics_text(report[rival], names[:2])}")
    if "index" in report:
        say(f"  index  {_metrics_text(report['index'], ['recall'])} against the exact search")
    if "refit" in report and report["refit"]["steps"]:
        say(f"  model  {folder.model} (trained again on all {report['refit']['rows']:,} rows)")
    else:
        say(f"  model  {folder.model} (from step {report['best_step']:,})")
    if folder.report.exists():
        say(f"  report {folder.report}")
    for remark in report.get("remarks", ()):
        warn(remark)


class Display:
    """Takes the events of a run. In a run without Ray it is also the worker's channel."""

    def __init__(self, stop: StopRequest, has_bar: bool = True) -> None:
        self.stop, self._has_bar = stop, has_bar and console.is_terminal
        columns = bars.BarColumn(), bars.TextColumn("{task.description}", markup=False)
        self._bar = bars.Progress(
            *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
        )
        self._line = self._bar.add_task("")
        self._told_of_stop = self._told_of_undefined = False
        self._outcome: Outcome | None = None

    def send(self, event: str, **details: Any) -> None:
        getattr(self, f"_{event}")(**details)

    def stop_requested(self) -> bool:
        is_requested = self.stop.signal_number is not None
        if is_requested and not self._told_of_stop:
            self._told_of_stop = True
            say("Saving a checkpoint before stopping. Interrupt again to stop at once.")
        return is_requested

    def close(self) -> None:
        self.stop.can_wait = False
        if self._has_bar:
            self._bar.stop()

    def take_outcome(self) -> Outcome | None:
        """Of the run that has just ended. Another may follow."""
        outcome, self._outcome = self._outcome, None
        self.close()
        return outcome

    def _finished(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def _started(self, plan: Plan, step: int, workers: int, device: str, threads: int) -> None:
        job, self._total = plan.job, plan.total_steps
        if self.stop.can_wait:
            say("Workers were lost or added, so Ray Train has started them again.")
        self._may_stop_early, self._metric = bool(job.train.early_stopping and not plan.replay), str(job.train.metric)
        where = counted(workers, "GPU")
        if device == "cpu":
            where = f"{counted(workers, 'worker')} with {counted(threads, 'thread')}"
        say(
            f"Training {job.model.name or job.task}{' again, with the held-out rows,' if plan.replay else ''} "
            f"on {where}, in {job.train.precision}: "
            f"{'up to ' if self._may_stop_early else ''}"
            f"{self._total:,} steps of {plan.order.batch_size:,} examples, {plan.order.steps_per_epoch:,} an epoch."
        )
        if step:
            say(f"Continuing from step {step:,}.")
        self._first_step, self._started_at = step, time.monotonic()
        self._shown_at = self._started_at
        self._bar.update(self._line, total=self._total, completed=step)
        if self._has_bar:
            self._bar.start()
        self.stop.can_wait = True

    def _stepped(self, step: int, shown: tuple[str, float], rate: float) -> None:
        now = time.monotonic()
        left = (now - self._started_at) / max(step - self._first_step, 1) * max(self._total - step, 0)
        parts = [f"step {step:,}/{self._total:,}"]
        if not math.isnan(shown[1]):
            parts.append(f"{shown[0]} {shown[1]:.4f}")
        parts.append(f"{rate:,.0f} examples/s")
        parts.append(f"{'at most ' if self._may_stop_early else ''}{timedelta(seconds=round(left))} left")
        self._bar.update(self._line, completed=step, description="  ".join(parts))
        if not self._has_bar and now - self._shown_at >= _SECONDS_BETWEEN_LINES:
            self._shown_at = now
            say("  ".join(parts))

    def _validated(self, step: int, epoch: float, metrics: dict[str, Any], is_best: bool) -> None:
        names = dict.fromkeys([*[name for name in metrics if name != "rows"][:2], self._metric])
        mark = " (best)" if is_best else ""
        say(f"epoch {round(epoch, 2):g}, step {step:,}: valid {_metrics_text(metrics, names)}{mark}")
        if metrics[self._metric] is None and not self._told_of_undefined:
            self._told_of_undefined = True
            warn(
                f"The validation rows leave {self._metric} undefined, as when they hold only one class, so the best "
                "model is chosen by the metrics that remain."
            )

    def _noted(self, message: str) -> None:
        say(message)

    def _warned(self, message: str) -> None:
        warn(message)
