"""What the best model does on held-out rows: its predictions, what each feature is worth, and some samples."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.data.cache import Split, column_matrix
from scarabs.data.source import Piece, Source
from scarabs.hashing import shuffled
from scarabs.inference.predictor import Predictor
from scarabs.inference.schema import as_json
from scarabs.tasks.base import Task
from scarabs.tasks.table import matrix_table
from scarabs.tasks.tabular import TabularTask
from scarabs.training.scoring import Observed, joined, observe

# A report must stay a small part of a run's time.
MOST_ROWS, SECONDS = 20_000, 5.0
_ROWS_PERMUTED, _FEWEST_PERMUTED, _RUN_ROWS = 100_000, 500, 256
_SAMPLES, _SAMPLE_TOKENS, _PROMPT_LETTERS = 3, 48, 120


@dataclass(frozen=True)
class Sample:
    rows: pa.Table
    observed: Observed

    @staticmethod
    def of(task: Task, model: Any, split: Split) -> "Sample":
        """Short runs of rows from all over the split, which may be sorted, until the rows or the time run out."""
        size, deadline, tables, parts = min(task.scoring_batch_size, _RUN_ROWS), time.monotonic() + SECONDS, [], []
        order = shuffled(len(split), 0) if len(split) <= 50 * MOST_ROWS else None
        if order is None:
            order = (shuffled(len(split) // size, 0)[: MOST_ROWS // size, None] * size + np.arange(size)).ravel()
        rows = split.take(order[:MOST_ROWS])
        for start in range(0, len(rows), size):
            tables.append(rows.slice(start, size))
            parts += observe(task, model, tables[-1:])
            if time.monotonic() > deadline:
                break
        return Sample(pa.concat_tables(tables), joined(parts))


def importances(task: TabularTask, model: Any, rows: pa.Table, metric: str) -> dict[str, float]:
    """How much worse the metric gets when one column is shuffled among the rows (Breiman 2001)."""
    layer, deadline = model.embedding, time.monotonic() + 2 * SECONDS
    rows = rows.slice(0, max(_ROWS_PERMUTED // len(task.encoder.names), _FEWEST_PERMUTED))
    matrices, order = {name: column_matrix(rows, name) for name in rows.column_names}, shuffled(len(rows), 1)

    def score(changed: dict[str, np.ndarray]) -> float | None:
        table, size = matrix_table(matrices | changed), task.scoring_batch_size
        return task.metrics(joined(observe(task, model, (table.slice(at, size) for at in range(0, len(rows), size)))))[
            metric
        ]

    found, whole = dict[str, float](), score({})
    for field, name in enumerate(task.encoder.names):
        if whole is None or time.monotonic() > deadline:
            break
        changed = {key: matrices[key].copy() for key in ("ids", "values") if key in matrices}
        for key, edges in ("ids", layer.slots), ("values", layer.dense_starts):
            if key in changed:
                changed[key][:, slice(*edges[field : field + 2])] = matrices[key][
                    order, slice(*edges[field : field + 2])
                ]
        found[name] = (whole - (score(changed) or 0.0)) * task.metric_signs[metric]
    return found


def samples(task: Task, predictor: Predictor, source: Source) -> list[list[str]]:
    """A few raw rows with their predictions, header first."""
    table = next(Piece(source).chunks(skip_blank_rows=True)).table.slice(0, _SAMPLES)
    names = [name for name in task.labelled_columns(source) if name in table.column_names]
    rows, options = table.select(names).to_pylist(), {}
    if task.reads == "documents":
        options["max_new_tokens"] = _SAMPLE_TOKENS
    if task.name == "pretrain":
        rows = [{name: str(cell or "")[:_PROMPT_LETTERS] for name, cell in row.items()} for row in rows]
    found = predictor.predict(rows, **options)
    header = [*names, "prediction"] if "prediction" in found[0] and "prediction" not in names else list(found[0])
    return [header, *([_brief(row[name]) for name in header] for row in found)]


def _brief(value: Any) -> str:
    text = value if isinstance(value, str) else as_json(value)
    return text if len(text) <= 600 else f"{text[:400]} [...] {text[-190:]}"
