"""One message, in any of the forms that data sets hold, as the one form that the rest of scarabs reads.

That form has a `role` and text as its `content`. It may have `reasoning`, `tool_calls`, and a `weight` of 0.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from scarabs.core.errors import listed, quoted
from scarabs.data.cells import parsed

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# A template is given these, and may leave them out.
OPTIONAL_KEYS = ("name", "tool_call_id")
KNOWN_KEYS = ("role", "content", "reasoning", "tool_calls", "weight", *OPTIONAL_KEYS)

_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # the content of such a message is its calls
_WEIGHT_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MESSAGE_KEYS = {"role", "content"}, {"role", "tool_calls"}, {"role", "parts"}, {"from", "value"}
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|uuid|index|identifier|time|timestamp|date|at|tokens|count)"
    r"|created|lang|language|model|source|metadata|annotations|logprobs|finish_reason|usage|status"
)
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_MEDIA_PART = re.compile(r"'type': '(input_)?(image|audio|video)")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_FORM = 'A conversation is a list such as [{"role": "user", "content": "Hello"}].'


class BadChat(ValueError):
    """The caller names the row and the column."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # the template's own, such as `enable_thinking`
    first_learnt: int = 0  # the assistant's turns before this message are only context

    def wanted_turns(self) -> list[int]:
        """Those that are learnt unless they are empty."""
        return [at for at, message in enumerate(self.messages) if at >= self.first_learnt and _is_wanted(message)]

    def learnt_turns(self) -> list[int]:
        return [at for at, message in enumerate(self.messages) if at >= self.first_learnt and is_learnt(message)]


def _is_wanted(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def is_learnt(message: Message) -> bool:
    has_more = any(key not in ("role", "content", "weight", *OPTIONAL_KEYS) for key in message)
    return _is_wanted(message) and bool(message["content"].strip() or has_more)


def one_line_end(text: str) -> str:
    return text.replace("\r\n", "\n")


def objects_in(cell: Any, of_any_kind: bool = False) -> Any:
    """A cell's messages, also from JSON text. Any other cell as it is, unless objects `of_any_kind` are expected."""
    if isinstance(cell, list) and cell and all(isinstance(item, str) and item.startswith("{") for item in cell):
        cell = f"[{','.join(cell)}]"  # objects that had no type in common
    if not isinstance(cell, str):
        return _without_nulls(cell)
    if not cell.lstrip().startswith(("[", "{")):
        return cell
    found = parsed(cell)
    if isinstance(found, str) or not _is_unicode(found):
        if _STARTS_AS_MESSAGES.match(cell):
            raise BadChat(f"{quoted(cell)} looks like messages, but is not JSON. {_FORM}")
        return cell
    return found if of_any_kind or _holds_messages(found) else cell


def _is_unicode(value: Any) -> bool:
    """Half of an escaped pair is no character."""
    return not _SURROGATE.search(json.dumps(value, ensure_ascii=False))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _holds_messages(value: Any) -> bool:
    """An answer may be any JSON, such as `{"from": "Bob", "value": 5}`."""
    if isinstance(value, dict) and "messages" in value:
        value = value["messages"]
    objects = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
    messages = [item for item in objects if any(item.keys() >= keys for keys in _MESSAGE_KEYS)]
    roles = {str(message.get("role", message.get("from"))).strip().lower() for message in messages}
    return not roles.isdisjoint([*ROLES, *_OTHER_ROLES, *_CALLING_ROLES])


def messages_in(cell: Any, role: str | None, ignored: Collection[str], unused: set[str]) -> list[Message]:
    """Plain text is one message of `role`, where there is one. `unused` gains the keys that have no bearing."""
    if isinstance(cell, str) and role:
        return [{"role": role, "content": one_line_end(cell)}]
    if isinstance(cell, dict):
        cell = _rows_of(cell)
    if not (isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell)):
        raise BadChat(f"{'the cell' if cell is None else quoted(cell)} holds no messages. {_FORM}")
    messages = []
    for number, given in enumerate(cell, 1):
        keys = {key: value for key, value in given.items() if value is not None}
        idle = {key for key in keys if key in ignored or _BOOKKEEPING.fullmatch(key)}.difference(OPTIONAL_KEYS)
        unused |= idle
        try:
            messages.append(_message({key: value for key, value in keys.items() if key not in idle}))
        except BadChat as bad:
            raise BadChat(f"message {number} {bad}") from None
    return messages


