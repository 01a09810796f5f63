"""A trained model with its preprocessing: raw rows in, predictions out. It starts no Ray."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import pyarrow as pa

from scarabs.core.console import warn
from scarabs.core.errors import InputError, quoted
from scarabs.core.machine import importing
from scarabs.core.storage import Place
from scarabs.data.formats.sentences import Sentences
from scarabs.data.inputs import cut_into_pieces
from scarabs.data.source import Piece, Source, rows_as_written
from scarabs.inference.foreign import find_any_model, open_task
from scarabs.inference.frames import is_frame, with_predictions
from scarabs.inference.reading import chunks_to_score, encoded_chunks, encoded_few, open_input, own_rows, vector_task
from scarabs.training.tasks.abilities import HasGraph
from scarabs.training.tasks.checks import check_own_metrics
from scarabs.training.tasks.encoder import Findings, tally_of
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from scarabs.inference.by_id.recommender import Recommender

R = TypeVar("R")
Scored = tuple[pa.Table, pa.Table, dict[str, Any]]  # rows, their predictions, and what their encoding counted


class Observation(NamedTuple):
    """What the metrics need of a chunk of labelled rows."""

    examples: int
    observed: dict[str, Any]
    tally: dict[str, Any]


class Predictor:
    def __init__(self, folder: Place, task: Task, device: str = "auto") -> None:
        with importing():
            from scarabs.training.hardware import choose_device
            from scarabs.training.scoring import load_for_scoring

        self._task = task
        self.model = load_for_scoring(task, folder, choose_device(device))

    @property
    def task(self) -> Task:
        return self._task

    def predict(self, rows: Any, **options: Any) -> Any:
        """Each row in order, with its own columns and then the predictions: a list of dicts, or a DataFrame for one.

        `rows` is a list of dicts, a DataFrame, an Arrow table or paths; `options` takes `delimiter` and the like,
        and `events` for newer events than the model's run has seen.
        """
        rows = [rows] if isinstance(rows, Mapping) else rows
        if is_frame(rows):
            return self._predicted_frame(rows, options)
        if hasattr(rows, "__len__") and not isinstance(rows, str) and not len(rows):
            return []
        if not options and (few := encoded_few(self._task, rows)) is not None:
            inputs, added = rows, self.predicted(few).to_pylist()
            if counted := tally_of(few):
                warn_about_input(self._task, Counter(counted))
        else:
            task, sources = open_input(self._task, rows, options, labelled=False)
            for source in sources:
                source.keep_nested_cells()
            scored, inputs = list(self.with_task(task).scored(sources)), rows
            are_dicts = isinstance(rows, list | tuple) and isinstance(rows[0], Mapping)
            if not are_dicts or isinstance(sources[0], Sentences):
                as_given = (
                    table.rename_columns(list(map(sources[0].own_name, table.column_names))) for table, _ in scored
                )
                inputs = [row for table in as_given for row in rows_as_written(table)]
            added = [row for _, predictions in scored for row in predictions.to_pylist()]
        return [
            {input_name(name, row, new): value for name, value in row.items()} | new
            for row, new in zip(inputs, added, strict=True)
        ]

    def _predicted_frame(self, frame: Any, options: dict[str, Any]) -> Any:
        if not len(frame):
            task = self._task.with_options(options)
            if task.encoder.reads != "tables" or not isinstance(task.objective, HasGraph):
                return frame.copy()
            example = self.with_task(task).predicted(task.objective.graph().examples.slice(0, 1))
            return with_predictions(frame, [example.slice(0, 0)], input_name)
        task, sources = open_input(self._task, frame, options, labelled=False)
        scored = list(self.with_task(task).scored(sources))
        if isinstance(sources[0], Sentences):  # the frame's rows are words, and those of the answer are sentences
            sentences = pa.concat_tables([table for table, _ in scored], promote_options="permissive")
            frame = sentences.rename_columns(list(map(sources[0].own_name, sentences.column_names))).to_pandas()
        return with_predictions(frame, [predictions for _, predictions in scored], input_name)

    def recommend(
        self,
        user: Any,
        top_k: int | None = None,
        *,
        exclude: Collection[Any] | None = None,
        among: Collection[Any] | None = None,
        context: Mapping[str, Any] | None = None,
        events: Collection[Any] | None = None,
        ranker: "Predictor | None" = None,
        candidates: int | None = None,
        exclude_history: bool | None = None,
        index_recall: float | None = None,
    ) -> dict[str, list[Any]]:
        """A retrieval model's best `items` for a user's id, with their `scores`.

        With a `ranker`, that model orders so many `candidates` (200 by default), and gives the scores.
        """
        from scarabs.inference.by_id.recommender import Recommender, can_recommend, cannot_recommend

        if not can_recommend(self._task):
            raise cannot_recommend(self._task)
        if not isinstance(ranker, Predictor | None):
            raise InputError(f"ranker is {quoted(ranker)}. Give the model that scarabs.load returns.")
        options = {"exclude_history": exclude_history, "index_recall": index_recall}
        model = self.with_task(self._task.with_options(options))
        return Recommender(model, ranker, candidates).recommend(user, top_k, exclude, among, context, events)

    def rank(
        self,
        user: Any,
        items: Collection[Any],
        context: Mapping[str, Any] | None = None,
        *,
        events: Collection[Any] | None = None,
        top_k: int | None = None,
    ) -> dict[str, list[Any]]:
        """These `items` for a user's id, best first, with their `scores`. Each is an id, or a dict with its id."""
        return self._by_id.rank(user, items, context, events, top_k)

    @cached_property
    def _by_id(self) -> "Recommender":
        from scarabs.inference.by_id.recommender import Recommender

        return Recommender(self.with_task(self._task))  # of a copy, so that no cycle keeps the model's memory

    def embed(self, side: str, rows: Any = None, **options: Any) -> Any:
        """As `predict`, with a `vector` for each row.

        For retrieval `side` is "user" or "item", and without rows the catalogue is embedded. For text it is a column.
        """
        task = vector_task(self._task, side, rows is not None)
        return self.with_task(task).predict(own_rows(task) if rows is None else rows, **options)

    def evaluate(self, rows: Any, metrics: Sequence[str] = (), **options: Any) -> dict[str, Any]:
        """The task's metrics over labelled rows, any registered ones that `metrics` names, and the number of rows."""
        task, sources = open_input(self._task, rows, options, labelled=True)
        own = [metrics] if isinstance(metrics, str) else metrics
        scorer = self.with_task(task).for_rows(sources, own)
        check_own_metrics(scorer._task, own, "metrics")
        observations = (one for piece in cut_into_pieces(sources) for one in scorer.observed_piece(piece))
        return metrics_from(scorer._task, observations, own, sources)

    def with_task(self, task: Task) -> "Predictor":
        """The loaded model with one call's options. A copy, so that they reach no other call."""
        other = copy.copy(self)
        other._task = task
        vars(other).pop("_by_id", None)
        return other

    def with_options(self, options: Mapping[str, Any]) -> "Predictor":
        """The loaded model, with settings that its task takes."""
        return self.with_task(self._task.with_options(dict(options)))

    def with_events(self, events: Any) -> "Predictor":
        """The loaded model, which also knows the events that another copy of its store was given."""
        own = self._task.encoder.events
        return self.with_task(self._task.with_events(own.with_recent(events))) if own else self

    def for_rows(self, sources: Sequence[Source], metrics: Sequence[str] = ()) -> "Predictor":
        """The loaded model, with the task by which these labelled rows are scored."""
        from scarabs.inference.foreign_tasks import task_for_rows

        return self.with_task(task_for_rows(self._task, sources, metrics))

    def observed_piece(self, piece: Piece) -> Iterator[Observation]:
        encoder = self._task.encoder
        for chunk in chunks_to_score(encoder, piece):
            encoded = encoder.encode(chunk, "score")
            if len(encoded):
                examples = encoder.examples_of(encoded)
                yield Observation(len(examples), self.observe(examples), tally_of(encoded))
            else:
                yield Observation(0, {}, tally_of(encoded))

    def scored(self, sources: Sequence[Source]) -> Iterator[tuple[pa.Table, pa.Table]]:
        """The input a chunk at a time, each with its predictions. What the encoding noticed is said at the end."""
        tally = Counter[str]()
        for source in sources:
            for table, predictions, counted in self.scored_piece(Piece(source)):
                tally.update(counted)
                yield table, predictions
        if tally:
            warn_about_input(self._task, tally)

    def scored_piece(self, piece: Piece) -> Iterator[Scored]:
        for table, encoded in encoded_chunks(self._task, piece):
            yield table, self.predicted(encoded), tally_of(encoded)

    def predicted(self, encoded: pa.Table) -> pa.Table:
        return self._task.objective.predictions(self.observe(encoded))

    def observe(self, encoded: pa.Table) -> dict[str, Any]:
        from scarabs.training.scoring import joined, observe

        size = self._task.objective.scoring_batch_size
        batches = (encoded.slice(at, size) for at in range(0, len(encoded), size))
        return joined(observe(self._task.objective, self.model, batches))


