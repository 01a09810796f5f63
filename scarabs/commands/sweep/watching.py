"""Following a sweep on the driver: the ledger, the table of trials, and when to stop."""

import time
from typing import Any

import ray
from ray import tune
from rich.live import Live
from rich.table import Table

from scarabs.commands.sweep.ledger import Ledger, Trial
from scarabs.commands.sweep.search import NotPickled, Proposer
from scarabs.core.console import console, rich_table, say
from scarabs.core.signals import StopRequest
from scarabs.inference.schema import briefly

_ROWS_SHOWN = 20


def table_of(ledger: Ledger) -> Table:
    """The running trials, and then the best."""
    rows, places = ledger.rows(), {trial.number: place for place, trial in enumerate(ledger.ranked())}
    rows.sort(key=lambda row: (row["status"] != "running", places.get(row["trial"], len(rows))))
    keys = [key for row in rows[:1] for key in row if key != "error"]
    return rich_table(
        [key.removeprefix("model.config.").removeprefix("train.") for key in keys],
        [[briefly(row[key]) for key in keys] for row in rows[:_ROWS_SHOWN]],
    )


class Watch(NotPickled, tune.Callback):
    def __init__(self, proposer: Proposer, stop: StopRequest, minutes: float | None, switch: Any) -> None:
        self.proposer, self.ledger, self.request, self.switch = proposer, proposer.ledger, stop, switch
        self.began, self.minutes = time.monotonic() - self.ledger.seconds, minutes
        self.ended: list[Trial] = []
        self.is_stopping = self.is_over = False
        self.live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        """A time limit waits for one score, without which there would be no model."""
        self.ledger.seconds = time.monotonic() - self.began
        is_late = self.ledger.is_late(self.minutes) and bool(self.ledger.ranked())
        if (is_late or self.request.signal_number is not None) and not self.is_stopping:
            self.is_stopping = self.proposer.is_closed = True
            say("Stopping the trials at their next step." if is_late else "Saving the trials before stopping.")
            ray.get(self.switch.collect.remote(True))
        # Tune would give a trial only ten seconds to save, so each is left to end by itself.
        self.is_over = self.is_stopping and not any(trial.status == trial.RUNNING for trial in trials)

    def _note(self) -> None:
        self.ledger.save()
        if console.is_terminal:
            self.live.update(table_of(self.ledger), refresh=True)

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._note()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        own = self.proposer.trials[trial.trial_id]
        own.seconds += result.get("seconds", 0)
        if "line" in result and result["line"]["step"] > (own.history[-1]["step"] if own.history else -1):
            own.history.append(result["line"])
        self._note()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        own, result = self.proposer.trials[trial.trial_id], trial.last_result
        if own.status != "running" or (self.is_stopping and not ("report" in result or "error" in result)):
            return
        own.error, own.is_bad_input = result.get("error"), result.get("is_bad_input", False)
        own.is_mishap = result.get("is_mishap", False)
        if "report" in result:
            own.finish(result["report"])
        self._end(own, "failed" if own.error else "finished" if "report" in result else "stopped")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        own = self.proposer.trials[trial.trial_id]
        if own.status == "running":
            own.error = (
                f"Its process was lost, as when memory runs out: {str(trial.get_error()).strip().splitlines()[-1]}"
            )
            own.is_mishap = True
            self._end(own, "failed")

    def _end(self, own: Trial, status: Any) -> None:
        own.status = status
        self._note()  # first, so that no trial counts as running once its checkpoints are gone
        self.ended = self.ledger.clean_up([*self.ended, own])
        self.ledger.write_table()
        settings = ", ".join(f"{key}={briefly(value)}" for key, value in own.settings.items())
        outcome = own.error or f"{self.ledger.metric} {briefly(self.ledger.score(own))}"
        say(f"Trial {own.number} {own.status} ({settings}): {outcome}")


class SweepStopper(NotPickled, tune.Stopper):
    def __init__(self, watch: Watch) -> None:
        self.watch = watch

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.watch.is_over
