"""Supervised fine-tuning: the answers to prompts, or the assistant's turns in conversations."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.source import Source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.causal.chats.examples import Answers, length_needed, notes_of, warnings_of
from scarabs.pretrained.causal.chats.formats import Layout, Reader, all_names, is_chat_format, layouts_in
from scarabs.pretrained.causal.chats.template import INSTRUCTION_TEMPLATE
from scarabs.pretrained.causal.packing import token_column
from scarabs.pretrained.causal.parts import DEFAULT_LENGTH, LanguageTask
from scarabs.pretrained.named import Named, longest_sequence
from scarabs.training.tasks.checks import LANGUAGE_METRICS
from scarabs.training.tasks.task import Findings, with_tally

_WITHOUT_A_LIMIT = 1 << 20  # tokens, for a model that states none


class SftTask(LanguageTask):
    name = "sft"
    metric_signs = LANGUAGE_METRICS[name]
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 16, "learning_rate": 2e-5, "epochs": 2}
    usual_roles: ClassVar[tuple[str, ...]] = ("prompt", "completion")
    is_all_chat = False  # whether prompts and answers in plain text go through the template too
    untrained_markers: Sequence[int] = ()  # tokens of the template that the starting model has not learnt to write
    _first_layout: Mapping[str, str] = {}  # of the training files
    _fits_length = False  # whether `max_length` is still the model's limit, and is to be lowered to the data's

    # Preparing

    @classmethod
    def _layouts(cls, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[Layout]:
        source.adopt([*names.values(), *all_names(cls.name)])
        if not (layouts := layouts_in(source.columns, cls.name, names, ignored)):
            cls.require_roles([source], [names.get(role, role) for role in cls.usual_roles])
            raise InputError(f"data.columns and data.ignore leave no prompt and answer in {source.name}. Correct them.")
        return layouts

    @classmethod
    def columns_in(cls, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(name for layout in cls._layouts(source, names, ignored) for name in layout.values()))

    @classmethod
    def fit(cls, job: Job, shares: Sequence[Share], mapper: Mapper) -> tuple[Self, Findings]:
        task, findings = super().fit(job, shares, mapper)
        task.ignored = job.data.ignore
        sources = {id(share.piece.source): share.piece.source for share in shares}.values()
        layouts = [layout for source in sources for layout in cls._layouts(source, task.names, task.ignored)]
        task._first_layout = layouts[0]
        has_chats = any(map(is_chat_format, layouts))
        if job.data.chat is None:
            is_chat_model = bool(task.start(job).record().get("is_chat"))  # as scarabs trained it
            task.is_all_chat = has_chats or is_chat_model or any(mapper(partial(_has_messages, task), shares))
        else:
            task.is_all_chat = job.data.chat
        tokenizer, are_texts = task.tokens.tokenizer, not any("messages" in layout for layout in layouts)
        if task.is_all_chat and (has_chats or job.data.chat) and are_texts and not tokenizer.chat_template:
            tokenizer.chat_template = INSTRUCTION_TEMPLATE
            findings.notes.append("The model has no chat template, so it gets one with Alpaca's headings.")
        if job.model.lora:
            task.untrained_markers = task._untrained_markers(task.start(job))
        if job.data.max_length is None:
            task.max_length, task._fits_length = longest_sequence(task.start_config(job)) or _WITHOUT_A_LIMIT, True
        return task, findings

    def _untrained_markers(self, start: Named) -> list[int]:
        """A base model stops at the end of a document, and has never written the token that ends a turn."""
        writer, tokenizer = self.prompter.writer, self.tokens.tokenizer
        known = set(start.stop_tokens() or [tokenizer.eos_token_id])
        if not start.record().get("is_chat", True):  # it lists the template's stops, but was trained on plain text
            known = {tokenizer.eos_token_id}
        if tokenizer.convert_tokens_to_ids(writer.stops[0]) in known:
            return []
        markers = tokenizer.convert_tokens_to_ids([*writer.template.turn_tokens, *writer.stops])
        return sorted(set(markers) - known - {tokenizer.bos_token_id})

    def _reading(self, table: pa.Table) -> tuple[Reader, Answers]:
        rows = Reader(table, self.name, self.names, self.ignored)
        return rows, Answers(self.prompter.writer, self.max_length, self.is_all_chat)

    def encode_examples(self, table: pa.Table) -> pa.Table:
        rows, answers = self._reading(table)
        by_row = [answers.examples(row) for row in rows]
        kept = [tokens for examples in by_row for tokens in examples]
        tally = {**answers.tally, "kept": len(kept), "rows_skipped": sum(not examples for examples in by_row)}
        return with_tally(pa.table({"tokens": token_column(kept)}), tally)

    def conclude(self, tallies: Mapping[str, Counter[str]], findings: Findings) -> None:
        findings.warnings.extend(problems := warnings_of(tallies, self.max_length))
        if empty := [split for split, tally in tallies.items() if not tally["kept"]]:
            raise InputError(f"None of the {empty[0]} rows is left to use. {' '.join(problems)}")
        # So that `predict` finds its prompts in a file like the first.
        asked = {role: name for role, name in self._first_layout.items() if role in ("messages", "prompt", "input")}
        self.names = {**asked, **self.names}
        if self._fits_length:
            self.max_length = min(max(length_needed(tallies), DEFAULT_LENGTH), self.max_length)
            findings.table[-1][-1] = f"{self.max_length:,}"
        if tally := tallies.get("train"):
            self.prompter.is_chat = tally["chats"] >= tally["plain"]
            self.untrained_markers = self.untrained_markers if tally["chats"] else ()
            self.prompter.thinks = 2 * tally["reasoned"] > tally["chats"]
            findings.notes.extend(notes_of(tally))
            if not self.prompter.is_chat and self.tokens.tokenizer.chat_template:
                findings.notes.append(
                    "Plain text is learnt as it is. To put it in the chat template, set data.chat=true."
                )

    # Storing

    def _described(self) -> dict[str, Any]:
        own = {"is_all_chat": self.is_all_chat, "thinks": self.prompter.thinks, "ignored": list(self.ignored)}
        return super()._described() | own | {"untrained_markers": list(self.untrained_markers)}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = super().restore(described, folder)
        task.is_all_chat, task.prompter.thinks = described.get("is_all_chat", False), described.get("thinks", False)
        task.ignored, task.untrained_markers = described.get("ignored", ()), described.get("untrained_markers", ())
        return task

    # Training

    def tokens_to_train(self) -> list[int]:
        return sorted({*self.new_tokens(), *self.untrained_markers})


def _has_messages(task: SftTask, share: Share) -> bool:
    for _, chunk in share.chunks(task.labelled_columns(share.piece.source)):
        with chunk.blame():
            for row in Reader(chunk.table, task.name, task.names, task.ignored):
                if any(isinstance(row.get(role), list | dict) for role in ("prompt", *task.usual_roles)):
                    return True
    return False
