"""`scarabs generate` without a prompt: each line of the input is a turn, typed or piped."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from scarabs.core.console import say, warn
from scarabs.core.errors import InputError
from scarabs.pretrained.causal.chats.messages import BadChat, Chat, Message
from scarabs.pretrained.causal.prompts import Prompter

_NOT_UTF_8 = "The input is not UTF-8 text. Check its encoding."


def write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


class Conversation:
    def __init__(self, prompter: Prompter, model: Any) -> None:
        self.prompter, self.model = prompter, model
        self.history: list[Message] = []
        self.has_forgotten = False

    def answer(self, line: str) -> None:
        """An answer that is interrupted is remembered as far as it got."""
        history, tokens = self._prompt(line)
        pieces = []

        def keep_and_write(text: str) -> None:
            pieces.append(text)
            write(text)

        try:
            self.prompter.continued(self.model, [tokens], keep_and_write)
        finally:
            write("\n")
            if self.prompter.uses_template:
                self.history = [*history, _asking(line), {"role": "assistant", "content": "".join(pieces)}]

    def _prompt(self, line: str) -> tuple[list[Message], list[int]]:
        """As much of the history as leaves room for the answer, and the tokens of that with the line."""
        limit, history = self.prompter.limit or sys.maxsize, self.history
        room = min(self.prompter.settings.max_new_tokens, limit // 2)
        while len(tokens := self._tokens(history, line)) + room > limit and history:
            history = history[2:]
        if len(tokens) >= limit:
            raise InputError(f"The prompt has {len(tokens):,} tokens, and the model takes {limit:,}. Shorten it.")
        if history != self.history and not self.has_forgotten:
            warn(f"The model takes {limit:,} tokens, so from here on it forgets the oldest turns.")
            self.has_forgotten = True
        return history, tokens

    def _tokens(self, history: list[Message], line: str) -> list[int]:
        try:
            line.encode()
            if not self.prompter.uses_template:
                return self.prompter.tokens_of(line, is_plain=True)
            text = self.prompter.writer.prompt(Chat([*history, _asking(line)]), self.prompter.thinks)
        except UnicodeError:
            raise InputError(_NOT_UTF_8) from None
        except BadChat as bad:
            raise InputError(f"The conversation: {bad}") from None
        return self.prompter.tokens_of(text, is_plain=False)


def _asking(line: str) -> Message:
    return {"role": "user", "content": line}


def _lines(is_typed: bool) -> Iterator[str]:
    """Those that are not blank. Standard output gets nothing but the answers, unless it is the terminal."""
    shows_mark = is_typed and sys.stdout.isatty()
    if shows_mark:
        with suppress(ImportError):
            import_module("readline")  # which gives `input` the arrow keys
    while True:
        try:
            line = input("> " if shows_mark else "").removeprefix("\ufeff").removesuffix("\r")
        except EOFError:
            write("\n" if shows_mark else "")
            return
        except UnicodeError:
            raise InputError(_NOT_UTF_8) from None
        if line.strip():
            yield line


def converse(prompter: Prompter, model: Any) -> None:
    """At a terminal, a bad line or Ctrl-C ends only its own turn. In a pipe, either ends the command."""
    conversation, is_typed, is_empty = Conversation(prompter, model), sys.stdin.isatty(), True
    if is_typed:
        say("Type a line. Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
    if not prompter.uses_template:
        say("No chat template is in use, so each line is continued on its own.")
    for line in _lines(is_typed):
        is_empty = False
        try:
            conversation.answer(line)
        except (InputError, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            if isinstance(error, InputError):
                say(f"Error: {error}", "red")
    if is_empty and not is_typed:
        raise InputError("There is no PROMPT, and the input is empty. Give one, or pipe in a line for each turn.")
