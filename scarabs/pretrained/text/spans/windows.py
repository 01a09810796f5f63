"""A text as tokens that know their characters, cut into windows that a model can take."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class Window(NamedTuple):
    tokens: list[int]
    types: list[int]
    shift: int  # from a token's number in the text to its place here
    held: range  # the text's tokens that are in it
    central: range  # and those that have more context here than in any other


@dataclass(frozen=True)
class Tokenized:
    """The text's own tokens begin at `start`. All the others, such as a question's, are in every window."""

    tokens: list[int]
    types: list[int]
    start: int
    starts: list[int]  # the characters of each of its tokens
    ends: list[int]

    @classmethod
    def of(cls, tokenizer: Any, text: str, question: str | None = None) -> Self:
        texts = (text,) if question is None else (question, text)
        encoded = tokenizer.backend_tokenizer.encode(*texts)
        own = [at for at, sequence in enumerate(encoded.sequence_ids) if sequence == len(texts) - 1]
        tokens, offsets = encoded.ids or [tokenizer.pad_token_id], encoded.offsets
        # Some tokenizers count the space before a word as part of it.
        starts = [end - len(text[start:end].lstrip()) for start, end in (offsets[at] for at in own)]
        ends = [offsets[at][1] for at in own]
        return cls(tokens, encoded.type_ids or [0], own[0] if own else len(tokens), starts, ends)

    def covering(self, start: int, end: int) -> range:
        """The tokens that have any of these characters."""
        return range(bisect_right(self.ends, start), bisect_left(self.starts, end))

    def windows(self, max_length: int) -> list[Window]:
        """They overlap by a third of `max_length`."""
        size, end = len(self.starts), self.start + len(self.starts)
        room = max(max_length - len(self.tokens) + size, 1)
        shared = min(max_length // 3, room // 2)
        found = []
        for first in range(0, max(size - shared, 1), room - shared):
            last = min(first + room, size)
            tokens, types = (
                whole[: self.start] + whole[self.start + first : self.start + last] + whole[end:]
                for whole in (self.tokens, self.types)
            )
            central_start = 0 if first == 0 else first + shared // 2
            central_end = size if last == size else last - shared + shared // 2
            central = range(central_start, central_end)
            found.append(Window(tokens, types, self.start - first, range(first, last), central))
        return found
