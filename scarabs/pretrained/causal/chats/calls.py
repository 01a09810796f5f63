"""The tool calls in a model's answer, for templates that write each as a JSON object with a name and arguments."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from scarabs.pretrained.causal.chats.messages import BadChat, Chat
from scarabs.pretrained.causal.chats.template import ANSWER, QUESTION
from scarabs.pretrained.causal.chats.turns import ChatWriter

ID_LENGTH = 9  # Mistral's templates take no other
_TOOL = {"name": "gnu", "description": "Okapi", "parameters": {"type": "object", "properties": {}}}
_CALL = {"type": "function", "id": "i" * ID_LENGTH, "function": {"name": "gnu", "arguments": {"herd": "Zebra"}}}
_MOST_TRIES = 1000  # at reading an object, each of which may run to the answer's end


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    start: int  # of its object in the text
    end: int


@dataclass(frozen=True)
class CallFormat:
    opening: str  # the first thing that the model writes of its calls, such as `<tool_call>`
    wrapping: tuple[str, ...]  # all words around their objects

    @staticmethod
    def of(writer: ChatWriter) -> "CallFormat | None":
        """From a sample of what the model is trained to write. `None` if it is not shown tools, or calls otherwise."""
        calling = ANSWER | {"content": "", "tool_calls": [_CALL]}
        chat = Chat([QUESTION, calling], [{"type": "function", "function": _TOOL}])
        try:
            if not writer.shows_tools(chat):
                return None
            answer = writer.examples(chat, thinks=False)[-1][-1].text
        except BadChat:
            return None
        if marks := writer.template.thought_marks:
            answer = answer.rpartition(marks.closing.strip())[2]
        for stop in writer.stops:
            answer = answer.removesuffix(stop)
        if not (call := next(_calls_in(answer, ["gnu"]), None)):
            return None
        before, after = answer[: call.start].split(), answer[call.end :].split()
        return CallFormat(before[0] if before else "{", (*before, *after))

    def calls(self, text: str, names: Collection[str]) -> list[Call]:
        """Of a text that starts at the `opening`. There are none unless it is all calls of these functions."""
        calls = list(_calls_in(text, names))
        for call in reversed(calls):
            text = text[: call.start] + text[call.end :]
        for word in sorted(self.wrapping, key=len, reverse=True):
            text = text.replace(word, "")
        return [] if text.strip(" \n\t,;") else calls


def _calls_in(text: str, names: Collection[str]) -> Iterator[Call]:
    end = 0
    for _ in range(_MOST_TRIES):
        if (start := text.find("{", end)) < 0:
            return
        try:
            found, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
            continue
        name, arguments = found.get("name"), found.get("arguments", found.get("parameters"))
        if isinstance(name, str) and name in names and isinstance(arguments, dict):
            yield Call(name, arguments, start, end)
