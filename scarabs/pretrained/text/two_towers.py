"""Matching by the cosine of two texts' own vectors, from one encoder (Reimers and Gurevych 2019)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cache import Split, matrix_column
from scarabs.data.cells import Cells
from scarabs.data.labels.outputs import OneOf, Score
from scarabs.data.loader import Examples
from scarabs.data.source import Source
from scarabs.data.split_samples import cells_in
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.supervised import as_numbers, objects
from scarabs.pretrained.text import pairs
from scarabs.pretrained.text.sentence_model import SentenceEncoder
from scarabs.pretrained.text.text_classification import targets_of
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Findings, Task, Use

if TYPE_CHECKING:
    import torch

    from scarabs.training.tasks.task import Batch

SCALE = 20  # of cosines, as logits (Henderson et al. 2017; Gao et al. 2021)
MATCHES_FROM = 0.8  # on a scale from the lowest score to the highest
_QUERIES_AT_ONCE = 1024
_NEGATIVE = "negative "  # the start of the role of each column of negatives


class TwoTowersTask(SentenceEncoder):
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 32, "learning_rate": 3e-5, "epochs": 2}
    stored = (*SentenceEncoder.stored, "objective")
    objective: str
    side: str | None = None  # the role whose prompt the texts get that are embedded, in place of predicting

    def learn_labels(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        has_label = len(self.names) > len(self.inputs)
        self.objective = job.train.loss or ("pairwise" if has_label else "in_batch")
        if self.objective == "pairwise":
            self.refuse_negatives(job, shares, "the loss pairwise")
        found = self._learn_label(job, shares, mapper, findings)
        if negatives := self.negative_columns(job, shares):
            self.names = self.names | {f"{_NEGATIVE}{name}": name for name in negatives}
            self._add_negatives_to_schema()
            found["Negatives"] = ", ".join(negatives)
        return found

    def _learn_label(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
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
    def _negative_roles(self) -> list[str]:
        return [role for role in self.names if role.startswith(_NEGATIVE)]

    def _add_negatives_to_schema(self) -> None:
        self.schema = self.schema.append(self.schema.field("second").with_name("negatives"))

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = super().restore(described, folder)
        if task._negative_roles:
            task._add_negatives_to_schema()
        return task

    def columns(self, labelled: bool) -> list[str]:
        """No file must have negatives."""
        negatives = [self.names[role] for role in self._negative_roles]
        return [name for name in super().columns(labelled) if name not in negatives]

    def labelled_columns(self, source: Source) -> list[str]:
        negatives = [self.names[role] for role in self._negative_roles]
        return [*self.columns(labelled=True), *(name for name in negatives if not source.lacks([name]))]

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
            return [self.example(self.tokenized_as(self.side, cells.text(self.inputs[0]), cells))]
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
        first, second = (self.tokenized_as(role, cells.text(role), cells) for role in self.inputs)
        example = self.example(first, targets, use == "score") | {"second": second.tokens}
        if self._negative_roles and use != "predict":
            texts = [text for role in self._negative_roles for text in pairs.negatives_in(cells, role)]
            example["negatives"] = pairs.flattened(self.tokenized_as("sentence2", text, cells).tokens for text in texts)
        return [example]

    def remarks(self) -> Mapping[str, str]:
        return {**super().remarks(), "unmatched": "pairs do not match, and the loss in_batch leaves them out"}

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        if job.train.class_weights or job.train.label_smoothing:
            raise InputError("Two towers take neither train.class_weights nor train.label_smoothing. Remove it.")
        job = job.updated(model={"two_towers": True, "pooling": self.pooling}, train={"loss": self.objective})
        return super().settle(job, examples, origin)

    def token_count(self, examples: Examples) -> int:
        return sum(len(text["tokens"]) for text in self._texts_of(examples.table.to_pylist()))

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        return [examples] if self.objective == "in_batch" else super().passes(examples, size)

    def _texts_of(self, rows: Sequence[Example]) -> list[Example]:
        """The rows' first texts, then their second texts, then their negatives."""
        seconds = [row["second"] for row in rows]
        negatives = [tokens for row in rows for tokens in pairs.unflattened(row.get("negatives"))]
        firsts = self.texts_as("sentence1", [row["tokens"] for row in rows])
        return firsts + self.texts_as("sentence2", seconds + negatives)

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        import torch

        def collate(examples: Examples, epoch: int) -> Batch:
            rows = examples.table.to_pylist()
            batch = self.inputs_of(self._texts_of(rows))
            if self.objective == "pairwise":
                return batch | {"targets": torch.tensor([row["targets"][0] for row in rows])}
            whole, own = (examples.whole or examples).table, range(examples.start, examples.start + len(rows))
            places, barred = map(torch.from_numpy, pairs.candidates_of(whole.to_pylist(), own))
            return batch | {"places": places, "barred": barred, "counts": not examples.stand_in}

        return collate

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        import torch

        from scarabs.training.world import added_with_gradients

        vectors = torch.nn.functional.normalize(self.vectors_of(model, batch))
        if self.objective == "pairwise":
            (first, second), (low, high) = vectors.chunk(2), self._range()
            return ((first * second).sum(1) - (batch["targets"] - low) / (high - low)).square().sum()
        rows, candidate_count = batch["barred"].shape
        first, own_candidates = vectors[:rows], vectors[rows:] * batch["counts"]
        # Each worker puts its own candidates in their places, so that the sum holds those of the whole batch.
        room = vectors.new_zeros(candidate_count, vectors.shape[1])
        candidates = added_with_gradients(room.index_copy(0, batch["places"], own_candidates))
        with torch.autocast(first.device.type, enabled=False):
            logits = (SCALE * first @ candidates.T).masked_fill(batch["barred"], -torch.inf)
        return torch.nn.functional.cross_entropy(logits, batch["places"][:rows], reduction="sum")

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        rows, (low, high) = batch["rows"], self._range()
        texts = self.texts_as(self.side, [row["tokens"] for row in rows]) if self.side else self._texts_of(rows)
        vectors = np.array(self.by_length(model, texts, lambda inputs, _: as_numbers(self.vectors_of(model, inputs))))
        if self.side:
            return {"vectors": vectors}
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        first, second, negatives = np.split(vectors, [len(rows), 2 * len(rows)])
        cosines = (first * second).sum(1, keepdims=True)
        if not self.label:
            is_scored = rows[0]["about"]
            return {"cosine": cosines[:, 0]} | (_for_ranking(rows, first, second, negatives) if is_scored else {})
        if isinstance(self.head_labels, Score):
            return self.head_labels.observe(low + (high - low) * cosines, targets_of(rows))
        return self.head_labels.observe(np.hstack([0 * cosines, SCALE / 2 * (cosines - 0.5)]), targets_of(rows))

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        """Without labels, each first text must find its own among all the distinct second ones and negatives."""
        if self.label:
            return super().metrics(observed)
        keys, vectors = observed["keys"], observed["second"]
        if "negatives" in observed:
            keys = np.concatenate([keys, *observed["negative_keys"]])
            vectors = np.concatenate([vectors, *observed["negatives"]])
        _, distinct, places = np.unique(keys, return_index=True, return_inverse=True)
        candidates, own, ranks = vectors[distinct], places[: len(observed["first"])], []
        for start in range(0, len(own), _QUERIES_AT_ONCE):
            scores = observed["first"][start : start + _QUERIES_AT_ONCE] @ candidates.T
            ranks += list((scores >= np.take_along_axis(scores, own[start : start + len(scores), None], 1)).sum(1))
        return {"accuracy": metrics.mean(np.equal(ranks, 1)), "mrr": metrics.mean(1 / np.array(ranks))}

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None]:
        """Without labels, the candidates in a random order."""
        if self.label:
            return super().baseline(train, valid)
        keys = set(map(_key, cells_in(valid, "second", self.window_rows())))
        if self._negative_roles:
            for negatives in cells_in(valid, "negatives", self.window_rows()):
                keys.update(map(_key, pairs.unflattened(negatives)))
        return {"accuracy": 1 / len(keys), "mrr": metrics.mean(1 / np.arange(1, len(keys) + 1))}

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
        """`side` is any column. Its texts are queries if it is named as the first texts were, or as queries are."""
        task = copy.copy(self)
        task.side = "sentence1" if side in (self.names["sentence1"], *pairs.QUERY_NAMES) else "sentence2"
        task.names = {self.inputs[0]: side}
        return task


def _key(tokens: Sequence[int]) -> int:
    return hash(tuple(tokens))


def _for_ranking(
    rows: Sequence[Example], first: np.ndarray, second: np.ndarray, negatives: np.ndarray
) -> dict[str, np.ndarray]:
    """Each row's vectors, with keys that tell which candidates are the same text."""
    observed = {"first": first, "second": second, "keys": np.array([_key(row["second"]) for row in rows])}
    if "negatives" in rows[0]:
        keys = [np.array(list(map(_key, pairs.unflattened(row["negatives"]))), np.int64) for row in rows]
        observed["negative_keys"] = objects(keys)
        observed["negatives"] = objects(np.split(negatives, np.cumsum(list(map(len, keys)))[:-1]))
    return observed
