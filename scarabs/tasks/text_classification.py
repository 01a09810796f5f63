"""A text's class, its several labels, or its score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from scarabs.data.cells import Cells
from scarabs.data.splits import Mapper, Share
from scarabs.job import Job
from scarabs.pretrained.heads import TEXTS
from scarabs.tasks.base import Findings, Graph, Use
from scarabs.tasks.classifier import Classifier
from scarabs.tasks.rows import Example
from scarabs.tasks.supervised import as_numbers
from scarabs.tasks.text import SMALL_ENCODER, TextTask, model_inputs

if TYPE_CHECKING:
    import torch

    from scarabs.tasks.base import Batch


class TextClassificationTask(Classifier, TextTask):
    name, head, default_model = "text_classification", TEXTS, SMALL_ENCODER
    inputs: ClassVar[Sequence[str]] = ("text",)
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 32, "learning_rate": 1e-4, "epochs": 3}
    stored: ClassVar[tuple[str, ...]] = (*TextTask.stored, "label", "counts_ends")
    truncates = True
    counts_ends = False  # an encoder-decoder wants as many end tokens in every row

    def learn(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        self.counts_ends = self.start_config(job).is_encoder_decoder
        return self.learn_labels(job, shares, mapper, findings) | super().learn(job, shares, mapper, findings)

    def tokenized(self, cells: Cells, *roles: str) -> Any:
        tokenizer = self.tokens.tokenizer
        encoded = tokenizer.backend_tokenizer.encode(*map(cells.text, roles))
        tokens = encoded.ids or [tokenizer.pad_token_id]
        if self.counts_ends:
            end, added = tokenizer.eos_token_id, encoded.special_tokens_mask
            tokens = [token for token, is_added in zip(encoded.ids, added, strict=True) if is_added or token != end]
            tokens = tokens if end in tokens else [*tokens[: self.max_length - 1], end]
        cells.tally["truncated"] += len(tokens) >= self.max_length
        self.count_unknown(tokens, cells.tally)
        return SimpleNamespace(tokens=tokens, types=encoded.type_ids)

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        targets = None if use == "predict" else self.head_labels.encode(cells)
        return [self.example(self.tokenized(cells, *self.inputs), targets)]

    def outputs(self) -> dict[str, Any]:
        return super().outputs() | {"pad_token_id": self.tokens.tokenizer.pad_token_id}  # a decoder looks for it

    def training_batch(self, rows: list[Example]) -> Batch:
        import torch

        return self.inputs_of(rows) | {"targets": torch.tensor([row["targets"] for row in rows])}

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return self.loss_of(model(**model_inputs(batch)).logits, batch["targets"])

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        logits = self.by_length(model, batch["rows"], lambda inputs, _: as_numbers(model(**inputs).logits))
        return self.head_labels.observe(np.array(logits), targets_of(batch["rows"]))

    def graph(self) -> Graph | None:
        backend = self.tokens.tokenizer.backend_tokenizer
        encoded = (backend.encode(*["a b " * words] * len(self.inputs)) for words in (3, 1, 2, 9, 5))
        rows = [self.example(SimpleNamespace(tokens=each.ids, types=each.type_ids)) for each in encoded]
        examples = pa.Table.from_pylist(rows, self.schema)
        return Graph(lambda table: self.inputs_of(table.to_pylist()), self.head_labels.scores, examples)


def targets_of(rows: list[Example]) -> np.ndarray | None:
    return np.array([row["targets"] for row in rows]) if rows[0]["targets"] else None
