"""How much worse a metric gets when one column is shuffled among the rows (Breiman 2001).

A pass for each column costs the square of a table's width. So a wide table's columns are all measured on a few rows,
and those that lead there are measured again on many.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scarabs.commands.reporting.diagnosis import SECONDS, Sample
from scarabs.core.hashing import shuffled
from scarabs.data.cache import column_matrix
from scarabs.tables.encoder import matrix_table
from scarabs.tables.tabular import TabularObjective
from scarabs.training.scoring import Observed, joined, observe

_MOST_ROWS_SCORED = 100_000  # in all passes together
_ENOUGH_ROWS, _FEWEST_ROWS, _BATCH_ROWS = 500, 24, 256
_LEADERS = 8  # by the metric, and as many by the predictions


@dataclass(frozen=True)
class Importances:
    worth: dict[str, float]
    note: str  # how they were measured


def importances(objective: TabularObjective, model: Any, sample: Sample, metric: str) -> Importances:
    names, available = objective.encoder.features.names, len(sample.rows)
    budget = int(min(_MOST_ROWS_SCORED, 2 * SECONDS * sample.rows_per_second))
    count = min(max(budget // len(names), _ENOUGH_ROWS), available)
    many = _Shuffler(objective, model, sample, np.arange(count), metric)
    if many.whole is None:  # such as a rare class
        many = _Shuffler(objective, model, sample, np.arange(available), metric)
    if many.whole is None:
        return Importances({}, f"Importance is not shown, since these rows leave {metric} undefined.")
    note = f"Importance is how much {metric} worsens when the column is shuffled among {many.rows:,} rows."
    if len(names) <= 2 * _LEADERS or len(names) * many.rows <= budget:
        harm, _ = many.effects([[column] for column in range(len(names))])
        return Importances(dict(zip(names, harm.tolist(), strict=True)), note)

    count = min(max(budget // len(names), _FEWEST_ROWS), available)
    few = _Shuffler(objective, model, sample, _across_labels(sample.observed, count), metric)
    is_grouped = len(names) * few.rows > budget
    if is_grouped:
        harm, shift = _screened_in_groups(few, len(names), budget // few.rows)
    else:
        harm, shift = few.effects(np.arange(len(names))[:, None])
    leaders = np.union1d(np.argsort(-harm)[:_LEADERS], np.argsort(-shift)[:_LEADERS])
    harm[leaders], _ = many.effects([[column] for column in leaders])
    note += f" That holds for {len(leaders)} columns, which led when all were shuffled among {few.rows:,} rows."
    note += " The others keep that rougher figure"
    note += ", for most an estimate from shuffling columns in groups." if is_grouped else "."
    order = np.lexsort((-shift, -harm))
    return Importances({names[column]: float(harm[column]) for column in order}, note)


def _across_labels(observed: Observed, count: int) -> np.ndarray:
    """Rows from the lowest label to the highest, so that even a few have both classes."""
    labels = observed["labels"]
    order = np.lexsort(labels.reshape(len(labels), -1).T)
    return order[np.linspace(0, len(order) - 1, count).round().astype(int)]


def _screened_in_groups(few: "_Shuffler", columns: int, passes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each column's effects, where there is no time for a pass each.

    The columns are laid out as a grid, whose every line is shuffled as one, across and down. A column can matter no
    more than the lesser of its two lines. Those that lead by that bound are then shuffled alone.
    """
    width, numbers = max(passes // 3, math.isqrt(columns) + 1), np.arange(columns)
    height = math.ceil(columns / width)
    bounds = []
    for line_of in numbers // height, numbers % width:
        harm, shift = few.effects([numbers[line_of == line] for line in range(line_of.max() + 1)])
        bounds.append((harm[line_of], shift[line_of]))
    harm, shift = np.min(bounds, axis=0) / height
    alone = np.argsort(-shift)[:width]
    harm[alone], shift[alone] = few.effects(alone[:, None])
    return harm, shift


class _Shuffler:
    def __init__(self, objective: TabularObjective, model: Any, sample: Sample, rows: np.ndarray, metric: str) -> None:
        self.objective, self.model, self.metric, self.rows = objective, model, metric, len(rows)
        self.matrices = {name: column_matrix(sample.rows, name)[rows] for name in sample.rows.column_names}
        self.observed = {name: values[rows] for name, values in sample.observed.items()}
        self.whole, self.order = objective.metrics(self.observed)[metric], shuffled(len(rows), 1)

    def effects(self, groups: Sequence[Any] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each group of columns: how much the metric worsens, and how far the predictions move.

        On a few rows the metric is noisy, and the second figure is not.
        """
        harm, shift, at_once = [], [], max(_BATCH_ROWS // self.rows, 1)
        for start in range(0, len(groups), at_once):
            for observed in self._observed(groups[start : start + at_once]):
                score = self.objective.metrics(observed)[self.metric]
                harm.append(0.0 if score is None or self.whole is None else self.whole - score)
                moves = (
                    np.abs(values - self.observed[name])
                    for name, values in observed.items()
                    if values.dtype.kind == "f"
                )
                shift.append(sum(map(np.nansum, moves)))
        # Adding zero turns -0.0 into 0.0, which is printed without a sign.
        return np.array(harm) * self.objective.metric_signs[self.metric] + 0.0, np.array(shift)

    def _observed(self, groups: Sequence[Any] | np.ndarray) -> list[Observed]:
        starts, size = self.objective.encoder.features.starts, self.objective.scoring_batch_size
        copies = {name: np.tile(matrix, (len(groups), 1)) for name, matrix in self.matrices.items()}
        parts = [slice(at * self.rows, (at + 1) * self.rows) for at in range(len(groups))]
        for part, group in zip(parts, groups, strict=True):
            for column in group:
                for name, edges in zip(("ids", "values"), starts, strict=True):
                    if name in copies:
                        cells = slice(edges[column], edges[column + 1])
                        copies[name][part, cells] = self.matrices[name][self.order, cells]
        table = matrix_table(copies)
        batches = (table.slice(at, size) for at in range(0, len(table), size))
        found = joined(observe(self.objective, self.model, batches))
        return [{name: values[part] for name, values in found.items()} for part in parts]