@dataclass
class Observing(Generic[R]):
    """A worker's work on each piece of labelled rows."""

    observe: Callable[[Predictor, Piece], Iterable[R]]
    sources: Sequence[Source]
    events: Any  # with the rows that are scored
    metrics: Sequence[str]
    predictor: Predictor | None = None  # as it scores these sources

    def __call__(self, predictor: Predictor, piece: Piece) -> Iterable[R]:
        self.predictor = self.predictor or predictor.with_events(self.events).for_rows(self.sources, self.metrics)
        return self.observe(self.predictor, piece)


def metrics_from(
    task: Task, observations: Iterable[Observation], own: Sequence[str], sources: Sequence[Source]
) -> dict[str, Any]:
    """The task's metrics, those of the user's that `own` names, and the number of rows."""
    from scarabs.training.scoring import metrics_of, moved_together

    rows, parts, tally = 0, [], Counter[str]()
    for observation in observations:
        tally.update(observation.tally)
        if observation.examples:
            rows += observation.examples
            parts.append(observation.observed)
    skipped_rows = warn_about_input(task, tally).skipped_rows
    if not rows:
        raise InputError(f"{sources[0].name} has no row that this task can score. Check its labels.")
    skipped = {"skipped_rows": skipped_rows["given"]} if skipped_rows else {}
    return {**metrics_of(task.objective, moved_together(parts), own), "rows": rows, **skipped}


def warn_about_input(task: Task, tally: Counter[str]) -> Findings:
    task.encoder.review_tallies({"given": tally}, findings := Findings())
    for message in findings.warnings:
        warn(message)
    return findings


def input_name(name: str, inputs: Any, added: Any) -> str:
    """An input column keeps its name, unless a prediction takes it."""
    if name not in added:
        return name
    while name in inputs or name in added:
        name = f"input_{name}"
    return name


def load(model: str | os.PathLike[str], trust_remote_code: bool = False) -> Predictor:
    """Open a model or checkpoint folder, here or in an object store. Import any code of your own that it needs.

    It may also be the folder or hub id of any causal language model or text classifier of transformers.
    """
    folder = find_any_model(model)
    task = open_task(folder, trust_remote_code)
    if task.encoder.events:
        task.encoder.events.open_files()
    return Predictor(folder, task.with_options({"trust_remote_code": trust_remote_code}))
