"""Batches of texts, each padded to its own longest."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.job import Job
from scarabs.data.loader import Examples
from scarabs.pretrained.text.spans.windows import Tokenized, Window
from scarabs.training.tasks.objective import Batch, Objective
from scarabs.training.tasks.rows import Example

if TYPE_CHECKING:
    import torch


IGNORED = -100  # a target that cross_entropy passes over
_TOKENS_IN_A_PASS = 8192
_TOKENS_SCORED_AT_ONCE = {"cpu": 2048, "cuda": 32_768}


class TextObjective(Objective):
    """What the objectives on a `TextEncoder`'s examples share."""

    def lengths(self, table: pa.Table) -> np.ndarray:
        return lengths(table)

    def token_count(self, examples: Examples) -> int:
        return token_count(examples)

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        return passes(examples, size)

    def collate(self, table: pa.Table) -> Batch:
        return scoring_batch(table)

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        return lambda examples, epoch: self.training_batch(examples.table.to_pylist())

    def training_batch(self, rows: list[Example]) -> Batch:
        return self.encoder.inputs_of(rows) | {"targets": padded([row["targets"] for row in rows], IGNORED)}


def lengths(table: pa.Table) -> np.ndarray:
    first, second = (pc.list_value_length(table[name]).fill_null(0).to_numpy() for name in ("tokens", "second"))
    return np.maximum(first, second)


def token_count(examples: Examples) -> int:
    return sum(len(pc.list_flatten(examples.table[name])) for name in ("tokens", "second"))


def passes(examples: Examples, size: int | None) -> list[Examples]:
    return examples.cut(size or max(_TOKENS_IN_A_PASS // int(lengths(examples.table).max()), 1))


def scoring_batch(table: pa.Table) -> Batch:
    """Rows are scored through `by_length`, so they become tensors only there."""
    return {"rows": [row | {"about": json.loads(row["about"] or "null")} for row in table.to_pylist()]}


def by_length(
    encoder: Any, model: Any, sequences: Sequence[Example], run: Callable[[Batch, list[Example]], Any], copies: int = 1
) -> list[Any]:
    """What `run` gives for each sequence, from passes over similar lengths."""
    from scarabs.training.world import on_device

    found: list[Any] = [None] * len(sequences)
    most = _TOKENS_SCORED_AT_ONCE.get(model.device.type, 2048) // copies
    for group in _groups([len(sequence["tokens"]) for sequence in sequences], most):
        own = [sequences[at] for at in group]
        for at, result in zip(group, run(on_device(encoder.inputs_of(own), model.device), own), strict=True):
            found[at] = result
    return found


def by_window(
    encoder: Any, model: Any, rows: Sequence[Example], run: Callable[[Batch, list[Window]], Any]
) -> list[list[tuple[Window, Any]]]:
    """For each row, the windows of its `whole` text, each with what `run` gives for it."""
    windows = [Tokenized(**row["whole"]).windows(encoder.max_length) for row in rows]
    flat = [{"tokens": one.tokens, "types": one.types, "window": one} for own in windows for one in own]
    found = iter(by_length(encoder, model, flat, lambda inputs, own: run(inputs, [one["window"] for one in own])))
    return [[(window, next(found)) for window in own] for own in windows]


def _groups(lengths: list[int], most_tokens: int) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    while order:
        size = max(most_tokens // lengths[order[0]], 1)
        yield order[:size]
        order = order[size:]


def padded(rows: Sequence[Sequence[Any] | np.ndarray], filler: int) -> torch.Tensor:
    import torch

    matrix = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for at, row in enumerate(rows):
        matrix[at, : len(row)] = row
    return torch.from_numpy(matrix)


def model_inputs(batch: Batch) -> Batch:
    return {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in batch}
