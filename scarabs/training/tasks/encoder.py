"""The first part of a task: its preprocessing, from raw rows to the examples that the cache holds.

Ray Data workers encode with it, so an encoder's module imports torch only inside the functions that need it.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.data.inputs import Reads, require_columns
from scarabs.data.known import KnownColumns
from scarabs.data.order import WINDOW_ROWS
from scarabs.data.source import Chunk, Source, every_source
from scarabs.data.splits import Mapper, Sampler, Share

if TYPE_CHECKING:
    from scarabs.training.preparation.origin import Origin

Use = Literal["train", "score", "predict"]
Tallies = Mapping[str, Counter[str]]  # for each split, what its encoding counted
TRAINED_WITH = "which the model is trained with"


@dataclass(frozen=True)
class Findings:
    """What fitting has to tell the user."""

    table: list[list[str]] = field(default_factory=list)  # header first
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped_rows: dict[str, int] = field(default_factory=dict)

    def add_columns(self, cells: Mapping[str, str]) -> None:
        """To a table of one row. Each cell comes under its title."""
        if not self.table:
            self.table.extend([[], []])
        self.table[0].extend(cells)
        self.table[1].extend(cells.values())


@dataclass(frozen=True)
class Roles:
    """A task's own names for its columns. `data.columns` maps them to the user's."""

    inputs: Sequence[str] = ()
    labels: Sequence[str] = ()  # which `predict` does without
    optional: Sequence[str] = ()

    @property
    def all(self) -> list[str]:
        return [*self.inputs, *self.labels, *self.optional]

    def columns(self, job: Job, source: Source) -> dict[str, str]:
        """The column of each role that is read. `source` is the first of the training files."""
        return {role: job.data.columns.get(role, role) for role in (*self.inputs, *self.labels)}

    def expected(self, job: Job) -> list[str]:
        """The names by which a file's header is recognised, beside those that the job states."""
        return [role for role in self.all if role not in job.data.columns]

    def label_columns(self, job: Job, source: Source) -> list[str]:
        """Those that the job names as labels, or else those of its usual ones that a training file has."""
        names = [job.data.columns.get(role, role) for role in self.labels]
        return list(job.data.labels) or [name for name in names if not source.lacks([name])]


