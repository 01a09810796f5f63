"""Continuous batching: each step gives every running answer a token, and prompts join and leave between steps."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from scarabs.inference.serving.completions.choices import Choice, Piece
from scarabs.inference.serving.completions.requests import MOST_ANSWERS
from scarabs.inference.serving.parsing import Refusal
from scarabs.inference.serving.scoring import log_failure
from scarabs.pretrained.causal.decoding import Decoder, Group

MOST_TOKENS = 32_768  # that the running prompts and their answers may come to, since each is cached
_MOST_TOKENS_JOINING = 2048  # in a step, for which the running answers wait


@dataclass(eq=False)
class Completion:
    """One request on its way. The model's thread adds its `pieces`, and the server's takes them."""

    prompts: list["Prompt"] = field(default_factory=list)
    pieces: deque[Piece] = field(default_factory=deque)
    progress: asyncio.Event = field(default_factory=asyncio.Event)  # set after each step that it took part in
    failure: Refusal | None = None
    is_abandoned: bool = False

    def fail(self, error: Exception) -> None:
        log_failure("answered", error)
        self.failure, self.is_abandoned = Refusal(500, f"The model failed to answer: {type(error).__name__}."), True


@dataclass(eq=False)
class Prompt:
    tokens: Sequence[int]
    choices: list[Choice]
    completion: Completion
    echo: str = ""  # what the client gets before each answer

    @property
    def most_tokens(self) -> int:
        return len(self.tokens) + sum(choice.most_tokens for choice in self.choices)


class Batch:
    def __init__(self, model: Any) -> None:
        self.decoder = Decoder(model)
        self.waiting: deque[Prompt] = deque()
        self.running: dict[Prompt, Group] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, completion: Completion) -> None:
        self.waiting += completion.prompts

    def step(self) -> set[Completion]:
        """Returns those that took part."""
        self.running = {prompt: group for prompt, group in self.running.items() if not prompt.completion.is_abandoned}
        self._admit()
        completions = {prompt.completion for prompt in self.running}
        try:
            found = self.decoder.logits(list(self.running.values())) if self.running else []
        except Exception as error:  # such as a lack of memory. Every cache may be half written
            for completion in completions:
                completion.fail(error)
            return completions
        for (prompt, group), logits in zip(self.running.items(), found, strict=True):
            try:
                _advance(prompt, group, logits)
            except Exception as error:
                prompt.completion.fail(error)
        self.running = {prompt: group for prompt, group in self.running.items() if group.running}
        return completions

    def _admit(self) -> None:
        """In the order of their arrival. A prompt that passes a limit by itself runs when nothing else does."""
        joining = 0
        while self.waiting:
            prompt = self.waiting[0]
            if not prompt.completion.is_abandoned:
                if (joining and joining + len(prompt.tokens) > _MOST_TOKENS_JOINING) or not self._has_room(prompt):
                    return
                self.running[prompt] = Group(prompt.tokens, len(prompt.choices))
                joining += len(prompt.tokens)
            self.waiting.popleft()

    def _has_room(self, prompt: Prompt) -> bool:
        answers = len(prompt.choices) + sum(len(group.running) for group in self.running.values())
        tokens = sum(each.most_tokens for each in (prompt, *self.running))
        return not self.running or (answers <= MOST_ANSWERS and tokens <= MOST_TOKENS)


def _advance(prompt: Prompt, group: Group, logits: Tensor) -> None:
    found = [prompt.choices[number].advance(row) for number, row in zip(group.running, logits, strict=True)]
    group.extend([token for token, _ in found], [bool(piece.finish_reason) for _, piece in found])
    prompt.completion.pieces += [piece for _, piece in found if piece.text or piece.finish_reason]
