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
from scarabs.tasks.rules import check_own_metrics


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
        """As `predict`, with a `vector` for each row.

        For retrieval `side` is "user" or "item", and without rows the catalogue is embedded. For text it is a column.
        """
        task = self._task.vectors(side, rows is not None)
        return self._with(task).predict(task.own_rows() if rows is None else rows, **options)

    def evaluate(self, rows: Any, metrics: Sequence[str] = (), **options: Any) -> dict[str, Any]:
        """The task's metrics over labelled rows, any registered ones that `metrics` names, and the number of rows."""
        task, sources = open_input(self._task, rows, options, labelled=True)
        return self._with(task).metrics(sources, metrics)

    def _with(self, task: Task) -> "Predictor":
        other = copy.copy(self)
        other._task = task
        return other

    def metrics(self, sources: Sequence[Source], own: Sequence[str] = ()) -> dict[str, Any]:
        from scarabs.training.scoring import joined, metrics_of

        check_own_metrics(self._task.name, own := [own] if isinstance(own, str) else own, "metrics")
        rows, parts, tally, findings = 0, [], Counter[str](), Findings([], [])
        for source in sources:
            for chunk in self._chunks(source, self._task.labelled_columns(source)):
                tally.update(tally_of(encoded := self._task.encode_chunk(chunk, "score")))
                if len(encoded):
                    rows += len(examples := self._task.examples_of(encoded))
                    parts.append(self._observe(examples))
        self._report(tally, findings)
        if not rows:
            raise InputError(f"{sources[0].name} has no row that this task can score. Check its labels.")
        skipped = {"skipped_rows": findings.skipped_rows["given"]} if findings.skipped_rows else {}
        return {**metrics_of(self._task, joined(parts), own), "rows": rows, **skipped}

    def scored(self, sources: Sequence[Source]) -> Iterator[tuple[pa.Table, pa.Table]]:
        """The input a chunk at a time, each with its predictions."""
        tally = Counter[str]()
        for source in sources:
            for chunk in self._chunks(source, None):
                table = chunk.table
                for name in set(self._task.columns(labelled=False)).difference(table.column_names):
                    table = table.append_column(name, pa.nulls(len(table)))  # a key that these JSON rows leave out
                encoded = self._task.encode_chunk(Chunk(table, chunk.piece, chunk.rows), "predict")
                tally.update(tally_of(encoded))
                yield chunk.table, self._task.predictions(self._observe(encoded))
        if tally:
            self._report(tally, Findings([], []))

    def _chunks(self, source: Source, labelled_columns: list[str] | None) -> Iterator[Chunk]:
        for chunk in Piece(source).chunks(labelled_columns, skip_blank_rows=labelled_columns is not None):
            yield from chunk.cut(self._task.share_rows)

    def _report(self, tally: Counter[str], findings: Findings) -> None:
        self._task.conclude({"given": tally}, findings)
        for message in findings.warnings:
            warn(message)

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
    sources = open_sources(rows, "INPUT", reading, task.reads)
    chosen.check_sources(sources, labelled)
    return chosen, sources


def load(model: str | os.PathLike[str], trust_remote_code: bool = False) -> Predictor:
    """Open a model or checkpoint folder, here or in an object store. Import any code of your own that it needs."""
    folder = find_model(model)
    return Predictor(folder, load_task(folder).with_options({"trust_remote_code": trust_remote_code}))
