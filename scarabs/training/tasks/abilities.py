"""What only some tasks can do. A part has an ability if it has its methods, and inherits nothing from here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np
    import pyarrow as pa
    from torch import Tensor

    from scarabs.core.job import Job
    from scarabs.core.storage import Place
    from scarabs.data.cache import Part, Split
    from scarabs.data.loader import Examples
    from scarabs.data.source import Source
    from scarabs.data.splits import Mapper, Share
    from scarabs.models.growing import RowOrigins
    from scarabs.training.engines.engine import Engine
    from scarabs.training.plan import Channel, Plan
    from scarabs.training.tasks.encoder import Findings
    from scarabs.training.tasks.objective import Batch
    from scarabs.training.tasks.task import Task
    from scarabs.training.world import World

    # From a model, what it made of the validation rows and any calibration of an earlier run to build on: the same
    # observations once the model is calibrated, and its calibration as JSON values.
    Calibrator = Callable[[Any, dict[str, np.ndarray], Any], tuple[dict[str, np.ndarray], Any]]


# Of encoders


@runtime_checkable
class Refits(Protocol):
    """A folder as `model.name` brings its preprocessing, as an `Origin`. The model source then `Inherits`."""

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        """Carry this copy of an earlier model's preprocessing over to a job's rows."""

    def adopt_validation(self, validated: Any) -> None:
        """Take over what the first run's encoder noted of its validation rows, which this one has learnt."""


@runtime_checkable
class EncodesByShare(Protocol):
    def by_share(self, shares: Sequence[Share], mapper: Mapper) -> Callable[[int], Any] | None:
        """From a share's number to an encoder with only what that share needs, where the whole is too large."""


@runtime_checkable
class WritesExamples(Protocol):
    """Its training examples are each made of many rows, as a user's sequence is. `encode` only counts those rows."""

    def write_examples(self, folder: Place, mapper: Mapper, findings: Findings) -> list[Part]: ...


@runtime_checkable
class KeepsPrivateFiles(Protocol):
    """Files that tell of single rows lie beside a model's folder, so that the folder can be shared."""

    def private_files(self) -> list[str]: ...

    def save_private_files(self, folder: Place) -> None: ...


@runtime_checkable
class LooksUp(Protocol):
    """Rows gain columns from side tables and past events, which `Encoder.events` keeps for prediction."""

    def open_lookups(self, job: Job, sources: Mapping[str, Sequence[Source]]) -> Job:
        """Tell the sources which columns they gain. If the job has an origin, this is the origin's encoder."""

    def look_up(
        self, job: Job, train: Sequence[Source], shares: Sequence[Share], folder: Place, mapper: Mapper, is_stored: bool
    ) -> tuple[Sequence[Share], Findings]:
        """Shares with those columns, and what to tell. A store is built in `folder`, unless its own `is_stored`."""

    def restore_events(self, described: Mapping[str, Any], folder: Place) -> None: ...


@runtime_checkable
class EncodesFewRows(Protocol):
    def encode_few(self, rows: Sequence[Mapping[str, Any]]) -> pa.Table | None:
        """A short cut for a few dicts to predict. `None` if anything is wrong with them."""


@runtime_checkable
class DecodesExamples(Protocol):
    def decode_example(self, example: pa.Table) -> list[tuple[str, bool]]:
        """An encoded example as runs of text, each with whether the loss is on it."""


@runtime_checkable
class ListsOwnRows(Protocol):
    def own_rows(self) -> pa.Table:
        """What `embed` reads when it is given no input."""


@runtime_checkable
class GradesAnswers(Protocol):
    """Its rows can ask for generated answers, where a reward or a metric needs them."""

    def optional_metrics(self) -> Collection[str]:
        """Those of the task that are computed only on request."""

    def ask_for_metrics(self, names: Sequence[str]) -> None:
        """For `evaluate`: these, which are optional ones or the user's, are to be computed too."""

    def rewards(self) -> Sequence[str]: ...


# Of model sources


@runtime_checkable
class Inherits(Protocol):
    def inherit_model(self, job: Job, earlier: Task, folder: Path) -> tuple[Any, RowOrigins]:
        """The model in `folder`, fitted to this task's encoder; and where the rows of its table come from."""


# Of objectives


@runtime_checkable
class PreparesRun(Protocol):
    """It needs something of the first model before any step, as DPO needs its reference's scores."""

    def prepare_run(self, plan: Plan, world: World, first_engine: Callable[[], Engine], channel: Channel) -> Plan:
        """The plan with splits whose examples have that. All workers call this together."""


