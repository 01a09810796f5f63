"""Conversations: reading them from a cell, writing them in a model's template, and finding the assistant's part."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from scarabs.errors import listed, quoted

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_KEYS = {"role", "content"}, {"role", "tool_calls"}, {"from", "value"}
_FORM = 'A conversation is a list such as [{"role": "user", "content": "Hello"}].'


class BadChat(ValueError):
    """The caller names the row and the column."""


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters to learn


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _is_message(item: Any) -> bool:
    """Also in the form of ShareGPT, so that it is refused and not learnt as text."""
    return isinstance(item, dict) and any(item.keys() >= keys for keys in _MESSAGE_KEYS)


def objects_in(cell: Any, of_tools: bool = False) -> Any:
    """A cell's messages or tools, also from JSON text. Any other cell as it is."""
    if isinstance(cell, list) and cell and all(isinstance(item, str) and item.startswith("{") for item in cell):
        cell = f"[{','.join(cell)}]"  # objects that had no type in common
    if not isinstance(cell, str):
        return _without_nulls(cell)
    if not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        found = json.loads(cell)
        json.dumps(found, ensure_ascii=False).encode()  # half of an escaped pair is no character
    except (ValueError, RecursionError):
        if cell.lstrip("[ \n").startswith(('{"role"', "{'role'", '{"content"', "{'content'")):
            raise BadChat(f"{quoted(cell)} looks like messages, but is not JSON. {_FORM}") from None
        return cell
    are_messages = _is_message(found) or (isinstance(found, list) and any(map(_is_message, found)))
    return found if of_tools or are_messages else cell


def is_learnt(message: Message) -> bool:
    has_content = message["content"].strip() or "tool_calls" in message
    return message["role"] == "assistant" and bool(has_content) and message.get("weight", 1) != 0


def messages_in(cell: Any, role: str | None) -> list[Message]:
    """Plain text is one message of `role`, where there is one."""
    if isinstance(cell, str) and role:
        return [{"role": role, "content": cell}]
    cell = [cell] if isinstance(cell, dict) else cell
    if not (isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell)):
        raise BadChat(f"{'the cell' if cell is None else quoted(cell)} holds no messages. {_FORM}")
    return [_checked(message, number) for number, message in enumerate(cell, 1)]


def _checked(message: Message, number: int) -> Message:
    if "role" not in message:
        raise BadChat(f"message {number} has the keys {listed(message)}, but no 'role'. {_FORM}")
    if message["role"] not in ROLES:
        raise BadChat(f"message {number} has the unknown role {quoted(message['role'])}. Use one of {listed(ROLES)}.")
    content, calls = message.get("content"), message.get("tool_calls") or message.get("function_call")
    with suppress(TypeError, ValueError):
        calls = json.loads(calls)  # type: ignore[arg-type]
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    # A missing answer is counted and left out. A missing question would have its answer learnt without it.
    may_be_missing = message["role"] != "user" and (calls or message.keys() <= {"role", "content"})
    if not isinstance(content, str) and not (content is None and may_be_missing):
        raise BadChat(f"message {number} needs text as its 'content', and has {quoted(content)}. {_FORM}")
    plain = {
        key: value for key, value in message.items() if value is not None and key not in ("tool_calls", "function_call")
    }
    return plain | {"content": content or ""} | ({"tool_calls": _calls(calls, number)} if calls else {})


def _calls(calls: Any, number: int) -> list[Message]:
    """Templates expect the arguments as an object, where OpenAI's files hold them as text."""
    found = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadChat(f"message {number} has a tool call without a function's 'name': {quoted(call)}. Add it.")
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            raise BadChat(f"message {number} has the arguments {quoted(arguments)}. Write them as JSON.") from None
        outer = call if "function" in call else {}
        found.append({"type": "function", **outer, "function": function | {"arguments": arguments}})
    return found


def _agreeing(start: str, text: str) -> int:
    """How many of their first characters are the same."""
    if text.startswith(start):
        return len(start)
    return next((at for at, (one, other) in enumerate(zip(start, text, strict=False)) if one != other), len(text))


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def write(self, messages: list[Message], tools: Any = None, for_answer: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise BadChat(
                "these are messages, and the model's tokenizer has no chat template. Set model.chat_template, or give "
                "the prompt and the answer as plain text."
            )
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=for_answer
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadChat(
                f"the chat template refuses these messages: {str(error).rstrip('.')}. Correct them."
            ) from None

    @cached_property
    def _sample(self) -> str:
        try:
            return self.write([{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Zebra"}])
        except BadChat:
            return ""

    @cached_property
    def end_marker(self) -> str | None:
        """The special token with which the template ends an answer."""
        rest = self._sample.rpartition("Zebra")[2] if "Zebra" in self._sample else ""
        found = [
            token.content
            for token in self.tokenizer.added_tokens_decoder.values()
            if token.content.strip() and token.content in rest
        ]
        return min(found, key=lambda marker: (rest.index(marker), -len(marker)), default=None)

    def render(self, messages: list[Message], tools: Any, first: int) -> Rendered:
        """The spans are the assistant's turns from message `first` on, each up to and with its end marker."""
        text, spans = self.write(messages, tools), list[tuple[int, int]]()
        if self._sample and not ("Question" in self._sample and "Zebra" in self._sample):
            raise BadChat("the chat template leaves out the messages' content. Correct model.chat_template.")
        if tools and text == self.write(messages):
            raise BadChat("the chat template leaves out the tools. Set model.chat_template to one that has them.")
        for at, message in enumerate(messages):
            if at >= first and is_learnt(message):
                if not at:
                    raise BadChat(
                        "the assistant speaks first, so nothing asks for its answer. Put a message before it."
                    )
                without_calls = [{key: value for key, value in message.items() if key != "tool_calls"}]
                if "tool_calls" in message and text == self.write(
                    messages[:at] + without_calls + messages[at + 1 :], tools
                ):
                    raise BadChat("the chat template leaves out tool calls. Set model.chat_template to one with them.")
                spans.append(self._turn(text, messages[: at + 1], tools))
        if spans and not self.end_marker:  # the model must still learn to stop
            text = text[: spans[-1][1]] + self.tokenizer.eos_token
            spans[-1] = spans[-1][0], len(text)
        return Rendered(text, spans)

    def _turn(self, text: str, messages: list[Message], tools: Any) -> tuple[int, int]:
        """Some templates write a turn differently once others follow it, so it is found in `text` by its markers."""
        asked, marker = self.write(messages[:-1], tools, for_answer=True), self.end_marker
        start = _agreeing(asked, text)
        if marker and start < len(asked) and marker in asked:
            before, _, header = asked.rpartition(marker)
            start = len(text) - len(text.split(marker, before.count(marker) + 1)[-1])
            start += _agreeing(header, text[start:])
        answered = self.write(messages, tools)
        end = len(answered.rstrip()) if text.startswith(answered) else len(text)
        if marker:
            *_, rest = parts = text[start:end].split(marker, messages[-1]["content"].count(marker) + 1)
            end -= len(rest) if len(parts) > 1 else 0
        if not (text.startswith(answered) or marker) or end < start:
            raise BadChat(
                "the assistant's turn cannot be found in what the chat template writes. Set model.chat_template."
            )
        return start, end
