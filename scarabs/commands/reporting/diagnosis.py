"""What the best model does on held-out rows: its predictions, and some samples."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.hashing import shuffled
from scarabs.data.cache import Split
from scarabs.data.source import Chunk, Piece, Source
from scarabs.inference.predictor import Predictor
from scarabs.inference.schema import as_json
from scarabs.pretrained.causal.objective import NextTokens
from scarabs.pretrained.causal.other_models import is_reward_model
from scarabs.pretrained.causal.pretrain import DocumentEncoder
from scarabs.pretrained.causal.questions import questions_in
from scarabs.pretrained.text.masked_lm import MaskedTextEncoder
from scarabs.training.scoring import Observed, joined, observe
from scarabs.training.tasks.task import Task

# A report must stay a small part of a run's time.
MOST_ROWS, SECONDS = 20_000, 5.0
_RUN_ROWS = 256
_SAMPLES, _SAMPLE_TOKENS, _PROMPT_LETTERS = 3, 48, 120


@dataclass(frozen=True)
class Sample:
    rows: pa.Table
    observed: Observed
    rows_per_second: float

    @staticmethod
    def of(task: Task, model: Any, split: Split) -> "Sample":
        """Short runs of rows from all over the split, which may be sorted, until the rows or the time run out."""
        size, tables, parts = min(task.objective.scoring_batch_size, _RUN_ROWS), [], []
        order = shuffled(len(split), 0) if len(split) <= 50 * MOST_ROWS else None
        if order is None:
            order = (shuffled(len(split) // size, 0)[: MOST_ROWS // size, None] * size + np.arange(size)).ravel()
        rows, started = split.take(order[:MOST_ROWS]), time.monotonic()
        for start in range(0, len(rows), size):
            tables.append(rows.slice(start, size))
            parts += observe(task.objective, model, tables[-1:])
            if time.monotonic() > started + SECONDS:
                break
        scored = pa.concat_tables(tables)
        return Sample(scored, joined(parts), len(scored) / (time.monotonic() - started))


def samples_note(task: Task, split: str) -> str:
    note = f"The first rows of data.{split}."
    if isinstance(task.encoder, DocumentEncoder):
        note += f" A prompt is the first {_PROMPT_LETTERS} characters of a text."
    if task.pipeline_tag == "text-generation" and not _shows_rewards(task):
        note += f" An answer is stopped after {_SAMPLE_TOKENS} tokens."
    return note


def samples(task: Task, predictor: Predictor, source: Source) -> list[list[str]]:
    """A few raw rows with their predictions, header first."""
    columns = task.encoder.labelled_columns(source)
    chunk = next(next(Piece(source).chunks(skip_blank_rows=True)).cut(_SAMPLES))
    if _shows_rewards(task):
        return _graded_samples(task, predictor, chunk)
    table = chunk.table
    names = [name for name in columns if name in table.column_names]
    rows, options = table.select(names).to_pylist(), {}
    if task.pipeline_tag == "text-generation":
        options["max_new_tokens"] = _SAMPLE_TOKENS
    if isinstance(task.encoder, DocumentEncoder):
        rows = [{name: str(cell or "")[:_PROMPT_LETTERS] for name, cell in row.items()} for row in rows]
    if isinstance(task.encoder, MaskedTextEncoder):
        rows = [{name: task.encoder.with_a_mask(str(cell or "")) for name, cell in row.items()} for row in rows]
    found = predictor.predict(rows, **options)
    header = [*names, "prediction"] if "prediction" in found[0] and "prediction" not in names else list(found[0])
    return [header, *([_brief(row[name]) for name in header] for row in found)]


def _shows_rewards(task: Task) -> bool:
    """A reward model may be too large for the driver."""
    grading = task.objective.encoder.grading if isinstance(task.objective, NextTokens) else None
    return bool(grading and grading.score_names and not any(map(is_reward_model, grading.rewards)))


def _graded_samples(task: Task, predictor: Predictor, chunk: Chunk) -> list[list[str]]:
    objective = task.objective
    assert isinstance(objective, NextTokens) and objective.encoder.grading
    header = ["prompt", "expected", "answer", *objective.encoder.grading.score_names]
    examples = task.encoder.encode(chunk, "score")
    questions = [question for question in questions_in(examples) if question] if len(examples) else []
    found = objective.answerer(predictor.model).observe(questions)
    rows = zip(questions, found["texts"], found["scores"].round(4).tolist(), strict=True)
    return [header, *(list(map(_brief, [one.prompt, one.answer or "", text, *scores])) for one, text, scores in rows)]


def _brief(value: Any) -> str:
    text = value if isinstance(value, str) else as_json(value)
    return text if len(text) <= 600 else f"{text[:400]} [...] {text[-190:]}"
