"""Each learnt turn as the prompt that the model will see and the answer that it must write, up to its stop token."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from scarabs.pretrained.causal.chats import checking
from scarabs.pretrained.causal.chats.literal import as_text
from scarabs.pretrained.causal.chats.messages import BadChat, Chat, Message
from scarabs.pretrained.causal.chats.quirks import Quirk, quirks_to_try, with_quirks
from scarabs.pretrained.causal.chats.template import ANSWER, QUESTION, THINK_TAGS, THINKING, Template

_ANCHOR = "\ufdd1"  # a noncharacter of Unicode, which no text has
_SHAPES_KEPT = 1000
_CALL = {"type": "function", "function": {"name": "gnu", "arguments": {"herd": "Zebra"}}}
_CALLING, _RESULT = ANSWER | {"content": "", "tool_calls": [_CALL]}, {"role": "tool", "content": "Impala"}


class Segment(NamedTuple):
    text: str
    is_learnt: bool


class Ending(NamedTuple):
    """How one kind of turn ends."""

    stop: str  # the token at which generation stops
    dropped: str = ""  # a marker that the template writes there, but that is no token of this tokenizer
    added: str = ""  # what the template does not write until the next turn, or at all


class ChatWriter:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.template = tokenizer, Template(tokenizer)
        self._quirks_by_shape: dict[str, tuple[Quirk, ...]] = {}

    def prompt(self, chat: Chat, thinks: bool) -> str:
        """What asks for the turn after all of these messages."""
        chat = self._with_thoughts_apart(replace(chat, first_learnt=len(chat.messages)))
        chat = self._thinking(chat) if thinks else chat
        return self.template.write(chat, self._for_template(chat), for_answer=True)

    def whole(self, chat: Chat) -> str:
        """All of these messages, as a reward model reads them."""
        chat = self._with_thoughts_apart(replace(chat, first_learnt=len(chat.messages)))
        return self.template.write(chat, self._for_template(chat))

    def examples(self, chat: Chat, thinks: bool) -> list[list[Segment]]:
        """Turns share an example as long as the template leaves the earlier ones as the model wrote them."""
        chat = self._with_thoughts_apart(chat)
        if not chat.learnt_turns()[0]:
            raise BadChat("the assistant speaks first, so nothing asks for its answer. Put a message before it.")
        chat = self._thinking(chat) if thinks else chat
        messages, examples, so_far = self._for_template(chat), list[list[Segment]](), ""
        merged = len(chat.messages) - len(messages)
        for at in chat.learnt_turns():
            prompt, answer = self._turn(chat, messages[: at - merged + 1])
            checking.check_words(messages[at - merged], at, answer)
            answer = self._ended(answer, messages[at - merged], at)
            if examples and prompt.startswith(so_far):
                examples[-1] += [Segment(prompt[len(so_far) :], False), Segment(answer, True)]
            else:
                examples.append([Segment(prompt, False), Segment(answer, True)])
            so_far = prompt + answer
        return examples

    def _thinking(self, chat: Chat) -> Chat:
        """With the options under which the model reasons, unless the row has its own."""
        options = {key: value for key, value in THINKING.items() if self.template.mentions(key)}
        return replace(chat, options=options | dict(chat.options))

    def has_reasoning(self, chat: Chat) -> bool:
        return any("reasoning" in self._thoughts_apart(chat.messages[at]) for at in chat.learnt_turns())

    def shows_tools(self, chat: Chat) -> bool:
        """DeepSeek's template writes calls, but leaves the list of tools to the system prompt."""
        shown = self.template.write(chat, [QUESTION], for_answer=True)
        bare = self.template.write(replace(chat, tools=None), [QUESTION], for_answer=True)
        if shown != bare:
            return True
        if not self._sample_call(_CALLING):
            raise BadChat("the chat template leaves out the tools. Set model.chat_template to one that has them.")
        return False

    # The conversation as this template needs it

    def _with_thoughts_apart(self, chat: Chat) -> Chat:
        self.template.check_options(chat)
        return replace(chat, messages=[self._thoughts_apart(self._without_stop(one)) for one in chat.messages])

    def _without_stop(self, message: Message) -> Message:
        """Some sets end each answer with the stop token already."""
        text = message["content"].rstrip()
        stop = next((stop for stop in self.stops if text.endswith(stop)), None)
        return message | {"content": text.removesuffix(stop)} if stop and message["role"] == "assistant" else message

    def _thoughts_apart(self, message: Message) -> Message:
        """Thoughts within the content, which a template for reasoning would strip or misplace."""
        opening, closing = map(str.strip, THINK_TAGS)
        if message["role"] != "assistant" or closing not in message["content"] or not self.template.takes_reasoning:
            return message
        thoughts, _, content = message["content"].partition(closing)
        if not (thoughts.lstrip().startswith(opening) or thoughts.endswith("\n") or content.startswith("\n")):
            return message | {"content": as_text(message["content"], [closing])}  # it only speaks of the tag
        both = [message.get("reasoning"), thoughts.strip().removeprefix(opening).strip()]
        reasoning = "\n".join(dict.fromkeys(filter(None, both)))
        return message | {"content": content.lstrip()} | ({"reasoning": reasoning} if reasoning else {})

    def _for_template(self, chat: Chat) -> list[Message]:
        messages = as_text(chat.messages, [*self.template.turn_tokens, *self.stops])
        return with_quirks(messages, self._quirks(chat))

    def _quirks(self, chat: Chat) -> tuple[Quirk, ...]:
        """The fewest with which the template shows all of a conversation of this shape."""
        stand_in = checking.stand_in(chat)
        shape = json.dumps([stand_in.messages, bool(chat.tools), chat.options, chat.first_learnt], default=str)
        if (known := self._quirks_by_shape.get(shape)) is not None:
            return known
        problems = []
        for quirks in quirks_to_try(stand_in.messages):
            try:
                self._check_stand_in(stand_in, with_quirks(stand_in.messages, quirks))
            except BadChat as problem:
                problems.append(problem)
                continue
            if len(self._quirks_by_shape) < _SHAPES_KEPT:
                self._quirks_by_shape[shape] = quirks
            return quirks
        # One that a quirk cured is not the cause.
        raise next((one for one in problems if "refuses these" not in str(one)), problems[-1])

    def _check_stand_in(self, chat: Chat, messages: list[Message]) -> None:
        merged = len(chat.messages) - len(messages)
        if not chat.learnt_turns():
            checking.check_context(chat, len(chat.messages), self.template.write(chat, messages, for_answer=True))
        for at in chat.learnt_turns():
            prompt, answer = self._turn(chat, messages[: at - merged + 1])
            checking.check_context(chat, at, prompt)
            checking.check_answer(chat, at, answer)

    # One turn

    def _turn(self, chat: Chat, messages: list[Message]) -> tuple[str, str]:
        """The prompt for the last of the messages, and that message as it must follow the prompt."""
        template, (*before, turn) = self.template, messages
        prompt, whole = template.write(chat, before, for_answer=True), template.write(chat, messages)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            # The template writes the context or the turn's header otherwise once the turn is there.
            before[-1] = before[-1] | {"content": (before[-1]["content"] or "") + _ANCHOR}
            *context, header = template.write(chat, before, for_answer=True).split(_ANCHOR)
            rest = template.write(chat, [*before, turn]).split(_ANCHOR, len(context))[-1]
            answer = rest[len(template.shared_start(header, rest)) :]
        return prompt, self._with_thoughts(prompt, template.trimmed(answer), turn.get("reasoning", ""))

    def _with_thoughts(self, prompt: str, answer: str, reasoning: str) -> str:
        """Many templates write a turn as it is remembered, without the thoughts that the model must first produce."""
        if (marks := self.template.thought_marks) is None:
            return answer
        opening, closing = marks.opening.strip(), marks.closing.strip()
        thoughts, is_closed, rest = answer.partition(closing)
        if is_closed and thoughts.replace(opening, "").strip():  # the template has written them
            return answer
        is_open = prompt.rstrip().endswith(opening)
        if (is_closed and not reasoning) or not (is_open or reasoning) or prompt.rstrip().endswith(closing):
            return answer
        closed = closing + rest if is_closed else marks.closing + answer
        return reasoning + closed if is_open else marks.opening + reasoning + closed

    def _ended(self, answer: str, turn: Message, at: int) -> str:
        ending = self._call_ending if "tool_calls" in turn else self._answer_ending
        if not answer.endswith(tuple(self.stops)) or ending.added:
            answer = answer.removesuffix(ending.dropped) + (ending.added or ending.stop)
        last = next(stop for stop in self.stops if answer.endswith(stop))
        if early := [stop for stop in self.stops if stop in answer.removesuffix(last)]:
            raise BadChat(
                f"the chat template writes {early[0]}, at which generation stops, in the middle of message {at + 1}. "
                "Split that message, or set model.chat_template."
            )
        return answer

    # How turns end

    @cached_property
    def stops(self) -> list[str]:
        """The tokens that end a turn of the assistant's."""
        endings = [self._answer_ending, self._call_ending] if self.tokenizer.chat_template else []
        return list(dict.fromkeys([*(ending.stop for ending in endings), self.tokenizer.eos_token]))

    @cached_property
    def _closes_turns(self) -> bool:
        return bool(self.template.trimmed(self.template.sample(QUESTION, ANSWER).rpartition("Zebra")[2]))

    @cached_property
    def _answer_ending(self) -> Ending:
        return self._ending(self.template.sample(QUESTION, ANSWER), self.template.sample(QUESTION, ANSWER, QUESTION))

    @cached_property
    def _call_ending(self) -> Ending:
        called, usual = self._sample_call(_CALLING), self._answer_ending
        if not called:
            return usual
        ending = self._ending(called, self._sample_call(_CALLING, _RESULT))
        # A marker that closes each of several calls does not end the turn.
        twice = self._sample_call(_CALLING | {"tool_calls": [_CALL, _CALL]})
        if ending.stop != usual.stop and twice.count(ending.stop) > called.count(ending.stop):
            return Ending(usual.stop)
        return ending

    def _sample_call(self, *messages: Message) -> str:
        """Empty where the template writes no calls."""
        given = [QUESTION, *messages]
        samples = (self.template.sample(*with_quirks(given, quirks)) for quirks in quirks_to_try(given))
        return next((sample for sample in samples if "gnu" in sample and "Zebra" in sample), "")

    def _ending(self, as_last: str, as_followed: str) -> Ending:
        """From a sample whose last turn holds `Zebra`, and the same with a message after it."""
        template, end_token = self.template, self.tokenizer.eos_token
        tail = template.trimmed(as_last.rpartition("Zebra")[2])
        if self._closes_turns:
            last = template.pieces(tail)[-1] if tail else ""
            if last in template.added_tokens or last == end_token:
                return Ending(last)
            return Ending(end_token, last if template.is_marker(last) else "", end_token)
        # The model stops by writing the marker of the next role.
        following = as_followed.rpartition("Zebra")[2].removeprefix(tail)
        marker = template.pieces(following.lstrip())[0] if following.strip() else ""
        if marker in template.added_tokens:
            return Ending(marker, added=following[: following.index(marker)] + marker)
        return Ending(end_token, added=end_token)