class Encoder(ABC):
    task_name: str  # for messages. `Task` sets it, and `model_source`
    model_source: Any
    roles = Roles()
    key_groups: Collection[str] = ()  # see `Key.used_by`
    reads: Reads
    label_kind: str | None = None  # where the task expects one kind
    share_rows: int | None = None  # where a row is much work: how many make a task for Ray Data
    joins_chunks = False  # whether `encode` takes a `JoinedChunk` of several small files
    stored: tuple[str, ...] = ()  # the attributes that fitting sets, which are JSON values

    names: dict[str, str] = {}  # noqa: RUF012 (each role's column, and never changed in place)
    skips_bad_rows = False
    events: Any = None  # of one that `LooksUp`: its store, which is set before `fit`
    # How the training files were written, for later ones that leave it open.
    decimal: str | None = None
    file_columns: Sequence[str] = ()  # of the first training file, in order
    had_header = True

    # Checking and fitting

    def check_job(self, job: Job) -> None:
        """Refuse keys that do not go together. No data is read yet."""
        return

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        """Refuse what the files' headers already show to be wrong. With an `origin`, this is the origin's encoder."""
        self.require_roles(every_source(sources), list(self.roles.columns(job, sources["train"][0]).values()))

    def require_roles(self, sources: Sequence[Source], columns: Sequence[str]) -> None:
        require_columns(sources, columns, f"which {self.task_name} reads unless data.columns names another")

    def stamp(self, job: Job, source: Source) -> Any:
        """A JSON value that changes with whatever is read through a source."""
        return source.stamp()

    def other_stamps(self, job: Job) -> Any:
        """The same, for files that it reads beside the splits."""
        return None

    def sampler(self, job: Job) -> Sampler | None:
        """What chooses the training rows, if not all are used."""
        return None

    def parses_once(self, job: Job) -> bool:
        """Whether `fit` and `encode` both read every row, and take any column as a dictionary."""
        return False

    @abstractmethod
    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        """Learn the preprocessing from the training rows. `names` is set, and the model source is fitted."""

    def fill_defaults(self, job: Job) -> Job:
        """The job with what fitting chose for the keys of `data` that it left open."""
        return job

    # Columns

    def columns(self, labelled: bool) -> list[str]:
        """Those that every row needs."""
        return [name for role, name in self.names.items() if labelled or role in self.roles.inputs]

    def required_columns(self, labelled: bool) -> list[str]:
        """Those that the input must have, where `completed` adds the others."""
        return self.columns(labelled)

    def labelled_columns(self, source: Source) -> list[str]:
        """What to read of a source for training or scoring: those, and the optional ones that it has."""
        return self.columns(labelled=True)

    def alternative_inputs(self) -> list[str]:
        """Where `columns` needs none to predict: those of which a row needs one."""
        return []

    def class_values(self) -> dict[str, dict[str, Any]]:
        """For each label column with classes, the value that the model knows each class's name by."""
        return {}

    def label_columns(self) -> list[str]:
        inputs = {*self.columns(labelled=False), *self.alternative_inputs()}
        return [name for name in self.columns(labelled=True) if name not in inputs]

    def known_columns(self) -> KnownColumns:
        inputs, labelled = self.columns(labelled=False), self.columns(labelled=True)
        whole, labels = self.file_columns or labelled, set(labelled).difference(inputs)
        orders = [whole, [name for name in whole if name not in labels]]
        names = [*labelled, *inputs, *self.alternative_inputs(), *self.names.values(), *self.file_columns]
        return KnownColumns(list(dict.fromkeys(names)), orders, self.had_header, self.decimal)

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        """Refuse files that the fitted encoder cannot read."""
        require_columns(sources, self.columns(labelled), TRAINED_WITH)

    # Encoding

    def completed(self, chunk: Chunk, columns: Sequence[str]) -> Chunk:
        """Raw rows for a trained model, with those of the columns that it looks up."""
        return chunk

    @abstractmethod
    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        """Raw rows as examples, with a tally. Only labelled rows may be left out."""

    def shortened(self, sample: Chunk) -> Chunk:
        """The rows that a saved model is proved on, where one row may give any number of examples."""
        return sample

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        """Act on what `encode` counted in each split: refuse, warn, or finish fitting."""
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

    def take_options(self, options: dict[str, Any]) -> None:
        """Apply the settings that `predict` and `evaluate` may change, and remove them from `options`."""
        return

    # Storing

    def fitted(self) -> dict[str, Any]:
        """What decides the encoding, as JSON values."""
        return {"columns": self.names, **stored_values(self)}

    def identity(self) -> str:
        """A digest of the preprocessing."""
        return fingerprint(self.fitted())

    def describe(self, folder: Place) -> dict[str, Any]:
        """Its entries in preprocessing.json, after writing whatever is too large for JSON into `folder`."""
        return self.fitted()

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        self.names = described["columns"]
        restore_values(self, described)


def stored_values(part: Any) -> dict[str, Any]:
    return {name: getattr(part, name) for name in part.stored}


def restore_values(part: Any, described: Mapping[str, Any]) -> None:
    """An attribute that an earlier release did not store keeps its default, if it has one."""
    for name in part.stored:
        if name in described or not hasattr(part, name):
            setattr(part, name, described[name])


def with_tally(encoded: pa.Table, tally: Mapping[str, float]) -> pa.Table:
    return encoded.replace_schema_metadata({"tally": json.dumps(tally)})


def tally_of(encoded: pa.Table) -> dict[str, Any]:
    return json.loads((encoded.schema.metadata or {}).get(b"tally", "{}"))
