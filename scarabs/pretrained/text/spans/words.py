"""Words in any script. Chinese and Japanese have no spaces, so there each character is one."""

import re
from collections.abc import Sequence

_UNSPACED = r"\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
# Combining marks, and the vowel signs of Indic scripts and Thai, are no part of `\w`.
_MARKS = r"\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0e4e"
UNSPACED = re.compile(f"[{_UNSPACED}]")
WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}])+")
_WORD_OR_SIGN = re.compile(rf"{WORD.pattern}|\S")
_WIDE = re.compile(rf"[{_UNSPACED}\u3000-\u303f\uff00-\uffef]")
# In these scripts a word's particles, or all words, are written without a space.
_JOINED = re.compile(rf"[{_UNSPACED}\u0590-\u06ff\u0e00-\u109f\u1780-\u17ff\uac00-\ud7af]")

Span = tuple[int, int]


def word_spans(text: str) -> list[Span]:
    return [word.span() for word in _WORD_OR_SIGN.finditer(text)]


def cuts_word(text: str, place: int) -> bool:
    """Whether a place is within a word, in a script that shows where words end."""
    pair = text[place - 1 : place + 1] if place else ""
    return len(pair) == 2 and bool(WORD.fullmatch(pair)) and "_" not in pair and not _JOINED.search(pair)


def joined(words: Sequence[str], always_spaced: bool = False) -> tuple[str, list[Span]]:
    text, spans = "", []
    for word in words:
        if text and (always_spaced or not (_WIDE.match(text[-1]) and _WIDE.match(word))):
            text += " "
        spans.append((len(text), len(text) + len(word)))
        text += word
    return text, spans


def located(words: Sequence[str], text: str) -> list[Span] | None:
    """Where the words stand in the text, if it holds them and nothing else."""
    spans, end = [], 0
    for word in words:
        if (start := text.find(word, end)) < 0 or text[end:start].strip():
            return None
        spans.append((start, end := start + len(word)))
    return None if text[end:].strip() else spans


def occurrences(part: str, text: str) -> list[Span]:
    """As whole words, if there are any such."""
    found = [match.span() for match in re.finditer(re.escape(part), text)] if part else []
    edges = {edge for span in word_spans(text) for edge in span} if len(found) > 1 else set()
    return [span for span in found if edges.issuperset(span)] or found
