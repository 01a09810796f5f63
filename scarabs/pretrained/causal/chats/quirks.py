"""Other ways to give a template the same conversation. Each is used only where the usual one loses something."""

import json
from collections.abc import Callable, Iterator
from itertools import combinations, takewhile

from scarabs.pretrained.causal.chats.messages import Message

Quirk = Callable[[list[Message]], list[Message]]


def _no_content_beside_calls(messages: list[Message]) -> list[Message]:
    return [one | {"content": one["content"] or None} if "tool_calls" in one else one for one in messages]


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        one | {"tool_calls": list(map(as_text, one["tool_calls"]))} if "tool_calls" in one else one for one in messages
    ]


def _numbered_calls(messages: list[Message]) -> list[Message]:
    """Ids of nine characters, as Mistral needs, and each result with the id and the name of its call."""
    found, count, waiting = [], 0, list[tuple[str | None, Message]]()
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": f"call{count + at:05}"} for at, call in enumerate(message["tool_calls"])]
            waiting = [(old.get("id"), new) for old, new in zip(message["tool_calls"], calls, strict=True)]
            message, count = message | {"tool_calls": calls}, count + len(calls)
        elif message["role"] == "tool" and waiting:
            at = next((at for at, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")), 0)
            call = waiting.pop(at)[1]
            message = message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        found.append(message)
    return found


def _one_system_message(messages: list[Message]) -> list[Message]:
    """`developer` is OpenAI's later name for `system`."""
    messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]
    leading = list(takewhile(lambda one: one["role"] == "system", messages))
    if len(leading) < 2:
        return messages
    return [leading[0] | {"content": "\n\n".join(one["content"] for one in leading)}, *messages[len(leading) :]]


def quirks_to_try(messages: list[Message]) -> Iterator[tuple[Quirk, ...]]:
    """The fewest first, starting with none."""
    quirks = (_one_system_message, _no_content_beside_calls, _arguments_as_text, _numbered_calls)
    with_effect = [quirk for quirk in quirks if quirk(messages) != messages]
    for size in range(len(with_effect) + 1):
        yield from combinations(with_effect, size)


def with_quirks(messages: list[Message], quirks: tuple[Quirk, ...]) -> list[Message]:
    for quirk in quirks:
        messages = quirk(messages)
    return messages
