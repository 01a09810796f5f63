"""The rows whose generated answers are scored: what the cache keeps of each for that."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.errors import quoted
from scarabs.data.cache import NOTE
from scarabs.data.formats.memory import as_json_value
from scarabs.data.source import AS_WRITTEN, BadValue, Chunk, column_of, python_values
from scarabs.pretrained.causal.chats.formats import Row
from scarabs.pretrained.causal.chats.messages import Chat
from scarabs.pretrained.causal.grading import Grading
from scarabs.pretrained.causal.matching import (
    MATCHES,
    THOUGHTS_STARTS,
    final_number,
    has_unclear_sign,
    is_several_numbers,
    without_thoughts,
)
from scarabs.pretrained.causal.packing import sequences_in, token_column

_PROMPT, _ABOUT, _CELLS = f"{NOTE}prompt", f"{NOTE}about", "cells"
_TOKENS_OF_A_MARK = 24  # at most, of one that starts the reasoning


class Question(NamedTuple):
    tokens: list[int]  # of the prompt
    cells: dict[str, Any]  # the arguments that the user's rewards may take
    place: str  # of the row
    prompt: Any  # text, or messages
    answer: str | None  # the row's own
    opening: str = ""  # the mark with which the prompt has started the answer's reasoning, if it has


class Questions:
    """Collects one entry for each example of a chunk, as columns."""

    def __init__(self, grading: Grading, chunk: Chunk, ignored: Collection[str], tokenizer: Any) -> None:
        self.grading, self.chunk, self.ignored, self.tokenizer = grading, chunk, ignored, tokenizer
        self.rows = _exact_rows(chunk) if grading.takes_cells else []
        self.entries: list[tuple[np.ndarray, str, str]] = []

    def skip(self, examples: int) -> None:
        self.entries += [(np.zeros(0, np.int32), "", "")] * examples

    def add(
        self, row: Row, tokens: np.ndarray, question: Chat | str, answer: str | None, answer_column: str | None = None
    ) -> None:
        """A reward's `answer` is the cell in `answer_column`, if there is one."""
        self._check(row, answer)
        prompt = question if isinstance(question, str) else question.messages
        if not isinstance(prompt, str) and [message["role"] for message in prompt] == ["user"]:
            prompt = prompt[0]["content"]
        end = self.tokenizer.backend_tokenizer.decode(tokens[-_TOKENS_OF_A_MARK:].tolist(), False).rstrip()
        opening = next(filter(end.endswith, THOUGHTS_STARTS), "")
        about = [self.chunk.piece.locate(int(self.chunk.rows[row.number])), prompt, answer, opening]
        cells = self._arguments(row, question, answer, answer_column) if self.grading.takes_cells else {}
        self.entries.append((tokens, json.dumps(about), json.dumps(cells, default=as_json_value)))

    def _arguments(self, row: Row, question: Chat | str, answer: str | None, column: str | None) -> dict[str, Any]:
        """Whether `prompt` is text or messages follows its column, so that it is the same for all rows of a file."""
        cells = self.rows[row.number]
        prompt: Any = question if isinstance(question, str) else question.messages
        if isinstance(row.get("prompt"), str):
            prompt = row.prompt_text()
        given = {"prompt": prompt, "answer": answer} | {name: cell for name, cell in cells.items() if cell is not None}
        given |= {"answer": cells[column]} if column else {}
        given = dict.fromkeys([*self.grading.needed_columns, *self.chunk.piece.source.columns]) | given
        return {name: cell for name, cell in given.items() if self.grading.takes(name, self.ignored)}

    def _check(self, row: Row, answer: str | None) -> None:
        """Such a row could never be rewarded."""
        if not (needing := [name for name in MATCHES if name in self.grading.score_names]):
            return
        if answer is None or not without_thoughts(answer):
            problem = (
                f"{needing[0]} needs the right answer, as text or a number. Add it, or name its column with "
                "data.columns.answer."
            )
            raise BadValue(row.number, problem)
        if "number_match" in needing and final_number(answer) is None:
            problem = (
                f"number_match finds no number in the answer {quoted(answer)}, or only part of a formula. Correct it, "
                "or write a reward of your own."
            )
            raise BadValue(row.number, problem)
        if "number_match" in needing and is_several_numbers(answer):
            problem = f"number_match reads the answer {quoted(answer)} as several numbers. Write one, as in 1200.5."
            raise BadValue(row.number, problem)
        if "number_match" in needing and has_unclear_sign(answer):
            problem = f"number_match cannot tell whether the answer {quoted(answer)} is negative. Write it as 3 or -3."
            raise BadValue(row.number, problem)

    def columns(self) -> dict[str, pa.Array]:
        prompts, abouts, cells = zip(*self.entries, strict=True) if self.entries else ((), (), ())
        columns = {_PROMPT: token_column(prompts), _ABOUT: pa.array(abouts, pa.large_string())}
        return columns | ({_CELLS: pa.array(cells, pa.large_string())} if self.grading.takes_cells else {})


def _exact_rows(chunk: Chunk) -> list[dict[str, Any]]:
    """Lists, objects and numbers are those that the user wrote, whatever the other rows hold."""
    table, renamed = chunk.table, chunk.piece.source.renamed
    columns = {name: python_values(column_of(table, name)) for name in table.column_names}
    written = columns.pop(AS_WRITTEN, ["{}"] * len(table))
    rows = [{name: cells[at] for name, cells in columns.items()} for at in range(len(table))]
    for row, text in zip(rows, written, strict=True):
        own = {renamed.get(name, name): cell for name, cell in json.loads(text).items()}
        row.update({name: cell for name, cell in own.items() if row.get(name) is not None})  # NaN stays a gap
    return rows


def questions_in(table: pa.Table) -> list[Question | None]:
    """`None` for an example that is not asked."""
    if _PROMPT not in table.column_names:
        return []
    all_cells = table[_CELLS].to_pylist() if _CELLS in table.column_names else ["{}"] * len(table)
    entries = zip(sequences_in(table, _PROMPT), all_cells, table[_ABOUT].to_pylist(), strict=True)
    return [
        Question(tokens.tolist(), json.loads(cells), *json.loads(about)) if about else None
        for tokens, cells, about in entries
    ]
