"""Lists that are written as text: how a column writes them, and their items."""

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data import values

WHITESPACE = "whitespace"
# Names do not hold these. Hive writes the control characters.
_SURE_SEPARATORS = ("|", "^", "\x01", "\x02", "\x03")
_DOUBTFUL_SEPARATORS = (";", ",", "\u3001", "#", "->", ">", WHITESPACE)
_PARTS_OF_IDS = ("::", ":", "/", "-", "_")
_WORDS_IN_A_NAME = 3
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
    for separator in (*_SURE_SEPARATORS, *_DOUBTFUL_SEPARATORS, *_PARTS_OF_IDS):
        parts = (text.split(None if separator == WHITESPACE else separator) for text in texts)
        rows = [row for items in parts if (row := [item.strip() for item in items if item.strip()])]
        plural = sum(len(row) > 1 for row in rows)
        if not plural or plural < (0.01 if is_list else 0.1) * len(rows):
            continue
        if (is_list and separator not in _PARTS_OF_IDS) or _are_lists(rows, separator, is_named):
            return separator
    return None


def _are_lists(rows: list[list[str]], separator: str, is_named: bool) -> bool:
    items, lengths = [item for row in rows for item in row], {len(row) for row in rows}
    if separator in _SURE_SEPARATORS:
        return _words_in_an_item(items) <= 2 * _WORDS_IN_A_NAME
    if separator in _PARTS_OF_IDS:
        return len(lengths) > 3 and _stand_anywhere(rows) and _words_in_an_item(items) <= _WORDS_IN_A_NAME
    if all(re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?|nan", item) for item in items) and _are_vectors(items, lengths):
        return True
    are_ids = sum(bool(re.fullmatch(r"[\w.:-]*\d[\w.:-]*", item)) for item in items) >= 0.9 * len(items)
    if are_ids and (is_named or len(lengths) > 2 or max(lengths) > 4):
        return True
    if separator == WHITESPACE:  # words with spaces between them are read as text
        return are_ids and _stand_anywhere(rows)
    return _words_in_an_item(items) <= _WORDS_IN_A_NAME and (is_named or len(lengths) > 3 or _stand_anywhere(rows))


def _stand_anywhere(rows: list[list[str]]) -> bool:
    """The parts of `Smith, John` and `New York` each keep to their place. A list's items do not."""
    firsts, later = {row[0] for row in rows}, [item for row in rows for item in row[1:]]
    return sum(item in firsts for item in later) >= 0.5 * len(later)


def _words_in_an_item(items: list[str]) -> float:
    # Two or three characters of Chinese or Japanese make a word.
    return sum(len(item.split()) + len(re.findall("[\u3040-\u9fff]", item)) / 3 for item in items) / len(items)


def _are_vectors(numbers: list[str], lengths: set[int]) -> bool:
    return len(lengths) == 1 and sum("." in number for number in numbers) >= 0.25 * len(numbers)
