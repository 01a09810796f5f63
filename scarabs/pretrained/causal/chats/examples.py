"""Rows of prompts and answers as examples, with a count of what became of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from scarabs.core.errors import listed
from scarabs.data.source import BadValue
from scarabs.pretrained.causal.chats.encoding import encoded
from scarabs.pretrained.causal.chats.formats import Row
from scarabs.pretrained.causal.chats.literal import as_text
from scarabs.pretrained.causal.chats.messages import BadChat, Chat, Message
from scarabs.pretrained.causal.chats.turns import ChatWriter, Segment
from scarabs.pretrained.causal.packing import ids_of

SIDES = ("chosen", "rejected")
_LENGTH, _UNUSED_KEY = "length ", "key "  # how keys of a tally start


class Answers:
    def __init__(self, writer: ChatWriter, max_length: int, is_all_chat: bool) -> None:
        """`is_all_chat` says whether a prompt and an answer in plain text go through the template too."""
        self.writer, self.tokenizer, self.max_length = writer, writer.tokenizer, max_length
        self.is_all_chat, self.tally = is_all_chat, Counter[str]()

    def examples(self, row: Row) -> list[np.ndarray]:
        """Several where the template rewrites earlier turns, and none if nothing can be learnt."""
        if "completion" in row.layout:
            if self._is_empty(row, "completion"):
                return []
            if self._is_plain(row, ["completion"]):
                return self._continuation(row, "completion")
            role, chat = "completion", _exchange(row, "completion")
        else:
            role = "messages" if "messages" in row.layout else "text"
            if role == "text" and isinstance(row.get(role), str | None):
                return [] if self._is_empty(row, role) else self._whole_text(row.get(role))
            chat = row.chat(row.messages(role, None))
        return self._chat(row, role, chat, self.writer.has_reasoning(chat))

    def pairs(self, row: Row) -> list[Sequence[np.ndarray]]:
        """The row's one pair of a chosen and a rejected answer, or none if nothing can be learnt."""
        if any(self._is_empty(row, role) for role in SIDES):
            return []
        chosen, rejected = map(row.get, SIDES)
        is_unasked = isinstance(chosen, str) and isinstance(rejected, str) and not row.asked()
        if is_unasked and chosen[:8] != rejected[:8]:
            problem = "these answers have no prompt, and do not start with one. Name it with data.columns.prompt."
            raise BadValue(row.number, problem, row.layout["chosen"])
        if is_unasked or self._is_plain(row, SIDES):
            sides = [self._continuation(row, role) for role in SIDES]
        else:
            sides = self._rival_chats(row)
        if not all(sides):
            return []
        (chosen,), (rejected,) = sides
        self.tally["alike"] += (are_alike := np.array_equal(chosen, rejected))
        return [] if are_alike else [(chosen, rejected)]

    def last_answer(self, row: Row, role: str) -> list[np.ndarray]:
        """One example or none, in which only the answer in the column of `role` counts: of messages, the last."""
        if self._is_empty(row, role):
            return []
        if role != "messages" and self._is_plain(row, [role]):
            return self._continuation(row, role)
        chat = row.chat(row.messages(role, None)) if role == "messages" else _exchange(row, role)
        chat = replace(chat, first_learnt=max(chat.wanted_turns(), default=0))
        return self._chat(row, role, chat, self.writer.has_reasoning(chat))

    def question(self, row: Row) -> Chat | str:
        """What asks for the row's last answer, or for one that it lacks. Plain text is to be continued."""
        if isinstance(chat := self.conversation(row), str):
            return chat
        if not chat.wanted_turns() or (row.reader.use == "grpo" and chat.messages[-1]["role"] != "assistant"):
            return chat
        return replace(chat, messages=chat.messages[: (chat.learnt_turns() or chat.wanted_turns())[-1]])

    def has_reasoning(self, row: Row) -> bool:
        return not isinstance(chat := self.conversation(row), str) and self.writer.has_reasoning(chat)

    def conversation(self, row: Row) -> Chat | str:
        """With any answer, of a pair the chosen one. Of a row in plain text, only the prompt."""
        role = next(role for role in ("completion", "chosen", "messages", "text", "prompt") if role in row.layout)
        if role != "messages" and self._is_plain(row, [role]):
            return (row.get(role) or "") if role == "text" else row.prompt_text()
        if role in ("completion", "chosen"):
            return _exchange(row, role)
        if role == "prompt":
            return row.chat(row.asked())
        return row.chat(row.messages(role, "user") if row.get(role) else [])

    def _rival_chats(self, row: Row) -> list[list[np.ndarray]]:
        """Whole conversations are compared from where they part, and both answers follow the same prompt."""
        chats = [_exchange(row, role) for role in SIDES]
        pairs = zip(chats[0].messages, chats[1].messages, strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        chats = [replace(chat, first_learnt=min(chat.first_learnt, shared)) for chat in chats]
        thinks = any(map(self.writer.has_reasoning, chats))
        sides = [self._chat(row, role, chat, thinks) for role, chat in zip(SIDES, chats, strict=True)]
        for role, examples in zip(SIDES, sides, strict=True):
            if len(examples) > 1:
                problem = (
                    "this answer has several turns, of which the chat template rewrites the earlier ones. Let the two "
                    "answers differ in one turn."
                )
                raise BadValue(row.number, problem, row.layout[role])
        return sides

    def _is_empty(self, row: Row, role: str) -> bool:
        answer = row.get(role)
        is_empty = not (answer.strip() if isinstance(answer, str) else answer)
        self.tally["empty"] += is_empty
        return is_empty

    def _is_plain(self, row: Row, answers: Sequence[str]) -> bool:
        are_texts = all(isinstance(row.get(role), str | None) for role in ("prompt", *answers))
        has_more = any(map(row.get, ("system", "tools", "history"))) or bool(row.reasoning())
        return are_texts and not has_more and not self.is_all_chat

    def _whole_text(self, text: str) -> list[np.ndarray]:
        """It is often a chat that is written out already, so its control tokens count as such."""
        markers = set(self.writer.template.turn_tokens) - {self.tokenizer.bos_token, self.tokenizer.eos_token}
        self.tally["chats" if any(marker in text for marker in markers) else "plain"] += 1
        return self._plain("", text)

    def _continuation(self, row: Row, role: str) -> list[np.ndarray]:
        self.tally["plain"] += 1
        self.tally["unasked"] += "prompt" in row.layout and row.get("prompt") is None
        answer = row.get(role) or ""
        end = next((stop for stop in self.writer.stops if answer.rstrip().endswith(stop)), "")
        words = answer.rstrip().removesuffix(end) if end else answer
        return self._plain(row.prompt_text(), as_text(words, self.writer.stops) + end)

    def _plain(self, prompt: str, answer: str) -> list[np.ndarray]:
        stops = tuple(self.writer.stops)
        answer = answer.rstrip() if answer.rstrip().endswith(stops) else answer
        tokens = encoded(self.tokenizer, [Segment(prompt, False), Segment(answer, True)], is_plain=True)
        end = self.tokenizer.eos_token_id
        if len(tokens) and tokens[-1] == ~end:  # the tokenizer itself ends every text so
            tokens = tokens[:-1]
        return self._within_length([tokens if answer.endswith(stops) else np.append(tokens, np.int32(end))])

    def _chat(self, row: Row, role: str, chat: Chat, thinks: bool) -> list[np.ndarray]:
        if not chat.learnt_turns():
            self.tally["empty"] += 1
            return []
        self.tally["empty"] += len(chat.wanted_turns()) - len(chat.learnt_turns())
        if chat.learnt_turns()[0] == 0 and len(chat.learnt_turns()) > 1:
            chat = replace(chat, first_learnt=1)
            self.tally["opening"] += 1
        with row.blame(role):
            examples = self.writer.examples(chat, thinks)
            self.tally["tools unseen"] += bool(chat.tools) and not self.writer.shows_tools(chat)
        self.tally["chats"] += 1
        self.tally["reasoned"] += thinks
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
            self.note_length(int(counted[-1]) + 1)
            kept.append(tokens[: counted[-1] + 1])
        return kept

    def note_length(self, tokens: int) -> None:
        self.tally[f"{_LENGTH}{1 << (tokens - 1).bit_length()}"] += 1


class WholeAnswers(Answers):
    """For a reward model, which reads a prompt with its answer as the chat template writes them, to the end."""

    keeps_empty_answers = False

    def reply(self, prompt: str | list[Message], answer: str) -> np.ndarray:
        """A generated answer, which stays text whatever it looks like."""
        if isinstance(prompt, str) and not self.is_all_chat:
            return self._plain(prompt, as_text(answer, self.writer.stops))[0]
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self._written(Chat([*asked, {"role": "assistant", "content": answer}]))

    def _is_empty(self, row: Row, role: str) -> bool:
        return not self.keeps_empty_answers and super()._is_empty(row, role)

    def _chat(self, row: Row, role: str, chat: Chat, thinks: bool) -> list[np.ndarray]:
        with row.blame(role):
            if not (chat.messages and chat.messages[-1]["role"] == "assistant"):
                raise BadChat("this does not end with an answer to score. Add a message from the assistant.")
            self.tally["chats"] += 1
            return [self._written(chat)]

    def _written(self, chat: Chat) -> np.ndarray:
        return self._within_length([encoded(self.tokenizer, [Segment(self.writer.whole(chat), True)], False)])[0]

    def _within_length(self, examples: Sequence[np.ndarray]) -> list[np.ndarray]:
        (tokens,) = examples
        self.tally["truncated"] += len(tokens) > self.max_length
        self.note_length(len(tokens))
        return [ids_of(tokens)[: self.max_length]]


def _exchange(row: Row, role: str) -> Chat:
    """The row's prompt, followed by the answer in the column of `role`."""
    asked, said = row.asked(), row.messages(role, "assistant")
    if reasoning := row.reasoning():
        said[-1] = {"reasoning": reasoning} | said[-1]
    if said[0]["role"] != "assistant" or not asked:
        # The answer comes with its conversation, of which only the last turn counts. It may repeat the prompt.
        asked, said = _not_among(asked, said) + said[:-1], said[-1:]
    return row.chat(asked + said, len(asked))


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
        "opening": "open their conversation, so nothing asks for them and they are only context",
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
