"""Matching by the cosine of two texts' own vectors, from one encoder (Reimers and Gurevych 2019)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from scarabs import metrics
from scarabs.data.cache import Split, matrix_column
from scarabs.data.cells import Cells
from scarabs.data.loader import Examples
from scarabs.data.splits import Mapper, Share
from scarabs.errors import InputError
from scarabs.job import Job
from scarabs.labels.outputs import OneOf, Score
from scarabs.pretrained.heads import ENCODER
from scarabs.tasks.base import Findings, Task, Use
from scarabs.tasks.classifier import Classifier
from scarabs.tasks.origin import Origin
from scarabs.tasks.rows import Example
from scarabs.tasks.samples import cells_in
from scarabs.tasks.supervised import as_numbers
from scarabs.tasks.text import model_inputs
from scarabs.tasks.text_classification import targets_of
from scarabs.tasks.text_matching import TextMatchingTask

if TYPE_CHECKING:
    import torch

    from scarabs.tasks.base import Batch

SCALE = 20  # of cosines, as logits (Henderson et al. 2017; Gao et al. 2021)
MATCHES_FROM = 0.8  # on a scale from the lowest score to the highest
_QUERIES_AT_ONCE = 1024


class TwoTowersTask(TextMatchingTask):
    head, two_towers = ENCODER, True
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 32, "learning_rate": 3e-5, "epochs": 2}
    stored = (*TextMatchingTask.stored, "pooling", "objective")
    pooling: str
    objective: str
    side: str | None = None  # the role that is embedded, in place of predicting

    def learn_labels(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        earlier = self.start(job).record()
        self.pooling, self.objective = job.model.pooling or earlier.get("pooling", "mean"), job.train.loss or "pairwise"
        self.label = {}
        if len(self.names) == len(self.inputs):
            return {"Labels": "none: every pair matches"}
        found = super().learn_labels(job, shares, mapper, findings)
        if not (
            isinstance(self.head_labels, Score) or (self.label["kind"] == "class" and len(self.label["names"]) == 2)
        ):
            raise InputError(f"Two towers learn a score or two classes, not {found['Labels']}. Use a cross-encoder.")
        return found

    @property
    def metric_signs(self) -> Mapping[str, int]:  # type: ignore[override]
        if not self.label:
            return {"accuracy": 1, "mrr": 1}
        is_ranked = self.objective == "in_batch" and isinstance(self.head_labels, OneOf)
        return ({"roc_auc": 1} if is_ranked else {}) | self.head_labels.signs

    def _range(self) -> tuple[float, float]:
        """What the cosines 0 and 1 stand for."""
        score = self.head_labels if self.label else None
        return (score.lowest, score.highest) if isinstance(score, Score) else (0, 1)

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        if self.side:
            return [self.example(self.tokenized(cells, self.side))]
        targets, (low, high) = (
            self.head_labels.encode(cells) if self.label and use != "predict" else None,
            self._range(),
        )
        if (
            use == "train"
            and self.objective == "in_batch"
            and targets
            and targets[0] < low + MATCHES_FROM * (high - low)
        ):
            cells.tally["unmatched"] += 1
            return []
        first, second = (self.tokenized(cells, role) for role in self.inputs)
        return [self.example(first, targets, use == "score") | {"second": second.tokens}]

    def remarks(self) -> Mapping[str, str]:
        return {**super().remarks(), "unmatched": "pairs do not match, and the loss in_batch leaves them out"}

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        if job.train.class_weights or job.train.label_smoothing:
            raise InputError("Two towers take neither train.class_weights nor train.label_smoothing. Remove it.")
        job = job.updated(model={"two_towers": True, "pooling": self.pooling}, train={"loss": self.objective})
        return super().settle(job, examples, origin)

    # The encoder has no head for the labels.

    def outputs(self) -> dict[str, Any]:
        return {}

    def adjust(self, model: Any, job: Job) -> None:
        return

    def starts_trained(self, job: Job) -> bool:
        return self.is_trained

    def _paced(self, model: Any, job: Job) -> Any:
        return model

    def meet(self, model: Any, job: Job | None) -> None:
        super(Classifier, self).meet(model, job)

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        return [examples] if self.objective == "in_batch" else super().passes(examples, size)

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        import torch

        def collate(examples: Examples, epoch: int) -> Batch:
            rows = examples.table.to_pylist()
            batch = self.inputs_of(rows + [{"tokens": row["second"]} for row in rows])
            if self.objective == "pairwise":
                return batch | {"targets": torch.tensor([row["targets"][0] for row in rows])}
            whole, own = (examples.whole or examples).table, examples.start + np.arange(len(rows))
            # Another row with either of this one's texts is no counter-example.
            numbers = [_numbered(whole[name].to_pylist()) for name in ("tokens", "second")]
            barred = np.logical_or(*(column[own, None] == column for column in numbers))
            barred[np.arange(len(own)), own] = False
            return batch | {"own": torch.tensor(own), "barred": torch.tensor(barred), "counts": not examples.stand_in}

        return collate

    def _vectors(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        from torch.nn.functional import normalize

        states = model(**model_inputs(batch))[0].float()
        return normalize(
            states[:, 0] if self.pooling == "first" else (states * batch["attention_mask"][..., None]).sum(1)
        )

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        import torch

        from scarabs.world import added_with_gradients

        (first, second), (low, high) = self._vectors(model, batch).chunk(2), self._range()
        if self.objective == "pairwise":
            return ((first * second).sum(1) - (batch["targets"] - low) / (high - low)).square().sum()
        room = second.new_zeros(batch["barred"].shape[1], second.shape[1])
        seconds = added_with_gradients(room.index_copy(0, batch["own"], second * batch["counts"]))
        with torch.autocast(first.device.type, enabled=False):
            logits = (SCALE * first @ seconds.T).masked_fill(batch["barred"], -torch.inf)
        return torch.nn.functional.cross_entropy(logits, batch["own"], reduction="sum")

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        rows, (low, high) = batch["rows"], self._range()
        texts = rows + [{"tokens": row["second"]} for row in rows if not self.side]
        vectors = np.array(self.by_length(model, texts, lambda inputs, _: as_numbers(self._vectors(model, inputs))))
        if self.side:
            return {"vectors": vectors}
        first, second = np.split(vectors, 2)
        cosines = (first * second).sum(1, keepdims=True)
        if not self.label:
            keys = np.array([hash(tuple(row["second"])) for row in rows])
            return {"cosine": cosines[:, 0]} | (
                {"first": first, "second": second, "keys": keys} if rows[0]["about"] else {}
            )
        if isinstance(self.head_labels, Score):
            return self.head_labels.observe(low + (high - low) * cosines, targets_of(rows))
        return self.head_labels.observe(np.hstack([0 * cosines, SCALE / 2 * (cosines - 0.5)]), targets_of(rows))

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        """Without labels, each first text must find its own among all the distinct second ones."""
        if self.label:
            return super().metrics(observed)
        _, distinct, own = np.unique(observed["keys"], return_index=True, return_inverse=True)
        candidates, ranks = observed["second"][distinct], []
        for start in range(0, len(own), _QUERIES_AT_ONCE):
            scores = observed["first"][start : start + _QUERIES_AT_ONCE] @ candidates.T
            ranks += list((scores >= np.take_along_axis(scores, own[start : start + len(scores), None], 1)).sum(1))
        return {"accuracy": metrics.mean(np.equal(ranks, 1)), "mrr": metrics.mean(1 / np.array(ranks))}

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None]:
        """Without labels, the second texts in a random order."""
        if self.label:
            return super().baseline(train, valid)
        candidates = len({hash(tuple(tokens)) for tokens in cells_in(valid, "second", self.window_rows())})
        return {"accuracy": 1 / candidates, "mrr": metrics.mean(1 / np.arange(1, candidates + 1))}

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        if self.side:
            return pa.table({"vector": matrix_column(observed["vectors"])})
        return super().predictions(observed) if self.label else pa.table({"prediction": observed["cosine"]})

    def truths(self, observed: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return super().truths(observed) if self.label else {}

    def positives(self) -> dict[str, Any]:
        return {}

    def graph(self) -> None:
        return None

    def vectors(self, side: str, has_input: bool) -> Task:
        task = copy.copy(self)
        task.side, task.names = self.inputs[0], {self.inputs[0]: side}
        return task


def _numbered(sequences: list[list[int]]) -> np.ndarray:
    numbers: dict[tuple[int, ...], int] = {}
    return np.array([numbers.setdefault(tuple(tokens), len(numbers)) for tokens in sequences])
