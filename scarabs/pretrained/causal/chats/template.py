"""A model's chat template, and what sample conversations show of it: how a turn ends, and where thoughts go."""

import inspect
import re
from functools import cached_property
from typing import Any, NamedTuple

from scarabs.core.errors import quoted
from scarabs.pretrained.causal.chats.messages import REASONING_KEYS, BadChat, Chat, Message

# For instructions, where a model has no template of its own. The headings are Alpaca's (Taori et al. 2023).
INSTRUCTION_TEMPLATE = r"""
{{- bos_token -}}
{%- for message in messages -%}
    {%- if message.role == "system" -%}
        {{- message.content + "\n\n" -}}
    {%- elif message.role == "user" -%}
        {{- "### Instruction:\n" + message.content + "\n\n" -}}
    {%- elif message.role == "assistant" -%}
        {{- "### Response:\n" + message.content + eos_token -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "### Response:\n" -}}
{%- endif -%}
""".strip()
THINKING = {"enable_thinking": True, "thinking": True}  # the options that turn it on, where it is off by default
QUESTION, ANSWER = {"role": "user", "content": "Quagga"}, {"role": "assistant", "content": "Zebra"}
_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class ThoughtMarks(NamedTuple):
    """With the white space that models write around them."""

    opening: str
    closing: str


THINK_TAGS = ThoughtMarks("<think>\n", "\n</think>\n\n")
_THOUGHT_MARKS = (THINK_TAGS, ThoughtMarks("<|channel>thought\n", "\n<channel|>"))


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def write(self, chat: Chat, messages: list[Message], for_answer: bool = False) -> str:
        """Any messages, with the tools and the options of `chat`."""
        if not self.tokenizer.chat_template:
            raise BadChat(
                "these are messages, and the model's tokenizer has no chat template. Set model.chat_template, or give "
                "the prompt and the answer as plain text."
            )
        return self._rendered([self._as_expected(message) for message in messages], chat, for_answer)

    def _rendered(self, messages: list[Message], chat: Chat, for_answer: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=chat.tools, tokenize=False, add_generation_prompt=for_answer, **chat.options
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split()).rstrip(".")
            raise BadChat(f"the chat template refuses these messages: {cause}. Correct them.") from None

    def _as_expected(self, message: Message) -> Message:
        written = {key: value for key, value in message.items() if key not in ("reasoning", "weight")}
        if "reasoning" in message:
            written |= {key: message["reasoning"] for key in REASONING_KEYS if self.mentions(key)}
        if self._needs_parts and message["content"] is not None:
            written["content"] = [{"type": "text", "text": message["content"]}]
        return written

    def mentions(self, name: str) -> bool:
        return name in self._words

    @cached_property
    def _source(self) -> str:
        return str(self.tokenizer.chat_template)

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self._source))

    def check_options(self, chat: Chat) -> None:
        """They come from a row, and must not reach the arguments of transformers itself."""
        for key in chat.options:
            arguments = inspect.signature(self.tokenizer.apply_chat_template).parameters
            if key in (*arguments, "messages", *self.tokenizer.special_tokens_map) or not self.mentions(key):
                raise BadChat(
                    f"the chat template has no option {quoted(key)}. Remove it from chat_template_kwargs, or set "
                    "data.ignore=[chat_template_kwargs]."
                )

    # What samples show

    def sample(self, *messages: Message, **options: Any) -> str:
        """Empty where the template refuses it."""
        try:
            return self.write(Chat([], options=options), list(messages))
        except BadChat:
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates that can show images often take nothing but a list of parts."""

        def shows(content: Any) -> bool:
            try:
                return "Quagga" in self._rendered([QUESTION | {"content": content}], Chat([]), for_answer=True)
            except BadChat:
                return False

        return not shows("Quagga") and shows([{"type": "text", "text": "Quagga"}])

    @cached_property
    def thought_marks(self) -> ThoughtMarks | None:
        """Those that the model writes around its reasoning, if the template names them."""
        return next((marks for marks in _THOUGHT_MARKS if any(mark.strip() in self._source for mark in marks)), None)

    @cached_property
    def takes_reasoning(self) -> bool:
        shown = self.sample(QUESTION, ANSWER | {"reasoning": "Okapi"}, **THINKING)
        return "Okapi" in shown or self.thought_marks is not None

    @cached_property
    def added_tokens(self) -> dict[str, Any]:
        return {token.content: token for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()}

    @cached_property
    def _piece(self) -> re.Pattern[str]:
        named = [text for text in self.added_tokens if text in self._source] + [self.tokenizer.eos_token]
        tokens = map(re.escape, sorted(filter(None, named), key=len, reverse=True))
        return re.compile("|".join([*tokens, _MARKER, "."]), re.DOTALL)

    def pieces(self, text: str) -> list[str]:
        """Its markers, such as `<|im_end|>`, and the single characters between them."""
        return self._piece.findall(text)

    def is_marker(self, piece: str) -> bool:
        return len(piece) > 1 or piece in self.added_tokens

    def shared_start(self, one: str, other: str) -> str:
        return "".join(_shared(self.pieces(one), self.pieces(other)))

    @cached_property
    def _trailer(self) -> str:
        """What follows the last turn's end, whoever spoke it: a line end, an end token, or the next turn's header."""
        ends = [self.sample(QUESTION).rpartition("Quagga")[2], self.sample(QUESTION, ANSWER).rpartition("Zebra")[2]]
        shared = _shared(*(self.pieces(end)[::-1] for end in ends))[::-1]
        first = next((at for at, piece in enumerate(shared) if self.is_marker(piece)), len(shared))
        return "".join(shared[first + 1 :])

    def trimmed(self, last_turn: str) -> str:
        return last_turn.removesuffix(self._trailer).rstrip()

    @cached_property
    def turn_tokens(self) -> list[str]:
        """The special tokens that part one turn from the next."""
        text = self.sample(QUESTION, ANSWER) + self.sample(QUESTION, ANSWER, QUESTION)
        named = [*self.pieces(text), self.tokenizer.bos_token, self.tokenizer.eos_token]
        thoughts = "".join(self.thought_marks or ())
        return [
            piece
            for piece in dict.fromkeys(named)
            if piece in self.added_tokens and self.added_tokens[piece].special and piece not in thoughts
        ]


def _shared(one: list[str], other: list[str]) -> list[str]:
    differing = (at for at, (piece, its) in enumerate(zip(one, other, strict=False)) if piece != its)
    return one[: next(differing, len(other))]
