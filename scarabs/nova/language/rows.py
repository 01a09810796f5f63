"""The rows of a 0.1.2 language job as the engine's examples."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.job import Reading
from scarabs.data.inputs import open_sources
from scarabs.data.source import BadValue, column_of
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.log import logger
from scarabs.nova.rows import named_files, shares_of
from scarabs.pretrained.causal.packing import sequences_in, token_column
from scarabs.pretrained.causal.parts import LanguageTask
from scarabs.pretrained.causal.pretrain import PretrainTask
from scarabs.pretrained.causal.sft import SftTask
from scarabs.training.tasks.task import Findings, tally_of


@dataclass
class Reader:
    args: TaskArguments
    task: LanguageTask
    is_pretraining: bool
    formatting: Callable[[dict[str, Any]], str] | None = None
    learns_prompts: bool = False

    def examples(self, split: str, given: Any) -> Iterator[pa.Table]:
        """`given` stands in for the split's files."""
        if given is None:
            sources = named_files(self.args, split, for_language=True)
        else:
            rows = given.with_format("arrow")[:] if hasattr(given, "with_format") else given  # a Hugging Face Dataset
            sources = open_sources(rows, "ds_train" if split == "train" else "ds_eval", Reading())
        tally, findings, task = Counter[str](), Findings([], []), self.task
        for piece in (share.piece for share in shares_of(sources, split)):
            is_tokenized, task = "input_ids" in piece.source.columns, self._encoder(piece.source.columns)
            if not (is_tokenized or self.formatting):
                task.check_sources([piece.source], labelled=True)
            for chunk in piece.chunks(None, skip_blank_rows=True):
                with chunk.blame():
                    table = self._given(chunk.table) if is_tokenized else task.encode(self._texts(chunk.table), True)
                tally.update(tally_of(table) or {"kept": len(table)})
                if len(table):
                    yield _all_learnt(table) if self.learns_prompts else table.replace_schema_metadata()
        task.conclude({f"{split}_file": tally}, findings)
        for message in findings.warnings:
            logger.warning(f"🔔 {message}")

    def _encoder(self, columns: list[str]) -> LanguageTask:
        task, is_chat = self.task, {"messages", "prompt"}.intersection(columns)
        if isinstance(task, PretrainTask) or (is_chat and not (self.is_pretraining or self.formatting)):
            return task
        return SftTask(task.tokens, {}, task.max_length, "", is_chat=False)  # each text is learnt whole

    def _texts(self, table: pa.Table) -> pa.Table:
        if self.formatting:
            return pa.table({"text": [self.formatting(row) for row in table.to_pylist()]})
        if self.args.data_format != "text":
            return table
        lines = pc.utf8_rtrim(pc.split_pattern(column_of(table, "text"), "\n").flatten(), "\r")  # each is a row
        return pa.table({"text": lines.filter(pc.not_equal(pc.utf8_trim_whitespace(lines), ""))})

    def _given(self, table: pa.Table) -> pa.Table:
        """Rows that a program has tokenized itself."""
        sequences, size = [], len(self.task.tokens.tokenizer)
        for at, row in enumerate(table.to_pylist()):
            tokens = np.array(row["input_ids"] or [], np.int64)
            if not ((tokens >= 0) & (tokens < size)).all():
                raise BadValue(at, f"these are not all ids of the tokenizer, which has {size:,}.", "input_ids")
            learnt = np.array(row.get("labels") or tokens) >= 0
            for mask in ("attention_mask", "completion_mask", "assistant_masks"):
                learnt &= np.array(row.get(mask) or 1, bool)
            if learnt[1 : self.task.max_length].any():
                sequences.append(np.where(learnt, tokens, ~tokens)[: self.task.max_length])
        return pa.table({"tokens": token_column(sequences)})


def _all_learnt(table: pa.Table) -> pa.Table:
    return pa.table({"tokens": token_column([np.maximum(own, ~own) for own in sequences_in(table, "tokens")])})
