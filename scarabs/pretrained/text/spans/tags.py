"""From words' tags to entities, as the CoNLL script and seqeval's default read them."""

import re
from collections.abc import Sequence

_PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.+))?", re.DOTALL)
_SAME = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES


def parts(tag: str) -> tuple[str, str]:
    """Its prefix, which is empty for a plain tag, and its type."""
    if found := _PREFIXED.fullmatch(tag):
        return _SAME.get(found[1], found[1]), found[2] or "entity"
    return ("O", "") if tag == "O" else ("", tag)


def inner(tag: str, known: Sequence[str]) -> str:
    """The tag for the later sub-words of a word."""
    following = [inside for prefix in "IM" if (inside := prefix + tag[1:]) in known]
    return following[0] if parts(tag)[0] == "B" and following else tag


def entities(tags: Sequence[str], has_outside: bool = True) -> list[tuple[int, int, str]]:
    """Their first and last words, and types. Plain tags make runs; or, in a set without `O`, a word each."""
    found: list[tuple[int, int, str]] = []
    is_open = False
    for at, tag in enumerate(tags):
        prefix, kind = parts(tag) if has_outside or len(tag) > 1 else ("", tag)
        prefix = prefix or ("I" if has_outside else "S")
        if is_open and prefix in "IE" and found[-1][2] == kind:
            found[-1] = found[-1][0], at, kind
        elif prefix != "O":
            found.append((at, at, kind))
        is_open = prefix in "BI"
    return found
