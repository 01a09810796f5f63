"""Scoring one model so that each of its examples can be traced to a row of the input."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.data.source import Chunk, Piece
from scarabs.inference.predictor import Predictor, warn_about_input
from scarabs.inference.reading import chunks_to_score
from scarabs.tables.recommending import RecommendingEncoder
from scarabs.training.tasks.encoder import Encoder, tally_of
from scarabs.training.tasks.task import Task


@dataclass(frozen=True)
class Scores:
    name: str
    task: Task
    rows_read: int
    rows: np.ndarray  # for each example, the number of its row. A row may have several examples, or none
    observed: dict[str, np.ndarray]

    def on(self, rows: np.ndarray) -> "Scores":
        kept = np.isin(self.rows, rows)
        if kept.all():
            return self
        return replace(self, rows=self.rows[kept], observed={key: own[kept] for key, own in self.observed.items()})


class Part(NamedTuple):
    """Of one chunk."""

    rows_read: int
    rows: np.ndarray  # counted from the chunk's first
    observed: dict[str, np.ndarray]
    tally: dict[str, Any]


def observe_rows(predictor: Predictor, piece: Piece) -> Iterator[Part]:
    encoder = predictor.task.encoder
    for chunk in chunks_to_score(encoder, piece):
        encoded = encoder.encode(chunk, "score")
        examples, rows = _traced(encoder, chunk, encoded)
        read = np.unique(chunk.rows)  # sampled negatives repeat their row
        observed = predictor.observe(examples) if len(examples) else {}
        yield Part(len(read), np.searchsorted(read, rows), observed, tally_of(encoded))


def _traced(encoder: Encoder, chunk: Chunk, encoded: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """The examples, and the row of each."""
    if not len(encoded):
        return encoded, chunk.rows[:0]
    joins_rows = type(encoder).examples_of is not Encoder.examples_of
    if len(encoded) == len(chunk) and not tally_of(encoded).get("rows_skipped") and not joins_rows:
        return encoded, chunk.rows
    if isinstance(encoder, RecommendingEncoder):  # its logs are too long to encode a row at a time
        return encoded, chunk.rows[encoder.targets.encode(chunk.table)["labels"][:, 0] == 1]
    by_row = [encoder.encode(row, "score") for row in chunk.cut(1)]
    by_row = [encoder.examples_of(own) if len(own) else own for own in by_row]
    examples = pa.concat_tables([own for own in by_row if len(own)]).combine_chunks()
    return examples, np.repeat(chunk.rows, list(map(len, by_row)))


def scores_from(name: str, task: Task, parts: Iterable[Part]) -> Scores:
    from scarabs.training.scoring import joined

    read, rows, observed, tally = 0, [], [], Counter[str]()
    for part in parts:
        tally.update(part.tally)
        if len(part.rows):
            rows.append(read + part.rows)
            observed.append(part.observed)
        read += part.rows_read
    warn_about_input(task, tally)
    if not rows:
        raise InputError("The input has no row that this model can score. Check its labels.")
    return Scores(name, task, read, np.concatenate(rows), joined(observed))
