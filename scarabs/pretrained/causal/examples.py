"""Rows of prompts and answers as examples, with a count of what became of them."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from scarabs.data.source import BadValue
from scarabs.errors import listed
from scarabs.pretrained.causal.encoding import encoded
from scarabs.pretrained.causal.formats import Row
from scarabs.pretrained.causal.messages import Chat, Message
from scarabs.pretrained.causal.turns import ChatWriter, Segment

_LENGTH, _UNUSED_KEY = "length ", "key "  # how keys of a tally start


class Answers:
    def __init__(self, writer: ChatWriter, max_length: int, is_all_chat: bool) -> None:
        """`is_all_chat` says whether a prompt and an answer in plain text go through the template too."""
        self.writer, self.tokenizer, self.max_length = writer, writer.tokenizer, max_length
        self.is_all_chat, self.tally = is_all_chat, Counter[str]()

    def examples(self, row: Row) -> list[np.ndarray]:
        """Several where the template rewrites earlier turns, and none if nothing can be learnt."""
        if "completion" in row.layout:
            return self._answer(row, "completion", self.is_all_chat)
        role = "messages" if "messages" in row.layout else "text"
        cell = row.get(role)
        if role == "text" and isinstance(cell, str | None):
            return self._whole_text(cell or "")
        return self._chat(row, role, row.chat(row.messages(role, None)))

    def pair(self, row: Row) -> tuple[np.ndarray, np.ndarray] | None:
        cells = [row.get(role) for role in ("chosen", "rejected")]
        are_texts = all(isinstance(cell, str) for cell in cells)
        if are_texts and all(cells) and not (row.get("prompt") or row.get("input")) and cells[0][:8] != cells[1][:8]:
            problem = "these answers have no prompt, and do not start with one. Name it with data.columns.prompt."
            raise BadValue(row.number, problem, row.layout["chosen"])
        is_chat = not are_texts or (self.is_all_chat and bool(row.asked()))
        sides = {role: self._answer(row, role, is_chat) for role in ("chosen", "rejected")}
        for role, examples in sides.items():
            if len(examples) > 1:
                problem = (
                    "this answer has several turns, of which the chat template rewrites the earlier ones. Move all but "
                    "the last into the prompt."
                )
                raise BadValue(row.number, problem, row.layout[role])
        if not all(sides.values()):
            return None
        (chosen,), (rejected,) = sides.values()
        self.tally["alike"] += (are_alike := np.array_equal(chosen, rejected))
        return None if are_alike else (chosen, rejected)

    def _whole_text(self, text: str) -> list[np.ndarray]:
        """It is often a chat that is written out already, so its control tokens count as such."""
        if not text.strip():
            self.tally["empty"] += 1
            return []
        is_chat = any(token in text for token in self.writer.template.turn_tokens if token != self.tokenizer.eos_token)
        self.tally["chats" if is_chat and self.tokenizer.chat_template else "plain"] += 1
        return self._plain("", text)

    def _answer(self, row: Row, role: str, is_chat: bool) -> list[np.ndarray]:
        prompt, answer = row.get("prompt"), row.get(role)
        if not answer or (isinstance(answer, str) and not answer.strip()):
            self.tally["empty"] += 1
            return []
        is_plain = isinstance(answer, str) and isinstance(prompt, str | None) and not is_chat
        if is_plain and not any(map(row.get, ("system", "tools", "history", "reasoning"))):
            self.tally.update(["plain", *["unasked"] * (prompt is None and "prompt" in row.layout)])
            return self._plain(row.prompt_text(), answer)
        asked, said = row.asked(), row.messages(role, "assistant")
        if isinstance(reasoning := row.get("reasoning"), str) and reasoning.strip():
            said[-1] = {"reasoning": reasoning.strip()} | said[-1]
        if said[0]["role"] != "assistant" or not asked:
            # The answer comes with its conversation, of which only the last turn counts. It may repeat the prompt.
            asked, said = _not_among(asked, said) + said[:-1], said[-1:]
        return self._chat(row, role, row.chat(asked + said, len(asked)))

    def _plain(self, prompt: str, answer: str) -> list[np.ndarray]:
        stops = tuple(self.writer.stops)
        answer = answer.rstrip() if answer.rstrip().endswith(stops) else answer
        tokens = encoded(self.tokenizer, [Segment(prompt, False), Segment(answer, True)], is_plain=True)
        end = self.tokenizer.eos_token_id
        if len(tokens) and tokens[-1] == ~end:  # the tokenizer itself ends every text so
            tokens = tokens[:-1]
        return self._within_length([tokens if answer.endswith(stops) else np.append(tokens, np.int32(end))])

    def _chat(self, row: Row, role: str, chat: Chat) -> list[np.ndarray]:
        if not chat.learnt_turns():
            self.tally["empty"] += 1
            return []
        with row.blame(role):
            examples = self.writer.examples(chat)
            self.tally["tools unseen"] += bool(chat.tools) and not self.writer.shows_tools(chat)
        self.tally["chats"] += 1
        self.tally["reasoned"] += self.writer.has_reasoning(chat)
        self.tally["split"] += len(examples) > 1
        self.tally.update(_UNUSED_KEY + key for key in row.reader.unused_keys)
        return self._within_length([encoded(self.tokenizer, segments, is_plain=False) for segments in examples])

    def _within_length(self, examples: Sequence[np.ndarray]) -> list[np.ndarray]:
        kept = []
        for tokens in examples:
            counted = np.flatnonzero(tokens[1 : self.max_length] >= 0) + 1
            if not len(counted):
                self.tally["cut off"] += 1
                continue
            self.tally["truncated"] += bool((tokens[self.max_length :] >= 0).any())
            self.tally[f"{_LENGTH}{1 << int(counted[-1]).bit_length()}"] += 1
            kept.append(tokens[: counted[-1] + 1])
        return kept


def _not_among(asked: list[Message], said: list[Message]) -> list[Message]:
    """Beside whole conversations, a column such as `messages` may hold one of them again, with its answer."""
    texts = {(turn["role"], turn["content"].strip()) for turn in said}
    while asked and asked[-1]["role"] == "assistant":
        asked = asked[:-1]
    return [turn for turn in asked if (turn["role"], turn["content"].strip()) not in texts]


def length_needed(tallies: Mapping[str, Mapping[str, int]]) -> int:
    """The smallest power of two that holds every example."""
    keys = [key for tally in tallies.values() for key in tally if key.startswith(_LENGTH)]
    return max((int(key.removeprefix(_LENGTH)) for key in keys), default=0)


def warnings_of(tallies: Mapping[str, Mapping[str, int]], max_length: int) -> list[str]:
    problems = {
        "truncated": f"lost their end to data.max_length ({max_length:,})",
        "cut off": f"were left out, since they start beyond data.max_length ({max_length:,})",
        "alike": "were left out as the same as their rival, as far as data.max_length goes",
        "unasked": "have no prompt, and are learnt without one",
        "empty": "were left out as empty",
        "tools unseen": "are learnt without the list of tools, which this chat template never shows to the model",
    }
    return [
        f"Of the answers in the {split} rows, {tally[key]:,} {problem}."
        for split, tally in tallies.items()
        for key, problem in problems.items()
        if tally.get(key)
    ]


def notes_of(tally: Mapping[str, int]) -> list[str]:
    notes = []
    if tally.get("split"):
        notes.append(
            f"The chat template rewrites earlier turns, so {tally['split']:,} conversations give several examples each."
        )
    if keys := sorted(key.removeprefix(_UNUSED_KEY) for key in tally if key.startswith(_UNUSED_KEY)):
        notes.append(f"Keys of messages not used: {listed(keys)}.")
    return notes
