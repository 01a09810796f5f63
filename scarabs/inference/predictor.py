"""A trained model with its preprocessing: raw rows in, predictions out. It starts no Ray."""

import copy
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from scarabs.core.console import warn
from scarabs.core.errors import InputError
from scarabs.core.storage import Place
from scarabs.data.formats.sentences import Sentences
from scarabs.data.source import Piece, Source
from scarabs.inference.foreign import find_any_model, open_task
from scarabs.inference.reading import encoded_chunks, encoded_few, open_input, own_rows, vector_task
from scarabs.training.tasks.checks import check_own_metrics
from scarabs.training.tasks.encoder import Findings, tally_of
from scarabs.training.tasks.task import Task

Scored = tuple[pa.Table, pa.Table, dict[str, Any]]  # rows, their predictions, and what their encoding counted


class Predictor:
    def __init__(self, folder: Place, task: Task) -> None:
        from scarabs.training.hardware import choose_device
        from scarabs.training.scoring import load_for_scoring

        self._task = task
        self.model = load_for_scoring(task, folder, choose_device("auto"))

    def predict(self, rows: Any, **options: Any) -> list[dict[str, Any]]:
        """One dict for each row, in order: its own columns, then the predictions.

        `rows` is a list of dicts, a DataFrame, an Arrow table or paths; `options` takes `delimiter` and the like.
        """
        rows = [rows] if isinstance(rows, Mapping) else rows
        if hasattr(rows, "__len__") and not isinstance(rows, str) and not len(rows):
            return []
        if not options and (few := encoded_few(self._task, rows)) is not None:
            inputs, added = rows, self.predicted(few).to_pylist()
            if counted := tally_of(few):
                _warn_about_input(self._task, Counter(counted), Findings())
        else:
            task, sources = open_input(self._task, rows, options, labelled=False)
            scored, inputs = list(self._with(task).scored(sources)), rows
            are_dicts = isinstance(rows, list | tuple) and isinstance(rows[0], Mapping)
            if not are_dicts or isinstance(sources[0], Sentences):
                as_given = (
                    table.rename_columns(list(map(sources[0].own_name, table.column_names))) for table, _ in scored
                )
                inputs = [row for table in as_given for row in table.to_pylist()]
            added = [row for _, predictions in scored for row in predictions.to_pylist()]
        return [
            {input_name(name, row, new): value for name, value in row.items()} | new
            for row, new in zip(inputs, added, strict=True)
        ]

    def embed(self, side: str, rows: Any = None, **options: Any) -> list[dict[str, Any]]:
        """As `predict`, with a `vector` for each row.

        For retrieval `side` is "user" or "item", and without rows the catalogue is embedded. For text it is a column.
        """
        task = vector_task(self._task, side, rows is not None)
        return self._with(task).predict(own_rows(task) if rows is None else rows, **options)

    def evaluate(self, rows: Any, metrics: Sequence[str] = (), **options: Any) -> dict[str, Any]:
        """The task's metrics over labelled rows, any registered ones that `metrics` names, and the number of rows."""
        task, sources = open_input(self._task, rows, options, labelled=True)
        return self._with(task).metrics(sources, metrics)

    def _with(self, task: Task) -> "Predictor":
        """The loaded model with one call's options. A copy, so that they reach no other call."""
        other = copy.copy(self)
        other._task = task
        return other

    def metrics(self, sources: Sequence[Source], own: Sequence[str] = ()) -> dict[str, Any]:
        from scarabs.inference.foreign_tasks import task_for_rows

        return self._with(task_for_rows(self._task, sources))._metrics(sources, own)

    def _metrics(self, sources: Sequence[Source], own: Sequence[str]) -> dict[str, Any]:
        from scarabs.training.scoring import joined, metrics_of

        own = [own] if isinstance(own, str) else own
        check_own_metrics(self._task, own, "metrics")
        rows, parts, tally, findings = 0, [], Counter[str](), Findings()
        for source in sources:
            chunks = Piece(source).chunks(self._task.encoder.labelled_columns(source), skip_blank_rows=True)
            for chunk in (part for whole in chunks for part in whole.cut(self._task.encoder.share_rows)):
                tally.update(tally_of(encoded := self._task.encoder.encode(chunk, "score")))
                if len(encoded):
                    rows += len(examples := self._task.encoder.examples_of(encoded))
                    parts.append(self._observe(examples))
        _warn_about_input(self._task, tally, findings)
        if not rows:
            raise InputError(f"{sources[0].name} has no row that this task can score. Check its labels.")
        skipped = {"skipped_rows": findings.skipped_rows["given"]} if findings.skipped_rows else {}
        return {**metrics_of(self._task.objective, joined(parts), own), "rows": rows, **skipped}

    def scored(self, sources: Sequence[Source]) -> Iterator[tuple[pa.Table, pa.Table]]:
        """The input a chunk at a time, each with its predictions."""
        return with_warnings(self._task, (part for source in sources for part in self.scored_piece(Piece(source))))

    def scored_piece(self, piece: Piece) -> Iterator[Scored]:
        for table, encoded in encoded_chunks(self._task, piece):
            yield table, self.predicted(encoded), tally_of(encoded)

    def predicted(self, encoded: pa.Table) -> pa.Table:
        return self._task.objective.predictions(self._observe(encoded))

    def _observe(self, encoded: pa.Table) -> dict[str, Any]:
        from scarabs.training.scoring import joined, observe

        size = self._task.objective.scoring_batch_size
        batches = (encoded.slice(at, size) for at in range(0, len(encoded), size))
        return joined(observe(self._task.objective, self.model, batches))


def with_warnings(task: Task, scored: Iterable[Scored]) -> Iterator[tuple[pa.Table, pa.Table]]:
    """What the encoding noticed is said once, at the end."""
    tally = Counter[str]()
    for table, predictions, counted in scored:
        tally.update(counted)
        yield table, predictions
    if tally:
        _warn_about_input(task, tally, Findings())


def _warn_about_input(task: Task, tally: Counter[str], findings: Findings) -> None:
    task.encoder.review_tallies({"given": tally}, findings)
    for message in findings.warnings:
        warn(message)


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
    return Predictor(folder, task.with_options({"trust_remote_code": trust_remote_code}))
