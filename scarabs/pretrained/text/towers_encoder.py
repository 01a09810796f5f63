"""The texts of two towers, each tokenized alone and as sentence-transformers would."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cells import Cells
from scarabs.data.labels.classes import ClassLabel
from scarabs.data.labels.number import NumberLabel
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained import classifier
from scarabs.pretrained.text import pairs
from scarabs.pretrained.text.encoder import TextEncoder
from scarabs.pretrained.text.pairs import PAIRS, negative_columns, refuse_negatives
from scarabs.pretrained.text.sentence_files import SentenceModules, read_modules, write_modules
from scarabs.training.tasks.encoder import Findings, Use
from scarabs.training.tasks.objective import Batch
from scarabs.training.tasks.rows import Example

_POOLING_MODES = {"mean": "mean", "first": "cls"}  # each value of `model.pooling`, as sentence-transformers names it
MATCHES_FROM = 0.8  # on a scale from the lowest score to the highest
_NEGATIVE = "negative "  # the start of the role of each column of negatives


class TowersEncoder(TextEncoder):
    roles = PAIRS
    stored = (*TextEncoder.stored, "label", "counts_ends", "pooling", "objective")
    truncates = True
    label: dict[str, Any]  # empty where every pair matches
    head_labels = cached_property(classifier.stored_labels)
    objective: str  # as `train.loss`
    pooling: str | None  # as `model.pooling`, where that can name it
    modules: SentenceModules
    prompts: dict[str, str]  # by role
    width: int | None = None  # of the encoder's states; 0.2.0 did not store it
    _has_modules = False  # whether the job's model is one of sentence-transformers
    _stated_length: int | None = None  # by that model's files
    side: str | None = None  # the role whose prompt the texts get that are embedded, in place of predicting

    # Fitting

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        self._learn_modules(job)
        self._learn_prompts()
        self.width = self.model_source.start_config(job).get_text_config().hidden_size
        findings.add_columns(self._learn_labels(job, shares, mapper, findings))
        super().fit(job, shares, mapper, findings)
        for role, prompt in self.prompts.items():
            if prompt:
                findings.notes.append(f"The texts in {self.names[role]!r} get the model's prompt {prompt!r}.")
        findings.add_columns({"Vector": self.modules.summary()})

    def _learn_modules(self, job: Job) -> None:
        start = self.model_source.start(job)
        if found := read_modules(start):
            self.modules, self._stated_length = found
            self._has_modules = True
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
            self.prompts = dict(zip(self.roles.inputs, for_search, strict=True))
        else:
            self.prompts = dict.fromkeys(self.roles.inputs, self.modules.default_prompt)

    def _learn_labels(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        has_label = len(self.names) > len(self.roles.inputs)
        self.objective = job.train.loss or ("pairwise" if has_label else "in_batch")
        if self.objective == "pairwise":
            refuse_negatives(self.names, job, shares, "the loss pairwise")
        found = self._learn_label(job, shares, mapper, findings)
        if negatives := negative_columns(self.names, job, shares):
            self.names = self.names | {f"{_NEGATIVE}{name}": name for name in negatives}
            self._add_negatives_to_schema()
            found["Negatives"] = ", ".join(negatives)
        return found

    def _learn_label(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        self.label = {}
        if len(self.names) == len(self.roles.inputs):
            return {"Labels": "none: every pair matches"}
        labels = classifier.find_labels(self, job, shares, mapper)
        classifier.set_labels(self, labels)
        findings.warnings.extend(labels.doubts())
        has_two_classes = isinstance(labels, ClassLabel) and len(labels.classes) == 2
        if not (has_two_classes or isinstance(labels, NumberLabel)):
            raise InputError(f"Two towers learn a score or two classes, not {labels.summary()}. Use a cross-encoder.")
        return {"Labels": labels.summary()}

    @property
    def negative_roles(self) -> list[str]:
        return [role for role in self.names if role.startswith(_NEGATIVE)]

    def _add_negatives_to_schema(self) -> None:
        self.schema = self.schema.append(self.schema.field("second").with_name("negatives"))

    def usual_length(self) -> int:
        """Newer releases of sentence-transformers keep `max_seq_length` with the tokenizer."""
        if not self._has_modules:
            return self.default_length
        of_tokenizer = self.tokens.tokenizer.model_max_length
        is_a_limit = of_tokenizer < 1 << 30  # transformers writes 1e30 for none
        return self._stated_length or (of_tokenizer if is_a_limit else self.default_length)

    def fill_defaults(self, job: Job) -> Job:
        job = job.updated(model={"two_towers": True, "pooling": self.pooling}, train={"loss": self.objective})
        return super().fill_defaults(job)

    # Encoding

    def columns(self, labelled: bool) -> list[str]:
        """No file must have negatives."""
        negatives = [self.names[role] for role in self.negative_roles]
        return [name for name in super().columns(labelled) if name not in negatives]

    def labelled_columns(self, source: Source) -> list[str]:
        negatives = [self.names[role] for role in self.negative_roles]
        return [*self.columns(labelled=True), *(name for name in negatives if not source.lacks([name]))]

    def class_values(self) -> dict[str, dict[str, Any]]:
        return classifier.class_values(self) if self.label else {}

    def label_range(self) -> tuple[float, float]:
        """What the cosines 0 and 1 stand for."""
        score = self.head_labels if self.label else None
        return (score.lowest, score.highest) if isinstance(score, NumberLabel) else (0, 1)

    def tokenized_as(self, role: str, text: str, cells: Cells) -> Any:
        return self.tokenized(self._in_its_case(self.prompts[role] + text), tally=cells.tally)

    def _in_its_case(self, text: str) -> str:
        # Letter by letter, as the tokenizer would: `str.lower` has a form of its own for a final sigma.
        return "".join(map(str.lower, text)) if self.modules.lower_case else text

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        if self.side:
            return [self.example(self.tokenized_as(self.side, cells.text(self.roles.inputs[0]), cells))]
        targets = self.head_labels.encode_row(cells) if self.label and use != "predict" else None
        low, high = self.label_range()
        is_mismatch = targets and targets[0] < low + MATCHES_FROM * (high - low)
        if use == "train" and self.objective == "in_batch" and is_mismatch:
            cells.tally["unmatched"] += 1
            return []
        first, second = (self.tokenized_as(role, cells.text(role), cells) for role in self.roles.inputs)
        example = self.example(first, targets, use == "score") | {"second": second.tokens}
        if self.negative_roles and use != "predict":
            texts = [text for role in self.negative_roles for text in pairs.negatives_in(cells, role)]
            example["negatives"] = pairs.flattened(self.tokenized_as("sentence2", text, cells).tokens for text in texts)
        return [example]

    def remarks(self) -> Mapping[str, str]:
        return {**super().remarks(), "unmatched": "pairs do not match, and the loss in_batch leaves them out"}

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

    # Storing

    def fitted(self) -> dict[str, Any]:
        if not self.width:  # a run of 0.2.0 continues only with the identity that it had
            return super().fitted()
        return super().fitted() | {"modules": asdict(self.modules), "prompts": self.prompts, "width": self.width}

    def describe(self, folder: Place) -> dict[str, Any]:
        if self.width:
            write_modules(self.modules, folder, self.width, self.max_length)
        return super().describe(folder)

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        super().restore(described, folder)
        modules = described.get("modules") or {"pooling": [_POOLING_MODES[described["pooling"]]]}
        self.modules, self.width = SentenceModules(**modules), described.get("width")
        self.prompts = described.get("prompts", dict.fromkeys(self.roles.inputs, ""))
        if self.negative_roles:
            self._add_negatives_to_schema()
