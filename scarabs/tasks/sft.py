"""Supervised fine-tuning: the answers to prompts, or the assistant's turns in conversations."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

import pyarrow as pa

from scarabs.data.source import Source
from scarabs.errors import InputError
from scarabs.language.examples import Answers, Rows, reported
from scarabs.language.packing import token_column
from scarabs.tasks.base import Findings, with_tally
from scarabs.tasks.language import LanguageTask
from scarabs.tasks.rules import LANGUAGE_METRICS


class SftTask(LanguageTask):
    name = "sft"
    metric_signs = LANGUAGE_METRICS[name]
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 16, "learning_rate": 2e-5, "epochs": 2}

    @classmethod
    def needed_roles(cls, source: Source, names: Mapping[str, str]) -> list[str]:
        return ["messages"] if names["messages"] in source.columns else ["prompt", "completion"]

    def encode_examples(self, table: pa.Table) -> pa.Table:
        rows, answers = Rows(table, self.names), Answers(self.template, self.max_length)
        encoded = [
            answers.conversation(rows, row) if rows.has(row, "messages") else answers.answer(rows, row, "completion")
            for row in range(len(table))
        ]
        kept = [tokens for tokens in encoded if tokens is not None]
        tally = {**answers.tally, "kept": len(kept), "rows_skipped": len(table) - len(kept)}
        return with_tally(pa.table({"tokens": token_column(kept)}), tally)

    def conclude(self, tallies: Mapping[str, Counter[str]], findings: Findings) -> None:
        findings.warnings.extend(problems := reported(tallies, self.max_length))
        if empty := [split for split, tally in tallies.items() if not tally["kept"]]:
            raise InputError(f"None of the {empty[0]} rows is left to use. {' '.join(problems)}")
        if "train" in tallies:
            self.prompter.is_chat = tallies["train"]["chats"] >= tallies["train"]["plain"]
            if not self.prompter.is_chat and self.tokens.tokenizer.chat_template:
                findings.notes.append(
                    "Prompts and answers in plain text are joined as they are, with no chat template."
                )
