"""Lists that are written as text: how a column writes them, and their items."""

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data import values
from scarabs.features.words import split_words

WHITESPACE = "whitespace"
# Prose and names do not hold these. Hive writes the control characters.
_SURE_SEPARATORS = ("|", "^", "\x01", "\x02", "\x03")
_DOUBTFUL_SEPARATORS = (";", ",", "\u3001", "#", WHITESPACE)
_CALL = r"(?:(?:np\.)?array|tensor|(?:frozen)?set|deque|[lL]ist|WrappedArray|Array(?:Seq|Buffer)?|Vector|Seq|c|POINT ?)"
_WRAPPED = re.compile(rf"(?:{_CALL}|ARRAY)?[\[({{].*[\])}}]", re.DOTALL)
_UNWRAPPING = (
    (rf"(?s)^{_CALL}\((.*?)(?:,\s*(?:dtype|device|shape|maxlen)=.*)?\)$", r"(\1)"),
    (r"(?s)^\(([\[{].*[\]}])\)$", r"\1"),
    (r"(?s)^(?:ARRAY)?[\[({]\s*(.*?)\s*[\])}]$", r"\1"),
    (r"np\.\w+\(([^()]*)\)", r"\1"),  # how NumPy 2 prints a scalar
    (r"\bNULL\b", "null"),
)


class ListForm(NamedTuple):
    separator: str | None = None
    wrapped: bool | None = None


def read_lists(array: pa.Array, form: ListForm) -> values.Lists:
    if not values.is_text(array.type):
        return values.lists(array, form.separator)
    texts, separator = pc.utf8_trim_whitespace(array), form.separator
    if form.wrapped:
        texts = _unwrapped(texts)
        if not separator:
            return values.lists(pc.replace_substring_regex(texts, "(?s)^(.+)$", r"[\1]"))
    if separator == WHITESPACE:
        texts, separator = pc.replace_substring_regex(texts, r"\s+", " "), " "
    return values.lists(texts, separator)


def _unwrapped(texts: pa.Array) -> pa.Array:
    for pattern, replacement in _UNWRAPPING:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def detect_form(texts: list[str], is_list: bool, is_named: bool) -> ListForm | None:
    """From a sample of a column's distinct values. `is_list` if its kind says so, and `is_named` if its name does."""
    if sum(bool(_WRAPPED.fullmatch(text)) for text in texts) < 0.9 * len(texts):
        separator = _separator(texts, is_list, is_named)
        return ListForm(separator) if separator else None
    inner = _unwrapped(pa.array(texts, pa.large_string())).to_pylist()
    if any("," in text or text.startswith(("'", '"')) for text in inner):
        return ListForm(wrapped=True)
    separator = _separator(inner, is_list, is_named)
    return ListForm(separator, wrapped=True) if separator or is_list else None


def _separator(texts: list[str], is_list: bool, is_named: bool) -> str | None:
    for separator in (*_SURE_SEPARATORS, *_DOUBTFUL_SEPARATORS):
        parts = (text.split(None if separator == WHITESPACE else separator) for text in texts)
        rows = [row for items in parts if (row := [item.strip() for item in items if item.strip()])]
        plural = sum(len(row) > 1 for row in rows)
        if not plural or plural < (0.01 if is_list else 0.1) * len(rows):
            continue
        if is_list or separator in _SURE_SEPARATORS or _are_lists(rows, separator, is_named):
            return separator
    return None


def _are_lists(rows: list[list[str]], separator: str, is_named: bool) -> bool:
    """The parts of `Smith, John` and `New York` each keep to their place. A list's items can stand anywhere."""
    items = [item for row in rows for item in row]
    lengths = {len(row) for row in rows}
    if all(re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?|nan", item) for item in items) and _are_vectors(items, lengths):
        return True
    are_ids = sum(bool(re.fullmatch(r"[\w.:-]*\d[\w.:-]*", item)) for item in items) >= 0.9 * len(items)
    if are_ids and (is_named or len(lengths) > 2 or max(lengths) > 4):
        return True
    words = pc.list_value_length(split_words(pa.array(items[:1000], pa.large_string())))
    is_prose = (pc.mean(words).as_py() or 0) > (3 if all(map(str.isascii, items[:1000])) else 7)
    if is_prose or (separator == WHITESPACE and not are_ids):  # words with spaces between them are read as text
        return False
    if is_named or (separator != WHITESPACE and len(lengths) > 3):
        return True
    firsts, later = {row[0] for row in rows}, [item for row in rows for item in row[1:]]
    return sum(item in firsts for item in later) >= 0.5 * len(later)


def _are_vectors(numbers: list[str], lengths: set[int]) -> bool:
    return len(lengths) == 1 and sum("." in number for number in numbers) >= 0.25 * len(numbers)
