"""The built-in rewards: whether an answer is the expected text or number, or fits a pattern."""

import re
from fractions import Fraction

# As most models write them, and as Mistral's, Gemma and gpt-oss do.
THOUGHTS_STARTS = ("<think>", "[THINK]", "<|channel>thought", "<|channel|>analysis")
_THOUGHTS_ENDS = ("</think>", "[/THINK]", "<channel|>", "<|channel|>final<|message|>")
# With thousands, decimals or a denominator. A dash after a word or a digit is no sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212]\$?)?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?(?:/(?P<denominator>\d+))?",
    re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_DEGREES = re.compile(r"\^\{?\\circ\}?")
# Markdown's headings start with `####` too, so that counts only before a number that has the line to itself.
_FINAL = re.compile(
    r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>((?:(?!<answer>).)*?)</answer>|^####[ \t]*(\S+)[ \t\r]*$",
    re.MULTILINE | re.DOTALL,
)
# What stands before and after a number that is only a part of a root, a power, a fraction or a multiple of pi.
_OPERATOR_BEFORE = re.compile(r"(?:\^|\\?sqrt|\u221a|frac|\}\{|(?:pi|\u03c0|[})])/)[{(]?\Z")
_OPERATOR_AFTER = re.compile(r" ?(?:\\pi|\u03c0)|\^|\}\{")
_LONGEST_NUMBER = 400  # characters. A model that repeats a digit would otherwise pass Python's limit for integers


def without_thoughts(text: str) -> str:
    """Reasoning that never ends is no answer, whatever it last spoke of."""
    for end in _THOUGHTS_ENDS:
        text = text.rpartition(end)[2]
    return "" if text.lstrip().startswith(THOUGHTS_STARTS) else text.strip()


def exact_match(completion: str, answer: str) -> float:
    return float(without_thoughts(completion) == without_thoughts(answer))


def _without_latex(text: str) -> str:
    """That for fractions, degrees and thousands."""
    return _LATEX_FRACTION.sub(r"\1\2/\3\4", _DEGREES.sub("", text)).replace("{,}", ",").replace(",\\!", ",")


def final_number(text: str) -> Fraction | None:
    """The last one: in the last `\\boxed{}`, `<answer>` or line after `####` that has any, or else in the text."""
    text = _without_latex(without_thoughts(text))
    marked = ["".join(parts) for parts in _FINAL.findall(text)]
    for part in (*reversed(marked), text):
        if found := list(_NUMBER.finditer(part)):
            last = found[-1]
            if _OPERATOR_BEFORE.search(part, 0, last.start()) or _OPERATOR_AFTER.match(part, last.end()):
                return None
            if len(last[0]) > _LONGEST_NUMBER or not (denominator := int(last["denominator"] or 1)):
                return None
            number = Fraction(f"{last['digits'].replace(',', '')}e{last['exponent'] or 0}") / denominator
            return -number if last["sign"] else number
    return None


def is_several_numbers(text: str) -> bool:
    """With nothing to say which is the result, as in `12,5`, `1 200` or `(2, 3)`."""
    return not re.search(r"[^\W\d]|[=#]", text) and len(_NUMBER.findall(_without_latex(text))) > 1


def has_unclear_sign(text: str) -> bool:
    """Accounts write a negative number as `(3)` or `3-`. In a sentence, neither is a sign."""
    return bool(re.fullmatch(r"\W?\(\W?[\d.,]+\)|\W?[\d.,]+[-\u2212]", text.strip())) and (final_number(text) or 0) > 0


def number_match(completion: str, answer: str) -> float:
    """A fraction that has no end in decimals may be rounded to six digits."""
    given, expected = final_number(completion), final_number(answer)
    if given is None or expected is None:
        return 0.0
    is_endless = any(10**_LONGEST_NUMBER % number.denominator for number in (given, expected))
    return float(given == expected or (is_endless and abs(given - expected) * 100_000 <= abs(expected)))


def pattern_match(completion: str, pattern: str) -> float:
    return float(bool(re.search(pattern, completion.strip(), re.DOTALL)))


# Those that compare with the row's own answer. They are metrics as well as rewards.
MATCHES = {"exact_match": exact_match, "number_match": number_match}
