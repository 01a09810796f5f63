"""The second part of a task: where its model comes from. It builds, loads and continues one to suit the encoder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.splits import Share
from scarabs.training.tasks.encoder import Findings

if TYPE_CHECKING:
    from scarabs.training.preparation.origin import Origin

Reasons = Iterator[tuple[str, str]]  # a dotted key, and why it has no effect


class ModelSource(ABC):
    encoder: Any  # `Task` sets it
    key_groups: Collection[str] = ()  # see `Key.used_by`
    needs_code: Sequence[str] = ()  # the names of the user's own task and model

    # Checking and fitting

    def check_job(self, job: Job) -> None:
        """As `Encoder.check_job`."""
        return

    def check_input(self, job: Job, origin: Origin | None) -> None:
        """Refuse a model that the job cannot train, before Ray starts."""
        return

    def ineffective_keys(self, job: Job, origin: Origin | None, filled: Job | None) -> Reasons:
        """Called before the data is prepared, and again with the job whose defaults are `filled`."""
        yield from ()

    def cache_settings(self, job: Job) -> Any:
        """What decides the encoded rows beside `data`, as JSON values."""
        return None

    def fit(self, job: Job, shares: Sequence[Share], findings: Findings) -> Job:
        """Settle which model the job starts from, before the encoder is fitted to it."""
        return job

    def fill_defaults(self, job: Job, examples: int, origin: Origin | None, defaults: Mapping[str, Any]) -> Job:
        """Of the sections `model` and `train`. `defaults` has the objective's for `train`."""
        return job.updated(train=job.train.unset_among(defaults))

    def default_optimizer(self, job: Job, examples: int, origin: Origin | None) -> str:
        return "adamw"

    def loop_defaults(self, job: Job, examples: int, origin: Origin | None) -> Mapping[str, Any]:
        """Where the model needs another length, schedule or stopping than the loop would choose."""
        return {}

    # The model that a run starts from

    def needs_start(self, job: Job) -> bool:
        """Whether the trained model needs the one that it started from, as an adapter does."""
        return False

    def start_identity(self, job: Job) -> dict[str, str]:
        """Digests of a first model that is no `Origin`, which must stay the same when the run continues."""
        return {}

    def keep_start(self, job: Job, identity: Mapping[str, str]) -> None:
        """Put into the run's folder any model that the trained one will need. `identity` has the `start_identity`."""
        return

    def starts_trained(self, job: Job) -> bool:
        """Whether the job's first model can do this task already, so that training has to beat it."""
        return job.starts_from_folder

    # Models

    @abstractmethod
    def new_model(self, job: Job, adjust: Callable[[Any, Job], None]) -> Any:
        """`adjust` makes the objective's changes to it, before any adapter is added."""

    @abstractmethod
    def load_model(self, folder: Path) -> Any:
        """For scoring."""

    def store_as_in_run(self, job: Job) -> None:
        """Have `load_model` hold frozen weights as the job's run did, so that its proof needs no more memory."""
        return

    def continue_model(self, job: Job, folder: Path) -> Any:
        """A checkpoint of this job's own run, to be trained further."""
        return self.load_model(folder)

    def unfreeze_trained(self, model: Any, job: Job, checkpoint: Place) -> None:
        """After `continue_model`: let the model go on training weights that a new run would freeze."""
        return

    def loads_in_shards(self, job: Job, continues: bool) -> bool:
        """Whether `continue_model`, or else `new_model`, works where each worker gets only a part of every weight."""
        return False

    def configure(self, model: Any, job: Job | None) -> None:
        """Called once a model can run, by all workers together. There is a `job` if it is to be trained."""
        return

    def take_options(self, options: dict[str, Any]) -> None:
        """As `Encoder.take_options`."""
        return

    # Storing

    def describe(self) -> dict[str, Any]:
        """Its entries in preprocessing.json."""
        return {}

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        return
