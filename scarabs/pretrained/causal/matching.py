"""The built-in rewards: whether an answer is the expected text or number, or fits a pattern."""

import re
from fractions import Fraction

_THOUGHTS_END = "</think>"
# With thousands, decimals or a denominator. A dash after a word or a digit is no sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212]\$?)?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?(?:/(?P<denominator>\d+))?",
    re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_FINAL = re.compile(r"\\boxed\{([^{}]*)\}|<answer>(.*?)</answer>|^####(.*)$", re.MULTILINE)
_LONGEST_NUMBER = 400  # characters. A model that repeats a digit would otherwise pass Python's limit for integers


def _without_thoughts(text: str) -> str:
    return text.rpartition(_THOUGHTS_END)[2].strip()


def exact_match(completion: str, answer: str) -> float:
    return float(_without_thoughts(completion) == _without_thoughts(answer))


def final_number(text: str) -> Fraction | None:
    """The last one: in the last `\\boxed{}`, `<answer>` or line after `####` that has any, or else in the text."""
    text = _LATEX_FRACTION.sub(r"\1/\2", _without_thoughts(text)).replace("{,}", ",")
    marked = ["".join(parts) for parts in _FINAL.findall(text)]
    for part in (*reversed(marked), text):
        if found := list(_NUMBER.finditer(part)):
            last = found[-1]
            if len(last[0]) > _LONGEST_NUMBER or not (denominator := int(last["denominator"] or 1)):
                return None
            number = Fraction(f"{last['digits'].replace(',', '')}e{last['exponent'] or 0}") / denominator
            return -number if last["sign"] else number
    return None


def number_match(completion: str, answer: str) -> float:
    """A fraction that has no end in decimals may be rounded to six digits."""
    given, expected = final_number(completion), final_number(answer)
    if given is None or expected is None:
        return 0.0
    is_endless = any(10**_LONGEST_NUMBER % number.denominator for number in (given, expected))
    return float(given == expected or (is_endless and abs(given - expected) * 100_000 <= abs(expected)))


def pattern_match(completion: str, pattern: str) -> float:
    return float(bool(re.search(pattern, completion.strip(), re.DOTALL)))
