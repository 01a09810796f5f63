"""A trained model with its preprocessing: raw rows in, predictions out. It starts no Ray."""

import copy
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from scarabs.console import warn
from scarabs.data.inputs import open_sources
from scarabs.data.source import Chunk, Piece, Source
from scarabs.errors import InputError
from scarabs.job import Reading
from scarabs.settings import parse
from scarabs.storage import Place
from scarabs.tasks.base import Findings, Task, find_model, load_task, tally_of


class Predictor:
    def __init__(self, folder: Place, task: Task) -> None:
        from scarabs.training.hardware import choose_device

        self._task = task
        with folder.on_disk() as local:
            self.model = task.load_model(local).to(choose_device("auto")).eval()
        task.meet(self.model, None)

    def predict(self, rows: Any, **options: Any) -> list[dict[str, Any]]:
        """One dict for each row, in order: its own columns, then the predictions.

        `rows` is a list of dicts, a DataFrame, an Arrow table or paths; `options` takes `delimiter` and the like.
        """
        rows = [rows] if isinstance(rows, Mapping) else rows
        if hasattr(rows, "__len__") and not isinstance(rows, str) and not len(rows):
            return []
        task, sources = open_input(self._task, rows, options, labelled=False)
        scored = list(self._with(task).scored(sources))
        inputs = rows
        if not (isinstance(rows, list | tuple) and isinstance(rows[0], Mapping)):
            inputs = [row for table, _ in scored for row in table.to_pylist()]
        added = [row for _, predictions in scored for row in predictions.to_pylist()]
        return [
            {input_name(name, row, new): value for name, value in row.items()} | new
            for row, new in zip(inputs, added, strict=True)
        ]

    def embed(self, side: str, rows: Any = None, **options: Any) -> list[dict[str, Any]]:
        """As `predict`, with a retrieval model's `vector` of each "user" or "item". Without rows, of its catalogue."""
        from scarabs.tasks.vectors import VectorsTask

        task = VectorsTask(self._task, side, rows is not None)
        return self._with(task).predict(task.catalogue_rows() if rows is None else rows, **options)

    def evaluate(self, rows: Any, **options: Any) -> dict[str, Any]:
        """The task's metrics over labelled rows, and their number."""
        task, sources = open_input(self._task, rows, options, labelled=True)
        return self._with(task).metrics(sources)

    def _with(self, task: Task) -> "Predictor":
        other = copy.copy(self)
        other._task = task
        return other

    def metrics(self, sources: Sequence[Source]) -> dict[str, Any]:
        from scarabs.training.scoring import joined

        rows, parts, tally, findings = 0, [], Counter[str](), Findings([], [])
        for source in sources:
            chunks = Piece(source).chunks(self._task.labelled_columns(source), skip_blank_rows=True)
            for encoded in (self._encode(chunk, labelled=True) for chunk in chunks if len(chunk)):
                tally.update(tally_of(encoded))
                if len(encoded):
                    rows += len(examples := self._task.examples_of(encoded))
                    parts.append(self._observe(examples))
        self._task.conclude({"given": tally}, findings)
        for message in findings.warnings:
            warn(message)
        if not rows:
            raise InputError(f"{sources[0].name} has no row that this task can score. Check its labels.")
        return {**self._task.metrics(joined(parts)), "rows": rows}

    def scored(self, sources: Sequence[Source]) -> Iterator[tuple[pa.Table, pa.Table]]:
        """The input a chunk at a time, each with its predictions."""
        for source in sources:
            for chunk in Piece(source).chunks():
                table = chunk.table
                for name in set(self._task.columns(labelled=False)).difference(table.column_names):
                    table = table.append_column(name, pa.nulls(len(table)))  # a key that these JSON rows leave out
                encoded = self._encode(Chunk(table, chunk.piece, chunk.rows), labelled=False)
                yield chunk.table, self._task.predictions(self._observe(encoded))

    def _encode(self, chunk: Chunk, labelled: bool) -> pa.Table:
        with chunk.blame():
            return self._task.encode(chunk.table, labelled)

    def _observe(self, encoded: pa.Table) -> dict[str, Any]:
        from scarabs.training.scoring import joined, observe

        size = self._task.scoring_batch_size
        return joined(observe(self._task, self.model, (encoded.slice(at, size) for at in range(0, len(encoded), size))))


def input_name(name: str, inputs: Any, added: Any) -> str:
    """An input column keeps its name, unless a prediction takes it."""
    if name not in added:
        return name
    while name in inputs or name in added:
        name = f"input_{name}"
    return name


def open_input(
    task: Task, rows: Any, options: dict[str, Any], labelled: bool, at: str = ""
) -> tuple[Task, list[Source]]:
    """The task with its own options applied, and the input read with the others."""
    chosen = task.with_options(options)
    reading = parse(Reading, options, at)
    reading = reading.model_copy(update={"decimal": reading.decimal or task.decimal})
    sources = open_sources(rows, "INPUT", reading, task.reads_language)
    chosen.check_sources(sources, labelled)
    return chosen, sources


def load(model: str | os.PathLike[str], trust_remote_code: bool = False) -> Predictor:
    """Open a model or checkpoint folder, here or in an object store."""
    folder = find_model(model)
    return Predictor(folder, load_task(folder).with_options({"trust_remote_code": trust_remote_code}))
