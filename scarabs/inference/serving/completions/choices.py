"""One answer as it grows: where it ends, and which of its text may be sent already."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from scarabs.pretrained.causal.chats.calls import Call, CallFormat
from scarabs.pretrained.causal.choosing import Chooser
from scarabs.pretrained.causal.generation import AnswerText


class Tools(NamedTuple):
    format: CallFormat
    names: list[str]
    are_parallel: bool  # whether an answer may have several calls


class Piece(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None = None
    calls: Sequence[Call] = ()


@dataclass
class Choice:
    index: int
    chooser: Chooser
    text: AnswerText
    most_tokens: int
    stop_tokens: Sequence[int]
    stop_texts: Sequence[str]
    tools: Tools | None = None
    count: int = 0  # of its tokens, with the one that ends it
    held: str = ""  # what may yet turn out to be a stop text or a call

    def advance(self, logits: Tensor) -> tuple[int, Piece]:
        """The next token, and what it adds for the client."""
        token = self.chooser.choose(logits)
        self.count += 1
        reason = "stop" if token in self.stop_tokens else "length" if self.count == self.most_tokens else None
        if token not in self.stop_tokens:
            self.held += self.text.add(token)
        if reason:
            self.held += self.text.rest()
        if stops := [self.held.index(stop) for stop in self.stop_texts if stop and stop in self.held]:
            self.held, reason = self.held[: min(stops)], "stop"
        return token, self._last_piece(reason) if reason else self._safe_piece()

    def _safe_piece(self) -> Piece:
        end = min((_start_of(stop, self.held) for stop in self.stop_texts if stop), default=len(self.held))
        if self.tools:  # the white space before a call is not content
            end = len(self.held[: min(end, _start_of(self.tools.format.opening, self.held))].rstrip())
        text, self.held = self.held[:end], self.held[end:]
        return Piece(self.index, text)

    def _last_piece(self, reason: str) -> Piece:
        if self.tools:
            start = _start_of(self.tools.format.opening, self.held)
            if calls := self.tools.format.calls(self.held[start:], self.tools.names):
                kept = calls if self.tools.are_parallel else calls[:1]
                return Piece(self.index, self.held[:start].rstrip(), "tool_calls" if reason == "stop" else reason, kept)
        return Piece(self.index, self.held, reason)


def _start_of(mark: str, text: str) -> int:
    """Where the mark starts, or would if the text went on. The text's length if it does neither."""
    if mark in text:
        return text.index(mark)
    return next(at for at in range(max(len(text) - len(mark), 0), len(text) + 1) if mark.startswith(text[at:]))
