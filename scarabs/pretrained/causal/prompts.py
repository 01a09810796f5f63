"""Asking a model: rows as the tokens of prompts, and the tokens that end an answer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.job import Generation
from scarabs.data.source import BadValue
from scarabs.pretrained.causal.chats.encoding import encoded
from scarabs.pretrained.causal.chats.formats import Reader, Row
from scarabs.pretrained.causal.chats.messages import Chat
from scarabs.pretrained.causal.chats.turns import ChatWriter, Segment
from scarabs.pretrained.causal.packing import ids_of

PROMPT_ROLES = ("messages", "prompt", "text")


@dataclass
class Prompter:
    writer: ChatWriter
    is_chat: bool  # whether text goes through the template, unless the settings say
    limit: int | None = None  # the longest sequence that the model takes
    settings: Generation = field(default_factory=Generation)
    thinks: bool = False  # whether the template is asked for reasoning, as in most of the training rows

    @property
    def tokenizer(self) -> Any:
        return self.writer.tokenizer

    @property
    def uses_template(self) -> bool:
        """For a prompt in plain text."""
        return self.is_chat if self.settings.chat is None else self.settings.chat

    def encode(self, table: pa.Table, columns: Mapping[str, str], ignored: Collection[str] = ()) -> list[np.ndarray]:
        return [self._prompt(row) for row in Reader(table, "predict", columns, ignored)]

    def _prompt(self, row: Row) -> np.ndarray:
        role = next(role for role in PROMPT_ROLES if role in row.layout)
        if isinstance(row.get(role), str | None) and not self.uses_template:
            tokens = self.tokens_of(row.prompt_text() if role == "prompt" else row.get(role) or "", is_plain=True)
        else:
            tokens = self.tokens_of(self._asking(row, role), is_plain=False)
        if self.limit and len(tokens) >= self.limit:
            problem = f"the prompt has {len(tokens):,} tokens, and the model takes {self.limit:,}. Shorten it."
            raise BadValue(row.number, problem, row.layout[role])
        return np.array(tokens, np.int32)

    def tokens_of(self, text: str, is_plain: bool) -> list[int]:
        """Of a text to continue, or else of what the template wrote."""
        tokens = ids_of(encoded(self.tokenizer, [Segment(text, False)], is_plain)).tolist()
        end = [self.tokenizer.eos_token_id]
        return (tokens[:-1] if is_plain and tokens[-1:] == end else tokens) or end

    def question_tokens(self, question: Chat | str, thinks: bool) -> np.ndarray:
        """Plain text is to be continued."""
        text = question if isinstance(question, str) else self.writer.prompt(question, thinks)
        return np.array(self.tokens_of(text, is_plain=isinstance(question, str)), np.int32)

    def _asking(self, row: Row, role: str) -> str:
        messages = row.messages(role, "user") if role != "prompt" and row.get(role) else row.asked()
        while len(messages) > 1 and messages[-1]["role"] == "assistant":  # a file with its answers
            messages.pop()
        with row.blame(role):
            return self.writer.prompt(row.chat(messages or [{"role": "user", "content": ""}]), self.thinks)

    def stops(self, model: Any) -> list[int]:
        tokenizer, own = self.tokenizer, model.generation_config.eos_token_id
        stops = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(self.writer.stops)]
        return list(dict.fromkeys(stops + ([] if own is None else own if isinstance(own, list) else [own])))

    def continued(
        self, model: Any, prompts: Sequence[Sequence[int]], write: Callable[[str], object] | None = None
    ) -> list[str]:
        from scarabs.pretrained.causal.generation import continued

        return continued(model, self.tokenizer, prompts, self.stops(model), self.settings, write)
