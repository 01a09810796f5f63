"""What the driver hands to each worker, and the defaults that every task shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.order import WINDOW_ROWS, Order
from scarabs.training.preparation.ineffective_keys import is_written_out
from scarabs.training.preparation.origin import Origin
from scarabs.training.preparation.prepare import Prepared
from scarabs.training.preparation.sample import Sample
from scarabs.training.run_folder import RunFolder
from scarabs.training.run_record import Record, defining_keys
from scarabs.training.tasks.abilities import can_calibrate
from scarabs.training.tasks.task import Task

# Without a stated length, early stopping ends a run, and this only bounds it.
MOST_EPOCHS = 100
EPOCHS_WITHOUT_VALIDATION = 10
# Left unset, these depend on keys that may change. A continued run keeps what it had.
_INHERITED = ("early_stopping", "plateau_patience", "schedule")


class Channel(Protocol):
    """A worker's line to the process that the user is watching."""

    def send(self, event: str, **details: Any) -> None: ...

    def stop_requested(self) -> bool: ...


@dataclass(frozen=True)
class Replay:
    """What a validated run found out, for a second one that learns the held-out rows too and so cannot validate."""

    steps: int  # as many epochs as the best model had
    schedule_steps: int  # where a decaying schedule ends
    plateau_steps: Sequence[int]  # after which the learning rate is cut
    calibration: Any  # of the best model
    model: Place  # where the result is delivered
    thresholds: Any = None  # of the best model


@dataclass(frozen=True)
class Plan:
    job: Job
    prepared: Prepared
    folder: RunFolder
    identity: dict[str, str]  # digests of the data, the preprocessing and the earlier model
    origin: Place | None  # the trained model to start from
    run_id: str  # a new one replaces the run in the folder
    window_rows: int = WINDOW_ROWS
    is_trial: bool = False  # until it has won, a trial is neither refitted nor scored on the test rows
    began: Record = field(default_factory=lambda: Record("", {}, {}, 0))
    continues: bool = False
    sample: Sample | None = None  # for the proof of the saved model
    inputs: Sequence[str] = ()  # a digest of each input file's path
    replay: Replay | None = None

    @property
    def order(self) -> Order:
        return Order(
            len(self.prepared.splits["train"]), self.job.train.batch_size or 1, self.job.seed, self.window_rows
        )

    @property
    def total_steps(self) -> int:
        train = self.job.train
        if self.replay:
            return self.replay.steps
        return (train.epochs or 1) * self.order.steps_per_epoch if train.max_steps is None else train.max_steps

    @property
    def awaits_refit(self) -> bool:
        return bool(self.job.train.refit) and not self.is_trial and not self.replay

    @property
    def scores_test(self) -> bool:
        """Only the model that is delivered sees the test rows."""
        return "test" in self.prepared.splits and not self.is_trial and not self.awaits_refit

    def with_precision(self, precision: str) -> "Plan":
        return replace(self, job=self.job.updated(train={"precision": precision}))

    def record(self, is_finished: bool = False) -> None:
        record = replace(self.began, job=defining_keys(self.job), content=self.identity, total_steps=self.total_steps)
        if is_finished:
            record = replace(record, overwrites_with=None, keeps_older_model=False)
        self.folder.write_job(self.job, record)


@dataclass(frozen=True)
class Outcome:
    """What the first worker hands back."""

    report: dict[str, Any]  # most of result.json
    precision: str  # which only a worker can choose
    sample: dict[str, list[float]]  # what the best model made of the proof's rows, before it was saved
    is_exact: bool  # whether that was in single precision
    is_sharded: bool  # whether no GPU held the whole model
    plateau_steps: list[int]
    calibration: Any
    thresholds: Any = None


def check_validation_is_there(job: Job) -> None:
    if job.data.valid is None and not job.data.holds_out:
        key = "early_stopping" if job.train.early_stopping else "schedule" if job.train.schedule == "plateau" else None
        if key:
            raise InputError(f"train.{key} follows the validation metric, and data.valid_fraction is 0. Change one.")
    if job.train.refit and not job.data.holds_out and not is_written_out(job):
        raise InputError("train.refit has no effect: no rows of data.train are held out. Remove it.")


def with_loop_defaults(
    job: Job, prepared: Prepared, task: Task, origin: Origin | None, earlier: dict[str, Any], inherits: bool = True
) -> Job:
    """`earlier` holds the settings of the run that this one continues."""
    calibrates = "valid" in prepared.splits and can_calibrate(task.objective)
    if is_written_out(job):  # a run's job.yaml, with overrides that may leave these two nothing to do
        idle = {
            "refit": not job.data.holds_out,
            "calibrate": not calibrates,
        }
        job = job.updated(train={key: None for key, is_idle in idle.items() if is_idle and getattr(job.train, key)})
    if job.train.refit and task.encoder.reads != "tables":
        raise InputError(f"train.refit has no use in the task {job.task}. Remove it.")
    train, has_validation = job.train, "valid" in prepared.splits
    if train.calibrate and not calibrates:
        raise InputError(
            "train.calibrate has no effect: it needs a table's binary label and validation rows. Remove it."
        )
    has_length = train.epochs is not None or train.max_steps is not None
    steps_per_epoch = math.ceil(len(prepared.splits["train"]) / (train.batch_size or 1))
    # Frequent evaluations are noisy, so patience grows with them.
    patience = min(math.ceil(steps_per_epoch / train.eval_every), 5) if isinstance(train.eval_every, int) else 1
    defaults = {
        "epochs": None if has_length else MOST_EPOCHS if has_validation else EPOCHS_WITHOUT_VALIDATION,
        "early_stopping": 3 * patience if has_validation and not has_length else 0,
        "schedule": "plateau" if has_validation else "constant",
        "plateau_patience": patience,
        "eval_every": "epoch",
        "log_every": 50,
        "metric": next(iter(task.objective.metric_signs)),
        "refit": True if prepared.account.latest_by and task.encoder.reads == "tables" else None,
        "calibrate": True if calibrates else None,
        "betas": {"adamw": (0.9, 0.999), "lion": (0.9, 0.99), "muon": (0.9, 0.95)}.get(train.optimizer),
        "weight_decay": 0.0,
        "warmup_steps": 0,
        **task.model_source.loop_defaults(job, len(prepared.splits["train"]), origin),
        **{key: earlier[f"train.{key}"] for key in _INHERITED if f"train.{key}" in earlier and inherits},
    }
    if "train.precision" in earlier:  # only a worker can choose it
        defaults["precision"] = earlier["train.precision"]
    return job.updated(train=train.unset_among(defaults), data={"split_by": _resolved_split_by(job, prepared)})


def _resolved_split_by(job: Job, prepared: Prepared) -> str | bool | None:
    """A stated column may have no gaps, so one that has is left to be found again."""
    account = prepared.account
    if not job.data.holds_out or account.has_untimed_rows or job.data.leave_one_out:
        return job.data.split_by
    return account.latest_by or False