def _rows_of(cell: dict[str, Any]) -> list[dict[str, Any]]:
    """One message, or a list for each of their keys, as older files of `datasets` have."""
    is_by_key = isinstance(cell.get("role", cell.get("from")), list)
    if is_by_key and len({len(own) if isinstance(own, list) else -1 for own in cell.values()}) == 1:
        return [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
    return [cell]


def _message(keys: dict[str, Any]) -> Message:
    """Keys that are not understood here stay, since a template may show them."""
    if "role" not in keys and "from" not in keys:
        raise BadChat(f"has the keys {listed(keys)}, but no 'role'. {_FORM}")
    stated = keys.pop("role", None) or keys.pop("from", None)
    role = str(stated).strip().lower()
    content = keys.pop("content") if "content" in keys else keys.pop("value", None)
    calls = keys.pop("tool_calls", None) or keys.pop("function_call", None)
    if role in _CALLING_ROLES:
        role, content, calls = "assistant", None, content
    if (role := _OTHER_ROLES.get(role, role)) not in ROLES:
        raise BadChat(f"has the unknown role {quoted(stated)}. Use one of {listed(ROLES)}.")

    text, thoughts = _text_and_thoughts(content, role)
    refusal = keys.pop("refusal") if isinstance(keys.get("refusal"), str) else ""
    thoughts += [keys.pop(key) for key in REASONING_KEYS if isinstance(keys.get(key), str)]
    weight = _weight(keys, role)
    rest = {key: value for key, value in keys.items() if value not in ("", [], {})}
    # A missing answer is counted and left out. A missing question would have its answer learnt without it.
    if content is None and (role == "user" or (rest.keys() - OPTIONAL_KEYS and not calls)):
        others = f", and has the keys {listed(rest)}" if rest else ""
        raise BadChat(f"needs text as its 'content'{others}. {_FORM}")
    if odd := [key for key in REASONING_KEYS if key in rest]:
        raise BadChat(f"has {quoted(rest[odd[0]])} as its {quoted(odd[0])}. Write that as text.")

    message = {"role": role, "content": one_line_end("\n".join(filter(None, [text, refusal])))} | rest
    if reasoning := "\n".join(dict.fromkeys(filter(None, map(str.strip, thoughts)))):
        message["reasoning"] = one_line_end(reasoning)
    if calls:
        message["tool_calls"] = _calls(calls)
    if role != "assistant" and (calls or reasoning):
        raise BadChat(f"has {'tool calls' if calls else 'reasoning'}, and is not the assistant's. Correct its role.")
    return message if weight else message | {"weight": 0}


def _text_and_thoughts(content: Any, role: str) -> tuple[str, list[str]]:
    if content is None or isinstance(content, str):
        return content or "", []
    parts = content if isinstance(content, list) else [content]
    are_parts = all(isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in parts)
    are_text_parts = are_parts and all(isinstance(part, str) or part["type"] in _TEXT_PARTS for part in parts)
    is_result = role == "tool" and not are_text_parts and not (are_parts and _MEDIA_PART.search(str(parts)))
    if is_result or isinstance(content, int | float):  # a tool's result may be any object
        return json.dumps(content, ensure_ascii=False, default=str), []
    if not are_parts:
        raise BadChat(f"needs text as its 'content', and has {quoted(content)}. {_FORM}")
    texts, thoughts = list[str](), list[str]()
    for part in parts:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        if (kind := part["type"]) not in (*_TEXT_PARTS, *REASONING_KEYS):
            raise BadChat(
                f"has a part of the type {quoted(kind)}, and only text is learnt. Remove that part or its row."
            )
        text = next((part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None)
        if not isinstance(text, str):
            raise BadChat(f"has the part {quoted(part)}. Give it its words as 'text'.")
        if odd := [key for key in _WEIGHT_KEYS if part.get(key) is not None]:
            raise BadChat(
                f"has {quoted(odd[0])} on one of its parts. A turn is learnt whole, so put it on the message."
            )
        (texts if kind in _TEXT_PARTS else thoughts).append(text)
    return "\n".join(texts), thoughts


def _weight(keys: dict[str, Any], role: str) -> bool:
    """Takes out of `keys` those that say whether the turn is learnt."""
    weights = {key: keys.pop(key) for key in _WEIGHT_KEYS if key in keys}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise BadChat(f"has {quoted(weight)} as its {quoted(key)}. A turn is learnt or not: write 1 or 0.")
        if weight and role != "assistant":
            raise BadChat(
                f"asks with {quoted(key)} to be learnt, and only the assistant's turns are. Remove that key, or set "
                f"data.ignore=[{key}]."
            )
    return all(weights.values()) or role != "assistant"


def _calls(calls: Any) -> list[Message]:
    """With the arguments as an object, where OpenAI's files hold them as text."""
    calls, found = _parsed(calls, "tool calls"), []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadChat(f"has a tool call without a function's 'name': {quoted(call)}. Add it.")
        keys = [key for key in ("arguments", "parameters", "args", "input") if function.get(key)]
        given = function[keys[0]] if keys else {}
        if not isinstance(arguments := _parsed(given, "arguments"), dict):
            raise BadChat(f"has the arguments {quoted(given)}. Write them as a JSON object.")
        own_id = {"id": str(call["id"])} if call.get("id") is not None else {}
        found.append({"type": "function", **own_id, "function": {"name": function["name"], "arguments": arguments}})
    return found


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadChat(f"has the {what} {quoted(value)}. Write them as JSON.") from None
