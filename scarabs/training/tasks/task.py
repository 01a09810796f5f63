"""What the shared preparation, loop and predictor need from a task.

A task object is its fitted preprocessing. Ray Data workers encode with it, so a task's module imports torch
only inside the methods that use a model.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.data.inputs import Reads, require_columns
from scarabs.data.known import Known
from scarabs.data.loader import Examples
from scarabs.data.order import WINDOW_ROWS
from scarabs.data.source import Chunk, Source
from scarabs.data.splits import Mapper, Sampler, Share
from scarabs.training.model_folder import PREPROCESSING_FILE

if TYPE_CHECKING:
    from pathlib import Path

    import torch
    from transformers import PreTrainedModel

    from scarabs.training.preparation.origin import Origin

    Batch = dict[str, Any]  # tensors go to the device, and anything else stays as it is
    # From a parameter's name and one of the optimizer's tensors for it, to that tensor for the new model.
    Carry = Callable[[str, torch.Tensor], torch.Tensor]
    # From a model, what it made of the validation rows and any calibration of an earlier run to build on: the same
    # observations once the model is calibrated, and its calibration as JSON values.
    Calibrator = Callable[[Any, dict[str, np.ndarray], Any], tuple[dict[str, np.ndarray], Any]]

Use = Literal["train", "score", "predict"]
FORMAT_VERSION = 2
TRAINED_WITH = "which the model is trained with"


@dataclass(frozen=True)
class Findings:
    """What fitting has to tell the user."""

    table: list[list[str]]  # header first
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    skipped_rows: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    inputs: Callable[[pa.Table], dict[str, torch.Tensor]]  # from encoded rows, named as the model's arguments
    # From the logits, named as the columns of `predict`.
    outputs: Callable[[torch.Tensor], dict[str, torch.Tensor]] | None
    examples: pa.Table  # at least three encoded rows, of different lengths where the length is free
    # In place of `outputs`, where the task calls the model in its own way: from the model and the inputs.
    predict: Callable[[Any, dict[str, torch.Tensor]], dict[str, torch.Tensor]] | None = None


class Task(ABC):
    name: ClassVar[str]
    stored_as: ClassVar[str | None] = None  # in preprocessing.json, where `name` would open another class
    metric_signs: Mapping[str, int]  # 1 where more is better, else -1. The first is the headline.
    scoring_batch_size: ClassVar[int]
    reads: ClassVar[Reads] = "tables"
    inherits: ClassVar[bool] = False  # whether a folder as `model.name` brings its preprocessing, as an `Origin`
    share_rows: ClassVar[int | None] = None  # where a row is much work: how many make a task for Ray Data
    groups_by_length: ClassVar[bool] = False  # whether a batch is made of examples with similar `lengths`
    scores_as_trained: ClassVar[bool] = False  # whether a run validates in its training precision and passes
    needs_reference: ClassVar[bool] = False  # whether batches have the first model's `observe_reference` of their rows
    names: Mapping[str, str] = {}  # each role's column, where `data.columns` can name them
    # How the training files were written, for later ones that leave it open.
    decimal: str | None = None
    file_columns: Sequence[str] = ()  # of the first training file, in order
    had_header = True
    needs_code: Sequence[str] = ()  # the names of the user's own task and model

    # Preparing

    @classmethod
    @abstractmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        """Refuse what the files' headers already show to be wrong, before Ray starts."""

    @classmethod
    def preparation_settings(cls, job: Job, origin: Origin | None) -> Any:
        """What decides the encoded rows beside `data`, as JSON values."""
        return None

    @classmethod
    def stamp(cls, job: Job, source: Source) -> Any:
        """A JSON value that changes with whatever this task reads through a source."""
        return source.stamp()

    @classmethod
    def outlives_its_start(cls, job: Job) -> bool:
        """Whether a checkpoint is enough to continue, once the folder in `model.name` is gone."""
        return True

    @classmethod
    def starting_point(cls, job: Job) -> dict[str, str]:
        """Digests of a first model that is no `Origin`, which must stay the same when the run continues."""
        return {}

    @classmethod
    def keep_start(cls, job: Job, identity: Mapping[str, str]) -> None:
        """Put into the run's folder any model that the trained one will need. `identity` has the `starting_point`."""
        return

    @classmethod
    def sampler(cls, job: Job) -> Sampler | None:
        """What chooses the training rows, if not all are used."""
        return None

    @classmethod
    @abstractmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        """Learn the preprocessing from the training rows."""

    def refit(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        """The preprocessing of a job that starts from this task's model."""
        return self, Findings([["Preprocessing"], ["As in the run's checkpoint"]], [])

    @abstractmethod
    def columns(self, labelled: bool) -> list[str]: ...

    def labelled_columns(self, source: Source) -> list[str]:
        """What to read of a source for training or scoring: those, and the optional ones that it has."""
        return self.columns(labelled=True)

    def alternative_inputs(self) -> list[str]:
        """Where `columns` needs none to predict: those of which a row needs one."""
        return []

    def column_kinds(self) -> dict[str, str]:
        return {}

    def known(self) -> Known:
        inputs, labelled = self.columns(labelled=False), self.columns(labelled=True)
        whole, labels = self.file_columns or labelled, set(labelled).difference(inputs)
        orders = [whole, [name for name in whole if name not in labels]]
        names = [*labelled, *inputs, *self.alternative_inputs(), *self.names.values(), *self.file_columns]
        return Known(list(dict.fromkeys(names)), orders, self.had_header, self.decimal)

    @classmethod
    def require_roles(cls, sources: Sequence[Source], columns: Sequence[str]) -> None:
        require_columns(sources, columns, f"which {cls.name} reads unless data.columns names another")

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        require_columns(sources, self.columns(labelled), TRAINED_WITH)

    def encode(self, table: pa.Table, labelled: bool) -> pa.Table:
        """Raw rows as the examples that the cache holds. Only labelled rows may be left out."""
        raise NotImplementedError

    def encode_chunk(self, chunk: Chunk, use: Use) -> pa.Table:
        with chunk.blame():
            return self.encode(chunk.table, labelled=use != "predict")

    def encode_few(self, rows: Sequence[Mapping[str, Any]]) -> pa.Table | None:
        """A short cut for a few dicts to predict, if the task has one and nothing is wrong with them."""
        return None

    def conclude(self, tallies: Mapping[str, Counter[str]], findings: Findings) -> None:
        """Act on what `encode` counted in each split, through `with_tally`: refuse, warn, or finish fitting."""
        return

    def adopt_validation(self, validated: Self) -> None:
        """Take over what the first run's preprocessing noted of its validation rows, which this one has learnt."""
        return

    def view(self, split: Split, job: Job | None) -> Split:
        """The examples of a split, where they are not the cache's rows. `job` is given for the training split."""
        return split

    def examples_of(self, encoded: pa.Table) -> pa.Table:
        """The same, for rows that are scored without a cache."""
        return encoded

    def window_rows(self) -> int:
        """How many examples are shuffled together, and held in memory."""
        return WINDOW_ROWS

    @abstractmethod
    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        """The job with this task's defaults and inferred values filled in."""

    # Storing

    @abstractmethod
    def describe(self, folder: Place) -> dict[str, Any]:
        """The preprocessing as JSON values, after writing whatever is too large for JSON into `folder`."""

    @classmethod
    @abstractmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self: ...

    @abstractmethod
    def identity(self) -> str:
        """A digest of the preprocessing."""

    def save(self, folder: Place) -> None:
        described = {
            "format_version": FORMAT_VERSION,
            "task": self.stored_as or self.name,
            "decimal": self.decimal,
            "file": {"columns": list(self.file_columns), "has_header": self.had_header},
            **({"needs_code": list(self.needs_code)} if self.needs_code else {}),
            **self.describe(folder),
        }
        (folder / PREPROCESSING_FILE).write_json(described)

    def private_files(self) -> list[str]:
        """The names of files that tell of single rows. They lie beside a model's folder, so that it can be shared."""
        return []

    def save_private_files(self, folder: Place) -> None:
        return

    # Training

    @abstractmethod
    def new_model(self, job: Job) -> PreTrainedModel: ...

    @abstractmethod
    def load_model(self, folder: Path) -> PreTrainedModel: ...

    def loads_in_shards(self, job: Job, continues: bool) -> bool:
        """Whether `continue_model`, or else `new_model`, works where each worker gets only a part of every weight."""
        return False

    def continue_model(self, job: Job, folder: Path) -> PreTrainedModel:
        """A checkpoint of this job's own run."""
        return self.load_model(folder)

    def inherit_model(self, job: Job, earlier: Self, folder: Path) -> tuple[PreTrainedModel, Carry]:
        """The model in `folder`, whose task is `earlier`, fitted to this one; and how its optimizer's state follows."""
        raise InputError(f"{job.model.name} is gone, and no checkpoint is whole. Restore either.")

    def meet(self, model: Any, job: Job | None) -> None:
        """Called once a model can run, by all workers together. There is a `job` if it is to be trained."""
        return

    @abstractmethod
    def collate(self, table: pa.Table) -> Batch:
        """Encoded examples as tensors."""

    def needs_whole_batch(self, job: Job) -> bool:
        """Whether an example's loss depends on the others of its batch, so that each worker must read them all."""
        return False

    def lengths(self, table: pa.Table) -> np.ndarray:
        raise NotImplementedError

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        """A worker's share of a batch, cut into forward passes. `size` is `train.micro_batch_size`."""
        return examples.cut(size or len(examples))

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        """Collates the examples of an epoch. Noise must depend on the seed, epoch and row alone, not the worker."""
        return lambda examples, epoch: self.collate(examples.table)

    def loss_terms(self, examples: Examples) -> int:
        """How many terms `loss` sums. The loop divides once, by their number in the whole batch."""
        return len(examples)

    def token_count(self, examples: Examples) -> int:
        return 0

    @abstractmethod
    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor: ...

    def training_metrics(self) -> dict[str, float | None]:
        """What this worker's calls of `loss` add to a logged line."""
        return {}

    # Scoring

    @abstractmethod
    def observe(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        """The few values for each example that metrics and predictions are made from."""

    def probe(self, model: PreTrainedModel, batch: Batch) -> dict[str, np.ndarray]:
        """What the proof of a saved model compares, for each example."""
        if self.needs_reference:  # `observe` would load a second model
            return {"scores": self.observe_reference(model, batch)}
        return self.observe(model, batch)

    def can_calibrate(self) -> bool:
        return False

    def calibrator(self, rest: Split | None, are_latest: bool) -> Calibrator:
        """`rest` has the training rows, if the validation rows were held out of them: at random, or the latest."""
        raise NotImplementedError

    def drop_calibration(self, model: Any) -> None:
        """Called before each step, since a calibration suits only the weights that it was fitted to."""
        return

    def observe_reference(self, model: PreTrainedModel, batch: Batch) -> np.ndarray:
        raise NotImplementedError

    @abstractmethod
    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        """Metrics over a whole set; `None` for one that it leaves undefined."""

    @abstractmethod
    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        """The columns that `predict` adds."""

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None] | None:
        """What `metrics` gives on `valid` for a predictor that ignores its input, such as the commonest class.

        `None` if the task has no such predictor. The model as it was before training then stands in for one.
        """
        return None

    def starts_trained(self, job: Job) -> bool:
        """Whether the job's first model can do this task already, so that training has to beat it."""
        return job.starts_from_folder

    def truths(self, observed: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The labels in the form of the predictions, for users' own metrics."""
        return {"label": observed["label"]}

    def positives(self) -> dict[str, Any]:
        """For each label with two classes, by the prefix of its columns: the one whose probability is given."""
        return {}

    def spelt_out(self, example: pa.Table) -> list[tuple[str, bool]]:
        """An encoded example as runs of text, each with whether the loss is on it."""
        return []

    def graph(self) -> Graph | None:
        """The model as a plain function of tensors, if it can be one."""
        return None

    def vectors(self, side: str, has_input: bool) -> Task:
        """A task whose predictions are the vectors that `embed` writes."""
        raise InputError(
            f"Only a model with two towers has vectors, and this one for {self.name} has not. Use predict."
        )

    def own_rows(self) -> pa.Table:
        """What `embed` reads when it is given no input."""
        raise InputError("This model keeps no list of its own to embed. Name an input.")

    def with_options(self, options: dict[str, Any]) -> Self:
        """The task with the settings that `predict` and `evaluate` may change, which it takes out of `options`."""
        return self


def with_tally(encoded: pa.Table, tally: Mapping[str, float]) -> pa.Table:
    return encoded.replace_schema_metadata({"tally": json.dumps(tally)})


def tally_of(encoded: pa.Table) -> dict[str, Any]:
    return json.loads((encoded.schema.metadata or {}).get(b"tally", "{}"))
