"""What the encoders of the language models share: a tokenizer, and the prompts that `predict` answers."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import listed
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Generation, Job
from scarabs.core.settings.base import parse
from scarabs.core.storage import Place
from scarabs.data.inputs import require_columns
from scarabs.data.source import Chunk, Source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.causal.chats.formats import layouts_in
from scarabs.pretrained.causal.chats.turns import ChatWriter
from scarabs.pretrained.causal.grading import Grading
from scarabs.pretrained.causal.packing import ids_of, sequences_in, token_column
from scarabs.pretrained.causal.prompts import PROMPT_ROLES, Prompter
from scarabs.pretrained.heads import CAUSAL
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.named import longest_sequence, settled_length
from scarabs.pretrained.tokens import Tokens
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.checks import check_one_role_each
from scarabs.training.tasks.encoder import Encoder, Findings, Use
from scarabs.training.tasks.task import Task

DEFAULT_LENGTH = 1024
_TOKENS_IN_A_WINDOW = 1 << 25


class CausalEncoder(Encoder):
    model_source: Transformers
    reads = "documents"
    key_groups: Collection[str] = ("tokenizer",)
    token_columns: Sequence[str] = ("tokens",)  # of an example
    ignored: Sequence[str] = ()  # columns, and keys of messages
    untrained_markers: Sequence[int] = ()  # tokens of the template that the starting model has not learnt to write
    grading: Grading | None = None  # of generated answers, if any are to be scored
    tokens: Tokens
    max_length: int
    prompter: Prompter

    def use_tokenizer(self, tokens: Tokens, max_length: int, is_chat: bool) -> None:
        self.tokens, self.max_length = tokens, max_length
        self.prompter = Prompter(ChatWriter(tokens.tokenizer), is_chat)

    # Fitting

    def check_job(self, job: Job) -> None:
        check_one_role_each({"data.columns": list(job.data.columns.values()), "data.ignore": job.data.ignore})

    @abstractmethod
    def columns_in(self, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
        """Those that examples are made from. Refuses a source that has too few."""

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        for source in chain.from_iterable(sources.values()):
            self.require_roles([source], list(job.data.columns.values()))
            self.columns_in(source, self.roles.columns(job, source), job.data.ignore)

    def check_config(self, job: Job, config: Any) -> None:
        self._max_length(job, config)

    def _max_length(self, job: Job, config: Any) -> int:
        return settled_length(
            job.data.max_length, longest_sequence(config), DEFAULT_LENGTH, self.model_source.model_of(job)[0]
        )

    def fit_tokenizer(
        self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings, texts: Sequence[str] = ()
    ) -> None:
        """A new tokenizer learns from the columns `texts`."""
        named, config = self.model_source.start(job), self.model_source.start_config(job)
        if job.model.teacher and not (job.model.tokenizer or named.has_tokenizer):
            job = job.updated(model={"tokenizer": job.model.teacher})
        tokens, notes, warnings = Tokens.of_job(job, replace(named, head=CAUSAL), config, shares, texts, mapper)
        self.use_tokenizer(tokens, self._max_length(job, config), is_chat=False)
        findings.notes.extend(notes)
        findings.warnings.extend(warnings)
        findings.add_columns({"Tokens": f"{len(tokens.tokenizer):,}", "Length": f"{self.max_length:,}"})

    def fill_defaults(self, job: Job) -> Job:
        return job.updated(data={"max_length": self.max_length})

    # Encoding

    def columns(self, labelled: bool) -> list[str]:
        return []  # which of them are needed depends on the file

    def alternative_inputs(self) -> list[str]:
        return list(dict.fromkeys([*(self.names.get(role, role) for role in PROMPT_ROLES), *PROMPT_ROLES]))

    def labelled_columns(self, source: Source) -> list[str]:
        return self.columns_in(source, self.names, self.ignored)

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        for source in sources:
            if labelled:
                self.labelled_columns(source)
            elif not layouts_in(source.columns, "predict", self.names, self.ignored):
                names = self.alternative_inputs()
                require_columns([source], names[1:2], f"nor one of {listed(names[:3:2])}, for the model to continue")

    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        with chunk.blame():
            if use == "predict":
                return pa.table({"prompt": token_column(self.prompter.encode(chunk.table, self.names, self.ignored))})
            return self.encode_examples(chunk, use)

    @abstractmethod
    def encode_examples(self, chunk: Chunk, use: Use) -> pa.Table: ...

    def window_rows(self) -> int:
        return max(_TOKENS_IN_A_WINDOW // self.max_length, 1)

    def decode_example(self, example: pa.Table) -> list[tuple[str, bool]]:
        runs = []
        for tokens in (tokens for name in self.token_columns for tokens in sequences_in(example, name)):
            is_learnt = np.append(False, tokens[1:] >= 0)  # nothing comes before the first
            for places in np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(is_learnt)) + 1):
                text = self.tokens.tokenizer.decode(ids_of(tokens)[places].tolist())
                runs.append((text, bool(is_learnt[places[0]])))
            runs.append(("\n", False))
        return runs[:-1]

    def take_options(self, options: dict[str, Any]) -> None:
        given = {key: options.pop(key) for key in Generation.model_fields if key in options}
        self.prompter = replace(self.prompter, settings=parse(Generation, self.prompter.settings.model_dump() | given))

    # For the model

    def config_keys(self, config: Any) -> dict[str, Any]:
        return self.tokens.config_keys()

    def outputs(self) -> dict[str, Any]:
        return {}

    def new_tokens(self) -> list[int]:
        return self.tokens.new

    # Storing

    def fitted(self) -> dict[str, Any]:
        return {"columns": self.names, "max_length": self.max_length, "is_chat": self.prompter.is_chat}

    def identity(self) -> str:
        return fingerprint([self.fitted() | {"base": None}, self.tokens.digest()])  # stored runs know this digest

    def describe(self, folder: Place) -> dict[str, Any]:
        self.tokens.save(folder)
        return self.fitted() | {"new_tokens": self.tokens.new}

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        self.names = described["columns"]
        self.use_tokenizer(Tokens.load(folder, described["new_tokens"]), described["max_length"], described["is_chat"])


def prompter_of(task: Task) -> Prompter | None:
    """`None` for a task whose model writes no text."""
    writes_text = task.pipeline_tag == "text-generation"
    return task.encoder.prompter if writes_text and isinstance(task.encoder, CausalEncoder) else None