@runtime_checkable
class StartsFromRows(Protocol):
    def start_from_rows(self, model: Any, job: Job, train: Split) -> None:
        """Fit some of a new model's first weights to the training rows. Every worker does the same."""


@runtime_checkable
class PreparesExamples(Protocol):
    """A step's examples depend on the model or on the whole batch, as answers that are sampled do."""

    def prepares_examples(self) -> bool: ...

    def prepare_examples(self, model: Any, examples: Examples, world: World) -> tuple[Examples, dict[str, float]]:
        """What this worker trains on in place of its share, and figures of the whole batch for the log.

        All workers call this together. The model is in evaluation mode, and no gradients are taken.
        """


@runtime_checkable
class PreparesBatches(Protocol):
    """It runs the model on a batch before the loss is taken, to count over all of its passes."""

    def prepares_batches(self) -> bool:
        """Whether it must, for the model that it was configured for."""

    def prepare_batches(
        self, model: Any, batches: Sequence[Batch], dummies: Sequence[bool], terms: int, world: World
    ) -> list[Batch]:
        """This worker's passes of a step, with what `loss` needs added. All workers call this together.

        No gradients are taken. `terms` is the number that the loop will divide the summed loss by.
        """


@runtime_checkable
class GroupsByLength(Protocol):
    """A batch is made of examples of similar lengths, so that little of it is padding."""

    def lengths(self, table: pa.Table) -> np.ndarray: ...


@runtime_checkable
class Calibrates(Protocol):
    def can_calibrate(self) -> bool: ...

    def calibrator(self, rest: Split | None, are_latest: bool) -> Calibrator:
        """`rest` has the training rows, if the validation rows were held out of them: at random, or the latest."""

    def set_calibration(self, model: Any, calibration: Any) -> None:
        """Gives each worker's model what the calibrator has found on the first."""

    def drop_calibration(self, model: Any) -> None:
        """Called before each step, since a calibration suits only the weights that it was fitted to."""


def can_calibrate(objective: Any) -> bool:
    return isinstance(objective, Calibrates) and objective.can_calibrate()


@runtime_checkable
class TrimsOutliers(Protocol):
    def trimmed_score(self, observed: dict[str, np.ndarray], metric: str) -> float | None:
        """The negated error without the worst rows, if `metric` is an error that a few rows can decide."""


@runtime_checkable
class ChoosesThresholds(Protocol):
    def choose_thresholds(
        self, model: Any, observed: dict[str, np.ndarray], earlier: Any
    ) -> tuple[dict[str, np.ndarray], Any]:
        """Gives the model those that suit the validation rows, or the `earlier` ones of a run that had not learnt them.

        Returns the observations under them, and themselves as JSON values.
        """

    def set_thresholds(self, model: Any, thresholds: Any) -> None:
        """Gives each worker's model those that were chosen on the first."""


@runtime_checkable
class Classifies(Protocol):
    """The report draws its predictions against the labels."""

    def positives(self) -> dict[str, Any]:
        """For each label with two classes, by the prefix of its columns: the one whose probability is given."""


@runtime_checkable
class Embeds(Protocol):
    def vector_task(self, side: str, has_input: bool) -> Task:
        """A task whose predictions are the vectors that `embed` writes."""


@runtime_checkable
class SearchesIndex(Protocol):
    def measure_index(self, model: Any, batch: Batch) -> dict[str, Any] | None:
        """For result.json: its `recall` against an exact search of these rows, and its `target`. `None` without one."""


@dataclass(frozen=True)
class Graph:
    inputs: Callable[[pa.Table], dict[str, Tensor]]  # from encoded rows, named as the model's arguments
    # From the model and its logits, named as the columns of `predict`.
    outputs: Callable[[Any, Tensor], dict[str, Tensor]] | None
    examples: pa.Table  # at least three encoded rows, of different lengths where the length is free
    # In place of `outputs`, where the objective calls the model in its own way: from the model and the inputs.
    predict: Callable[[Any, dict[str, Tensor]], dict[str, Tensor]] | None = None


@runtime_checkable
class ScoresRowsOnce(Protocol):
    """For `compare`, which resamples often: where a row's part in a metric is slow, or depends on other rows."""

    def row_scores(self, observed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A few numbers for each of all the examples."""

    def metrics_from_row_scores(self, scores: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        """Over any of those examples, which may repeat."""


@runtime_checkable
class HasGraph(Protocol):
    def graph(self) -> Graph:
        """The model as a plain function of tensors, for ONNX."""
