"""Rows of prompts and answers as tokens, marked by whether the model should learn them."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.data.source import BadValue, column_of
from scarabs.errors import quoted
from scarabs.language.chat import BadChat, Message, Rendered, Template, is_learnt, messages_in, objects_in


class Rows:
    """A table's cells by their role, such as `prompt`, with errors that name the row and the user's column."""

    def __init__(self, table: pa.Table, columns: Mapping[str, str]) -> None:
        self.columns, self.size = columns, len(table)
        self.cells = {
            role: column_of(table, name).to_pylist() for role, name in columns.items() if name in table.column_names
        }

    @contextmanager
    def blame(self, row: int, role: str) -> Iterator[None]:
        try:
            yield
        except BadChat as bad:
            raise BadValue(row, str(bad), self.columns[role]) from None

    def has(self, row: int, role: str) -> bool:
        return role in self.cells and self.cells[role][row] is not None

    def get(self, row: int, role: str) -> Any:
        with self.blame(row, role):
            cell = objects_in(self.cells[role][row], of_tools=role == "tools") if role in self.cells else None
            if isinstance(cell, bytes):
                raise BadChat("these are bytes. Store the column as text.")
        # A column of sums' answers may well be numbers, and one fraction among them makes floats of all.
        cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        return json.dumps(cell) if isinstance(cell, int | float) else cell

    def messages(self, row: int, role: str, speaker: str | None) -> list[Message]:
        with self.blame(row, role):
            return messages_in(self.get(row, role), speaker)

    def with_system(self, row: int, messages: list[Message]) -> list[Message]:
        is_wanted = self.get(row, "system") and not (messages and messages[0]["role"] == "system")
        return self.messages(row, "system", "system") + messages if is_wanted else messages

    def tools(self, row: int) -> Any:
        tools = self.get(row, "tools")
        if tools in (None, "", "[]", []):
            return None
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise BadValue(row, f"{quoted(tools)} is not a list of functions. Write it as JSON.", self.columns["tools"])
        return tools


class Answers:
    """Encodes answers, and counts in `tally` those that are chats, plain text, empty, truncated or cut off."""

    def __init__(self, template: Template, max_length: int) -> None:
        self.template, self.tokenizer, self.max_length, self.tally = (
            template,
            template.tokenizer,
            max_length,
            Counter[str](),
        )

    def conversation(self, rows: Rows, row: int) -> np.ndarray | None:
        return self._chat(rows, row, "messages", [], rows.messages(row, "messages", None))

    def pair(self, rows: Rows, row: int) -> tuple[np.ndarray, np.ndarray] | None:
        cells = [rows.get(row, role) for role in ("chosen", "rejected")]
        are_texts = all(isinstance(cell, str) for cell in cells)
        if are_texts and all(cells) and not rows.get(row, "prompt") and cells[0][:8] != cells[1][:8]:
            problem = "these answers have no prompt, and do not start with one. Name it with data.columns.prompt."
            raise BadValue(row, problem, rows.columns["chosen"])
        chosen, rejected = (self.answer(rows, row, role, not are_texts) for role in ("chosen", "rejected"))
        if chosen is None or rejected is None:
            return None
        self.tally["alike"] += (are_alike := np.array_equal(chosen, rejected))
        return None if are_alike else (chosen, rejected)

    def answer(self, rows: Rows, row: int, role: str, is_chat: bool = False) -> np.ndarray | None:
        """`None` if nothing of it can be learnt."""
        prompt, answer = rows.get(row, "prompt"), rows.get(row, role)
        if not answer or (isinstance(answer, str) and not answer.strip()):
            self.tally["empty"] += 1
            return None
        is_chat = is_chat or isinstance(prompt, list | dict) or bool(rows.tools(row) or rows.get(row, "system"))
        if isinstance(answer, str) and not is_chat:
            self.tally.update(["plain", *["unasked"] * (prompt is None and "prompt" in rows.cells)])
            text = (prompt or "") + answer
            return self._tokens(Rendered(text, [(len(text) - len(answer), len(text))]), False)
        said, asked = rows.messages(row, role, "assistant"), rows.messages(row, "prompt", "user") if prompt else []
        if said[0]["role"] == "assistant" and asked:
            return self._chat(rows, row, role, asked, said)
        # The answer comes with its conversation, of which only the last turn counts. It may repeat the prompt.
        before = [turn for turn in asked if turn not in said]
        return self._chat(rows, row, role, before + said[:-1], said[-1:])

    def _chat(self, rows: Rows, row: int, role: str, asked: list[Message], said: list[Message]) -> np.ndarray | None:
        if not any(map(is_learnt, said)):
            self.tally["empty"] += 1
            return None
        messages = rows.with_system(row, asked + said)
        self.tally["chats"] += 1
        with rows.blame(row, role):
            return self._tokens(self.template.render(messages, rows.tools(row), len(messages) - len(said)), True)

    def _tokens(self, rendered: Rendered, is_chat: bool) -> np.ndarray | None:
        """A token that straddles the start of an answer is part of it."""
        encoded = self.tokenizer.backend_tokenizer.encode(rendered.text, add_special_tokens=not is_chat)
        tokens, (starts, ends) = np.array(encoded.ids, np.int32), np.array(encoded.offsets).reshape(-1, 2).T
        learnt = np.zeros(len(tokens), bool)
        for start, end in rendered.spans:
            learnt |= ((ends > start) | ((starts == start) & (starts > 0))) & (starts < end)
        if not is_chat:
            is_ended = len(tokens) and tokens[-1] == self.tokenizer.eos_token_id
            kept = slice(-1 if is_ended else None)
            tokens, learnt = np.append(tokens[kept], self.tokenizer.eos_token_id), np.append(learnt[kept], True)
        counted = np.flatnonzero(learnt[1 : self.max_length]) + 1
        if not len(counted):
            self.tally["cut off"] += 1
            return None
        self.tally["truncated"] += bool(learnt[self.max_length :].any())
        return np.where(learnt, tokens, ~tokens)[: counted[-1] + 1].astype(np.int32)


def reported(tallies: Mapping[str, Mapping[str, int]], max_length: int) -> Sequence[str]:
    problems = {
        "truncated": f"lost their end to data.max_length ({max_length:,})",
        "cut off": f"were left out, since they start beyond data.max_length ({max_length:,})",
        "alike": "were left out as the same as their rival, as far as data.max_length goes",
        "unasked": "have no prompt, and are learnt without one",
        "empty": "were left out as empty",
    }
    return [
        f"Of the answers in the {split} rows, {tally[key]:,} {problem}."
        for split, tally in tallies.items()
        for key, problem in problems.items()
        if tally.get(key)
    ]
