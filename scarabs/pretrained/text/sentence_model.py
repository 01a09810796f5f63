"""The encoder of two towers, which gives a text the vector that sentence-transformers gives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cells import Cells
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.classifier import Classifier
from scarabs.pretrained.heads import ENCODER
from scarabs.pretrained.named import Named
from scarabs.pretrained.text import pairs
from scarabs.pretrained.text.parts import model_inputs
from scarabs.pretrained.text.sentence_files import SentenceModules, read_modules, write_modules
from scarabs.pretrained.text.text_matching import TextMatchingTask
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Findings

if TYPE_CHECKING:
    import torch

    from scarabs.training.tasks.task import Batch

_POOLING_MODES = {"mean": "mean", "first": "cls"}  # each value of `model.pooling`, as sentence-transformers names it


class SentenceEncoder(TextMatchingTask):
    head, two_towers = ENCODER, True
    stored = (*TextMatchingTask.stored, "pooling")
    pooling: str | None  # as `model.pooling`, where that can name it
    modules: SentenceModules
    prompts: dict[str, str]  # by role
    width: int | None = None  # of the encoder's states; 0.2.0 did not store it
    _has_modules = False  # whether the job's model is one of sentence-transformers
    _stated_length: int | None = None  # by that model's files

    # Preparing

    def learn(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        self._learn_modules(job)
        self._learn_prompts()
        self.width = self.start_config(job).get_text_config().hidden_size
        found = super().learn(job, shares, mapper, findings)
        for role, prompt in self.prompts.items():
            if prompt:
                findings.notes.append(f"The texts in {self.names[role]!r} get the model's prompt {prompt!r}.")
        return found | {"Vector": self.modules.summary()}

    def _learn_modules(self, job: Job) -> None:
        start = self.start(job)
        if found := read_modules(start):
            (self.modules, self._stated_length), self._has_modules = found, True
        else:
            self.modules = SentenceModules([_POOLING_MODES[start.record().get("pooling") or "mean"]])
        if job.model.pooling:
            if self.modules.layers and len(self.modules.pooling) > 1:
                raise InputError(
                    f"model.pooling gives one vector, and the layers of {start.name} take several. Remove it."
                )
            self.modules = replace(self.modules, pooling=[_POOLING_MODES[job.model.pooling]])
        self.pooling = next((name for name, mode in _POOLING_MODES.items() if self.modules.pooling == [mode]), None)

    def _learn_prompts(self) -> None:
        """Those of `encode_query` and `encode_document` where the first texts are queries, else that of `encode`."""
        for_search = self.modules.search_prompts()
        if self.names["sentence1"] in pairs.QUERY_NAMES and any(for_search):
            self.prompts = dict(zip(self.inputs, for_search, strict=True))
        else:
            self.prompts = dict.fromkeys(self.inputs, self.modules.default_prompt)

    def usual_length(self) -> int:
        """Newer releases of sentence-transformers keep `max_seq_length` with the tokenizer."""
        if not self._has_modules:
            return self.default_length
        of_tokenizer = self.tokens.tokenizer.model_max_length
        is_a_limit = of_tokenizer < 1 << 30  # transformers writes 1e30 for none
        return self._stated_length or (of_tokenizer if is_a_limit else self.default_length)

    def tokenized_as(self, role: str, text: str, cells: Cells) -> Any:
        return self.tokenized(self._in_its_case(self.prompts[role] + text), tally=cells.tally)

    def _in_its_case(self, text: str) -> str:
        # Letter by letter, as the tokenizer would: `str.lower` has a form of its own for a final sigma.
        return "".join(map(str.lower, text)) if self.modules.lower_case else text

    # Storing

    def fitted(self) -> dict[str, Any]:
        if not self.width:  # a run of 0.2.0 continues only with the identity that it had
            return super().fitted()
        return super().fitted() | {"modules": asdict(self.modules), "prompts": self.prompts, "width": self.width}

    def describe(self, folder: Place) -> dict[str, Any]:
        if self.width:
            write_modules(self.modules, folder, self.width, self.max_length)
        return super().describe(folder)

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = super().restore(described, folder)
        task.modules = SentenceModules(
            **described.get("modules") or {"pooling": [_POOLING_MODES[described["pooling"]]]}
        )
        task.prompts, task.width = described.get("prompts", dict.fromkeys(cls.inputs, "")), described.get("width")
        return task

    # The model, which has no head for the labels

    def outputs(self) -> dict[str, Any]:
        return {}

    def adjust(self, model: Any, job: Job) -> None:
        return

    def starts_trained(self, job: Job) -> bool:
        return self.is_trained

    def _paced(self, model: Any, job: Job) -> Any:
        return model

    def new_model(self, job: Job) -> Any:
        return self._with_layers(super().new_model(job), self.start(job))

    def load_model(self, folder: Path) -> Any:
        return self._with_layers(super().load_model(folder), Named(str(folder.resolve())))

    def continue_model(self, job: Job, folder: Path) -> Any:
        return self._with_layers(super().continue_model(job, folder), Named(str(folder.resolve())))

    def _with_layers(self, encoder: Any, source: Named) -> Any:
        from scarabs.pretrained.text.pooling import EncoderWithLayers

        return EncoderWithLayers(encoder, self.modules, source) if self.modules.layers else encoder

    def meet(self, model: Any, job: Job | None) -> None:
        super(Classifier, self).meet(model.encoder if self.modules.layers else model, job)

    # Vectors

    def texts_as(self, role: str, sequences: Sequence[list[int]]) -> list[Example]:
        """For `inputs_of`: each with the number of its first tokens that the pooling leaves out."""
        unpooled = 0
        if self.prompts[role] and not self.modules.pools_prompt:
            tokens = self.tokenized(self._in_its_case(self.prompts[role])).tokens
            unpooled = len(tokens) - 1 if tokens[-1] in self.tokens.tokenizer.all_special_ids else len(tokens)
        return [{"tokens": tokens, "unpooled": unpooled} for tokens in sequences]

    def inputs_of(self, sequences: Sequence[Example]) -> Batch:
        import torch

        inputs = super().inputs_of(sequences)
        mask, unpooled = inputs["attention_mask"], torch.tensor([text["unpooled"] for text in sequences])
        return inputs | {"pooling_mask": mask * (torch.arange(mask.shape[1]) >= unpooled[:, None])}

    def vectors_of(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        from torch.nn.functional import normalize

        from scarabs.pretrained.text.pooling import pooled

        if self.modules.layers:
            vectors = model(batch["pooling_mask"], **model_inputs(batch))
        else:
            vectors = pooled(model(**model_inputs(batch))[0], batch["pooling_mask"], self.modules.pooling)
        if self.modules.normalizes:
            vectors = normalize(vectors)
        return vectors[:, : self.modules.truncate_dim]
