"""What the driver hands to each worker, and the defaults that every task shares."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from scarabs.data.order import WINDOW_ROWS, Order
from scarabs.errors import InputError
from scarabs.job import Job
from scarabs.run_folder import RunFolder
from scarabs.storage import Place
from scarabs.tasks.preparation import Prepared

# Without a stated length, early stopping ends a run, and this only bounds it.
MOST_EPOCHS = 100
EPOCHS_WITHOUT_VALIDATION = 10
# Left unset, these depend on the machine or on keys that may change. A continued run keeps what it had.
_INHERITED = ("precision", "early_stopping", "plateau_patience", "schedule")


class Channel(Protocol):
    """A worker's line to the process that the user is watching."""

    def send(self, event: str, **details: Any) -> None: ...

    def stop_requested(self) -> bool: ...


@dataclass(frozen=True)
class Plan:
    job: Job
    prepared: Prepared
    folder: RunFolder
    identity: dict[str, str]  # digests of the data, the preprocessing and the earlier model
    origin: Place | None  # the trained model to start from
    run_id: str  # a new one replaces the run in the folder
    window_rows: int = WINDOW_ROWS
    scores_test: bool = True  # a trial does not, until it has won

    @property
    def order(self) -> Order:
        return Order(
            len(self.prepared.splits["train"]), self.job.train.batch_size or 1, self.job.seed, self.window_rows
        )

    @property
    def total_steps(self) -> int:
        train = self.job.train
        return (train.epochs or 1) * self.order.steps_per_epoch if train.max_steps is None else train.max_steps

    def record(self) -> None:
        self.folder.write_job(self.job, self.identity, self.total_steps, self.run_id)


def check_validation_is_there(job: Job) -> None:
    if job.data.valid is None and not job.data.holds_out:
        key = "early_stopping" if job.train.early_stopping else "schedule" if job.train.schedule == "plateau" else None
        if key:
            raise InputError(f"train.{key} follows the validation metric, and data.valid_fraction is 0. Change one.")


def with_loop_defaults(job: Job, prepared: Prepared, headline: str, earlier: dict[str, Any]) -> Job:
    """`earlier` holds the settings of the run that this one continues."""
    train, has_validation = job.train, "valid" in prepared.splits
    has_length = train.epochs is not None or train.max_steps is not None
    steps_per_epoch = math.ceil(len(prepared.splits["train"]) / (train.batch_size or 1))
    # Frequent evaluations are noisy, so patience grows with them.
    patience = 1 if train.eval_every == "epoch" else min(math.ceil(steps_per_epoch / train.eval_every), 5)
    defaults = {
        "epochs": None if has_length else MOST_EPOCHS if has_validation else EPOCHS_WITHOUT_VALIDATION,
        "early_stopping": 3 * patience if has_validation and not has_length else 0,
        "schedule": "plateau" if has_validation else "constant",
        "plateau_patience": patience,
        "metric": headline,
        "betas": {"adamw": (0.9, 0.999), "lion": (0.9, 0.99)}.get(train.optimizer),
        "warmup_steps": 0,
        **{key: earlier[f"train.{key}"] for key in _INHERITED if f"train.{key}" in earlier},
    }
    return job.updated(train=train.unset_among(defaults))
