"""A control token that a user's text spells out, such as `</s>`, stays text."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

# A noncharacter of Unicode. After a control token's first character, it hides that token from templates and searches.
_BREAK = "\ufdd0"


def as_text(value: Any, tokens: Sequence[str]) -> Any:
    """Any JSON value, with these tokens hidden in its texts."""
    if isinstance(value, dict):
        return {key: as_text(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(item, tokens) for item in value]
    if isinstance(value, str):
        for token in tokens:
            value = value.replace(token, token[0] + _BREAK + token[1:])
    return value


def revealed(text: str) -> tuple[str, list[int]]:
    """The text as it was, and where the hidden tokens start in it."""
    starts = [found.start() - 1 - number for number, found in enumerate(re.finditer(_BREAK, text))]
    return text.replace(_BREAK, ""), starts


@lru_cache(maxsize=2)
def without_control_tokens(tokenizer: Any) -> Any:
    """A copy of a `tokenizers.Tokenizer`, since threads share the original."""
    copy = type(tokenizer).from_str(tokenizer.to_str())
    copy.encode_special_tokens = True
    return copy


def spelt_out(tokenizer: Any, token: str) -> list[int]:
    """Its text's own tokens, without the space that some tokenizers put before a text."""
    plain = without_control_tokens(tokenizer)
    start, whole = (plain.encode(text, add_special_tokens=False).ids for text in ("\n", f"\n{token}"))
    return whole[len(start) :] if whole[: len(start)] == start else plain.encode(token, add_special_tokens=False).ids
