"""A text's class, its several labels, or its score."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cells import Cells
from scarabs.data.labels.outputs import OneOf
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.classifier import Classifier
from scarabs.pretrained.heads import TEXTS
from scarabs.pretrained.supervised import as_numbers
from scarabs.pretrained.text.kept_head import fit_to_head, head_names
from scarabs.pretrained.text.parts import MULTILINGUAL_ENCODER, SMALL_ENCODER, TextTask, model_inputs
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Findings, Graph, Use

if TYPE_CHECKING:
    import torch

    from scarabs.training.tasks.task import Batch

# The multilingual default has 250,000 tokens, so most of those in a training set occur only a few times. At the other
# weights' rate they would hardly learn which class they speak for. At 20 times that rate they lose their meaning.
_RARE_TOKENS_FACTOR = 3


class TextClassificationTask(Classifier, TextTask):
    name, head, default_model = "text_classification", TEXTS, SMALL_ENCODER
    inputs: ClassVar[Sequence[str]] = ("text",)
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 32, "learning_rate": 1e-4, "epochs": 3}
    stored: ClassVar[tuple[str, ...]] = (*TextTask.stored, "label", "counts_ends")
    truncates = True
    counts_ends = False  # an encoder-decoder wants as many end tokens in every row
    kept_head: Mapping[str, Any] = {}  # see `fit_to_head`
    token_rate_factor = 1

    def learn(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        self.counts_ends = self.start_config(job).is_encoder_decoder
        if job.model.name == MULTILINGUAL_ENCODER and len(self.inputs) == 1:
            self.token_rate_factor = _RARE_TOKENS_FACTOR
        found = self.learn_labels(job, shares, mapper, findings) | super().learn(job, shares, mapper, findings)
        if self.head == TEXTS:
            self.kept_head = fit_to_head(self, job, shares, findings)
            found["Labels"] = self.head_labels.summary()
        return found

    def learn_labels(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        """To a trained head with one output, whole numbers such as grades from 0 to 3 are scores, and no classes."""
        as_classes = Findings([], [])
        found = super().learn_labels(job, shares, mapper, as_classes)
        labels = self.head_labels
        are_grades = isinstance(labels, OneOf) and len(labels.names) > 2 and all(map(_is_whole_number, labels.names))
        if are_grades and not job.data.label_kinds and self.head == TEXTS and len(head_names(self, job)) == 1:
            del self.head_labels
            as_scores = job.updated(data={"label_kinds": {self.names[labels.roles[0]]: "number"}})
            return super().learn_labels(as_scores, shares, mapper, findings)
        findings.warnings.extend(as_classes.warnings)
        findings.notes.extend(as_classes.notes)
        return found

    def fitted(self) -> dict[str, Any]:
        return super().fitted() | ({"kept_head": self.kept_head} if self.kept_head else {})

    def describe(self, folder: Place) -> dict[str, Any]:
        return super().describe(folder) | {"token_rate_factor": self.token_rate_factor}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = super().restore(described, folder)
        task.kept_head = described.get("kept_head", {})
        task.token_rate_factor = described.get("token_rate_factor", 1)
        return task

    def tokenized(self, *texts: str, tally: Counter[Any] | None = None) -> Any:
        tokenizer = self.tokens.tokenizer
        encoded = tokenizer.backend_tokenizer.encode(*texts)
        tokens = encoded.ids or [tokenizer.pad_token_id]
        if self.counts_ends:
            end, added = tokenizer.eos_token_id, encoded.special_tokens_mask
            tokens = [token for token, is_added in zip(encoded.ids, added, strict=True) if is_added or token != end]
            tokens = tokens if end in tokens else [*tokens[: self.max_length - 1], end]
        if tally is not None:
            tally["truncated"] += len(tokens) >= self.max_length
            self.count_unknown(tokens, tally)
        return SimpleNamespace(tokens=tokens, types=encoded.type_ids)

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        targets = None if use == "predict" else self.head_labels.encode(cells)
        return [self.example(self.tokenized(*map(cells.text, self.inputs), tally=cells.tally), targets)]

    def outputs(self) -> dict[str, Any]:
        outputs = super().outputs() | {"pad_token_id": self.tokens.tokenizer.pad_token_id}  # a decoder looks for it
        if "one_logit" in self.kept_head:  # transformers' name for a sigmoid with cross-entropy
            outputs |= {"names": self.head_labels.names[1:], "problem_type": "multi_label_classification"}
        if "rows" in self.kept_head:
            outputs["rows"] = self.kept_head["rows"]
        return outputs

    def starts_trained(self, job: Job) -> bool:
        return bool(self.kept_head) or super().starts_trained(job)

    def adjust(self, model: Any, job: Job) -> None:
        from scarabs.pretrained.outputs import rescale_output

        if "rescaling" in self.kept_head:
            rescale_output(model, *self.kept_head["rescaling"])
        else:
            super().adjust(model, job)

    def _paced(self, model: Any, job: Job) -> Any:
        if self.token_rate_factor != 1:
            for table in model.get_input_embeddings().parameters():
                table.rate_factor = self.token_rate_factor
        return super()._paced(model, job)

    def _with_both_classes(self, logits: torch.Tensor) -> torch.Tensor:
        """The sigmoid of one logit is its softmax beside a logit of 0."""
        from torch.nn.functional import pad

        return pad(logits, (1, 0)) if "one_logit" in self.kept_head else logits

    def training_batch(self, rows: list[Example]) -> Batch:
        import torch

        return self.inputs_of(rows) | {"targets": torch.tensor([row["targets"] for row in rows])}

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return self.loss_of(self._with_both_classes(model(**model_inputs(batch)).logits), batch["targets"])

    def logits_of(self, model: Any, rows: Sequence[Example]) -> list[np.ndarray]:
        def run(inputs: Batch, _: Any) -> np.ndarray:
            return as_numbers(self._with_both_classes(model(**inputs).logits))

        return self.by_length(model, rows, run)

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        return self.head_labels.observe(np.array(self.logits_of(model, batch["rows"])), targets_of(batch["rows"]))

    def graph(self) -> Graph | None:
        backend = self.tokens.tokenizer.backend_tokenizer
        encoded = (backend.encode(*["a b " * words] * len(self.inputs)) for words in (3, 1, 2, 9, 5))
        rows = [self.example(SimpleNamespace(tokens=each.ids, types=each.type_ids)) for each in encoded]
        examples = pa.Table.from_pylist(rows, self.schema)
        return Graph(lambda table: self.inputs_of(table.to_pylist()), self._scores, examples)

    def _scores(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.head_labels.scores(self._with_both_classes(logits))


def _is_whole_number(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def targets_of(rows: list[Example]) -> np.ndarray | None:
    return np.array([row["targets"] for row in rows]) if rows[0]["targets"] else None
