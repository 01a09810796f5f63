"""Asking a model: rows as the tokens of prompts, and the tokens that end an answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.data.source import BadValue
from scarabs.job import Generation
from scarabs.language.chat import Template
from scarabs.language.examples import Rows

PROMPT_ROLES = ("messages", "prompt", "text")


@dataclass
class Prompter:
    template: Template
    is_chat: bool  # whether text goes through the template, unless the settings say
    limit: int | None = None  # the longest sequence that the model takes
    settings: Generation = field(default_factory=Generation)

    @property
    def tokenizer(self) -> Any:
        return self.template.tokenizer

    def encode(self, table: pa.Table, columns: Mapping[str, str]) -> list[np.ndarray]:
        rows = Rows(table, {role: columns.get(role, role) for role in (*PROMPT_ROLES, "system", "tools")})
        return [self._prompt(rows, row) for row in range(len(table))]

    def _prompt(self, rows: Rows, row: int) -> np.ndarray:
        role = next((role for role in PROMPT_ROLES if rows.has(row, role)), "prompt")
        tokenizer, cell = self.tokenizer, rows.get(row, role) or ""
        is_chat = self.is_chat if self.settings.chat is None else self.settings.chat
        if isinstance(cell, str) and not is_chat:
            tokens = tokenizer.backend_tokenizer.encode(cell).ids
            tokens = tokens[:-1] if tokens[-1:] == [tokenizer.eos_token_id] else tokens
        else:
            messages = rows.with_system(row, rows.messages(row, role, "user"))
            while len(messages) > 1 and messages[-1]["role"] == "assistant":  # a file with its answers
                messages.pop()
            with rows.blame(row, role):
                text = self.template.write(messages, rows.tools(row), for_answer=True)
            tokens = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
        if self.limit and len(tokens) >= self.limit:
            problem = f"the prompt has {len(tokens):,} tokens, and the model takes {self.limit:,}. Shorten it."
            raise BadValue(row, problem, rows.columns[role])
        return np.array(tokens or [tokenizer.eos_token_id], np.int32)

    def stops(self, model: Any) -> list[int]:
        tokenizer, marker, own = self.tokenizer, self.template.end_marker, model.generation_config.eos_token_id
        stops = [tokenizer.eos_token_id, *([tokenizer.convert_tokens_to_ids(marker)] if marker else [])]
        return list(dict.fromkeys(stops + ([] if own is None else own if isinstance(own, list) else [own])))

    def continued(
        self, model: Any, prompts: Sequence[Sequence[int]], write: Callable[[str], object] | None = None
    ) -> list[str]:
        from scarabs.language.generation import continued

        return continued(model, self.tokenizer, prompts, self.stops(model), self.settings, write)
