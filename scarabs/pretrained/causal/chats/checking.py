"""Whether what a template wrote holds all of a conversation, and whether a turn's answer holds nothing else.

A template may escape or trim text, and a short text turns up anywhere. So a conversation's structure is checked on a
stand-in, in which each text is a word of its own.
"""

import json
from dataclasses import replace

from scarabs.core.errors import listed, quoted
from scarabs.pretrained.causal.chats.messages import KNOWN_KEYS, BadChat, Chat, Message

_OTHER_TEMPLATE = "Set model.chat_template to one that shows it."


def stand_in(chat: Chat) -> Chat:
    return replace(chat, messages=[_stand_in(message, f"zq{at}x") for at, message in enumerate(chat.messages)])


def _stand_in(message: Message, word: str) -> Message:
    found = {}
    for key, value in message.items():
        if key in ("role", "weight") or not str(value).strip():
            found[key] = value
        elif key == "tool_calls":
            found[key] = [_stand_in_call(call, f"{word}{at}") for at, call in enumerate(value)]
        elif key == "tool_call_id":
            found[key] = "i" * len(str(value))
        else:
            found[key] = f"{word}{key}"
    return found


def _stand_in_call(call: Message, word: str) -> Message:
    own_id = {"id": "i" * len(call["id"])} if "id" in call else {}  # a template may insist on a length
    return call | own_id | {"function": {"name": f"{word}f", "arguments": {f"{word}k": f"{word}v"}}}


def check_context(chat: Chat, end: int, prompt: str) -> None:
    """Of a stand-in: the prompt holds the messages before `end`. Templates drop earlier thoughts on purpose."""
    for at, message in enumerate(chat.messages[:end]):
        is_aside = "tool_calls" in message  # some count the text beside a call among the thoughts
        if not is_aside and message["content"].strip() not in prompt:
            if message["role"] == "user" and not at:
                raise BadChat("the chat template leaves out the messages' content. Correct model.chat_template.")
            which = f"message {at + 1}, of the role {quoted(message['role'])}"
            raise BadChat(f"the chat template leaves out {which}. {_OTHER_TEMPLATE}")
        _check_calls_and_keys(message, at, prompt)


def check_answer(chat: Chat, at: int, answer: str) -> None:
    """Of a stand-in."""
    _check_calls_and_keys(chat.messages[at], at, answer)
    check_words(chat.messages[at], at, answer)
    if "zq" in answer.replace(f"zq{at}x", ""):
        raise BadChat(f"the chat template writes other messages into message {at + 1}. Correct model.chat_template.")


def _check_calls_and_keys(message: Message, at: int, text: str) -> None:
    for number, call in enumerate(message.get("tool_calls", ())):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if not all(word in text for word in (name, *arguments, *arguments.values())):
            what = "all but the first of the tool calls" if number else "tool calls"
            raise BadChat(f"the chat template leaves out {what} in message {at + 1}. {_OTHER_TEMPLATE}")
        if str(arguments) in text:
            raise BadChat(f"the chat template writes the arguments in message {at + 1} as Python's. {_OTHER_TEMPLATE}")
    if unread := [key for key, word in message.items() if key not in KNOWN_KEYS and word not in text]:
        raise BadChat(
            f"message {at + 1} has the key {listed(unread)}, which neither scarabs nor the chat template reads. If "
            f"that has no bearing on training, set data.ignore=[{', '.join(unread)}]."
        )


def check_words(message: Message, at: int, answer: str) -> None:
    """Of any message: its answer holds its reasoning, its content and its calls."""
    if not _holds(answer, message.get("reasoning", "")):
        raise BadChat(
            f"the chat template has no place for the reasoning in message {at + 1}. {_OTHER_TEMPLATE} Or write the "
            "reasoning into the content, or leave it out by naming its key in data.ignore."
        )
    if not _holds(answer, message["content"] or ""):
        where = " beside its tool calls" if "tool_calls" in message else ""
        raise BadChat(f"the chat template leaves out text of message {at + 1}{where}. {_OTHER_TEMPLATE}")
    if not all(_holds(answer, call["function"]["name"]) for call in message.get("tool_calls", ())):
        raise BadChat(f"the chat template leaves out tool calls in message {at + 1}. {_OTHER_TEMPLATE}")


def _holds(answer: str, text: str) -> bool:
    if text.strip() in answer:
        return True
    forms = text, json.dumps(text.strip(), ensure_ascii=False)[1:-1]
    return any("".join(form.split()) in "".join(answer.split()) for form in forms)
