"""Columns as keys, numbers, instants or lists. A value means the same whichever format it came in.

Text is examined once for each distinct value, not once a row.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import quoted
from scarabs.data import dates
from scarabs.data.source import DAY_FIRST, DECIMAL_MARK, OWN_NOTES, BadValue, column_of

GAP = ""
# For so few values, as in a request, the fixed cost of Arrow's calls is most of the time. Plain ones take a shortcut.
FEW = 256
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# These are gaps among numbers and dates only: among words, `NA` may be Namibia.
GAP_WORDS = {"", "-", "--", ".", "?", "\\n", "#n/a", "n/a", "na", "<na>", "nat", "nil", "none", "null"}
GAP_WORDS |= {"n.a.", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "\u2013", "\u2014"}
GAP_WORDS |= {day + time for day in ("0000-00-00", "00.00.0000", "00/00/0000") for time in ("", " 00:00:00")}
GAP_WORDS |= {sign + word for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")}
_GAP_WORDS = pa.array(sorted(GAP_WORDS), pa.large_string())
_ISO_TIME = r"^\d{4}(-\d\d-|/\d\d/)\d\d([T ]\d\d(:\d\d(:\d\d(\.\d{1,9})?)?)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)?)?$"
GROUPING = "[ '\u00a0\u202f]"
# For each decimal mark, the numbers that are written with it.
WRITTEN_WITH = {
    mark: rf"[+-]?((\d+|[1-9]\d{{0,2}}(([{other}]|{GROUPING})\d{{3}})+)([{mark}]\d+)?|[{mark}]\d+)([eE][+-]?\d+)?"
    for mark, other in ((",", "."), (".", ","))
}
_FLAGS = pa.array(["True", "TRUE", "False", "FALSE"], pa.large_string())
_PLAIN_WORD = re.compile(r"(?!(True|TRUE|False|FALSE)$)(\w+|[A-Za-z](?!.*  )[\w ./-]*\w)", re.ASCII)
# Soft hyphens, zero-width spaces, marks of direction and byte order, and the choice between an emoji and its glyph.
_INVISIBLE = "\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufe0e\ufe0f\ufeff"
_JOINERS = "\u200c\u200d"
# Ligatures, and full- and half-width forms. NFKC as a whole would also turn m² into m2, and 2⁵ into 25.
_OTHER_WIDTHS = "\ufb00-\ufb06\uff01-\uffee"
_TYPOGRAPHIC = str.maketrans("\u2010\u2011\u2212\u2018\u2019\u201c\u201d", "---''\"\"")
_LOOKALIKE = rf"[{_INVISIBLE}{_JOINERS}{_OTHER_WIDTHS}{''.join(map(chr, _TYPOGRAPHIC))}\t\n\r]|[^\P{{Zs}} ]|  "
_LIST_ITEM = r"""\s*(?:"([^"]*)"|'([^']*)'|(?:None|null|nan|NaN)\s*(?:,|$)|([^,]+))\s*,?"""


class Keys(NamedTuple):
    """Row `i` holds `texts[codes[i]]`. A gap is `GAP`, and `texts` may repeat."""

    codes: np.ndarray
    texts: pa.Array

    def by_row(self) -> pa.Array:
        """The text of each row."""
        return self.texts.take(self.codes)

    def first_row(self, chosen: np.ndarray) -> tuple[int, str]:
        row = int(np.argmax(chosen[self.codes]))
        return row, self.texts[int(self.codes[row])].as_py()


class Lists(NamedTuple):
    lengths: np.ndarray
    items: pa.Array

    @contextmanager
    def blame_rows(self) -> Iterator[None]:
        """Report a bad item by the row that holds it."""
        try:
            yield
        except BadValue as bad:
            raise BadValue(int(np.searchsorted(np.cumsum(self.lengths), bad.row, side="right")), bad.problem) from None


def flags(array: pa.Array) -> np.ndarray:
    return (array.fill_null(False) if array.null_count else array).to_numpy(zero_copy_only=False)


def gaps(texts: pa.Array) -> np.ndarray:
    """Which of the texts of `keys` stand for a missing value. Words such as `NA` are found by `gap_words`."""
    return flags(pc.equal(texts, GAP))


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(texts, pattern))


def any_text_has(texts: pa.Array, *marks: bytes) -> bool:
    """A search of the raw bytes, which spares most columns of ids a pattern."""
    data = texts.buffers()[2]
    return data is not None and any(map(data.to_pybytes().__contains__, marks))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_time(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def _notes(table: pa.Table, name: str | None) -> dict[bytes, bytes]:
    """Of the file that a column comes from."""
    own = (name and table.field(name).metadata) or {}
    return own if OWN_NOTES in own else table.schema.metadata or {}


def has_notes(table: pa.Table, name: str) -> bool:
    """Whether its file's way of writing numbers or dates bears on a column."""
    return not {DECIMAL_MARK, DAY_FIRST}.isdisjoint(_notes(table, name))


def decimal_mark(table: pa.Table, name: str | None = None) -> str | None:
    """Set where the table's numbers have decimal commas, or separators between their thousands."""
    return _notes(table, name).get(DECIMAL_MARK, b"").decode() or None


def plainly_written(texts: pa.Array, mark: str | None) -> pa.Array:
    if not mark or not is_text(texts.type):
        return texts
    plain = pc.replace_substring(pc.replace_substring_regex(texts, f"[^\\d{mark}eE+-]", ""), ",", ".")
    return pc.if_else(pc.match_substring_regex(texts, rf"^\s*{WRITTEN_WITH[mark]}\s*$"), plain, texts)


def number_column(table: pa.Table, name: str) -> pa.Array:
    return plainly_written(column_of(table, name), decimal_mark(table, name))


def time_column(table: pa.Table, name: str, pattern: str | None = None) -> pa.Array:
    """With its dates read in the order that `data.day_first` states, unless the column has a `pattern` of its own."""
    array, stated = column_of(table, name), _notes(table, name).get(DAY_FIRST)
    if pattern or not stated or not is_text(array.type):
        return array
    return dates.as_iso(pc.utf8_trim_whitespace(array), stated == b"True")


def keys(array: pa.Array, normalize: bool | None = False) -> Keys:
    """Values as canonical text: 7, 7.0, "7" and " 7.0" are all "7", while "007" stays itself.

    `normalize` also joins spellings that only look alike. Whatever stores keys must store that choice too.
    """
    if pa.types.is_nested(array.type):
        # Among lists a single value has become a list of one, so another is more surely at fault.
        is_plural = flags(pc.not_equal(pc.list_value_length(array), 1)) if is_list(array.type) else False
        row = int(np.argmax(flags(array.is_valid()).astype(int) + is_plural)) if len(array) else 0
        if array.null_count < len(array):
            raise BadValue(
                row,
                f"{quoted(array[row].as_py())} is not a single value. A flat list takes the kind sequence or vector, "
                "and an object the kind object. Flatten anything else, or add the column to data.ignore.",
            )
        array = pa.nulls(len(array))
    if isinstance(array, pa.ExtensionArray):  # UUIDs
        array = pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    if pa.types.is_null(array.type):
        array = array.cast(pa.large_string())
    if pa.types.is_float16(array.type):
        array = array.cast(pa.float32())
    codes, distinct = _distinct(array)
    if is_text(distinct.type) and len(distinct) <= FEW and (plain := plain_keys(distinct.to_pylist())):
        return Keys(codes, pa.array(plain, pa.large_string()))
    texts = _canonical(distinct)
    texts = texts.fill_null(GAP) if texts.null_count else texts
    return Keys(codes, normalized(texts) if normalize and is_text(distinct.type) else texts)


def _distinct(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    if not pa.types.is_dictionary(array.type):
        encoded = array.dictionary_encode(null_encoding="encode")
        return encoded.indices.to_numpy().astype(np.intp), encoded.dictionary
    if array.indices.null_count:
        return _distinct(array.dictionary_decode())
    codes, is_used = array.indices.to_numpy().astype(np.intp), np.zeros(len(array.dictionary), bool)
    is_used[codes] = True
    if is_used.all():
        return codes, array.dictionary
    return (np.cumsum(is_used) - 1)[codes], array.dictionary.filter(is_used)


def normalized(texts: pa.Array) -> pa.Array:
    """Canonical texts with plain spaces, letters of the usual width, and nothing invisible."""
    if flags(pc.string_is_ascii(texts)).all() and not any_text_has(texts, b"  ", b"\t", b"\n", b"\r"):
        return texts
    if not (odd := matches(texts, _LOOKALIKE)).any():
        return texts
    plain = pa.array(map(_plain_spelling, texts.filter(odd).to_pylist()), texts.type)
    return pc.replace_with_mask(texts, odd, _canonical(plain).fill_null(GAP))


def _plain_spelling(text: str) -> str:
    text = re.sub(f"[{_INVISIBLE}]", "", text).translate(_TYPOGRAPHIC)
    text = re.sub(f"[{_OTHER_WIDTHS}]+", lambda run: unicodedata.normalize("NFKC", run[0]), text)
    # Within Persian and Indic words and emoji, a joiner changes what is written. Beside Latin letters it does not.
    text = re.sub(rf"(?<![\u0600-\U0010ffff])[{_JOINERS}]+|[{_JOINERS}]+(?![\u0600-\U0010ffff])", "", text)
    return " ".join(text.split())


def plain_key(value: object) -> str | None:
    """What `keys` gives for a Python value, where that is plain to see."""
    if type(value) is str:
        return value if _PLAIN_WORD.fullmatch(value) else None
    return GAP if value is None else str(value) if type(value) is int else None


def plain_keys(cells: list[Any]) -> list[str] | None:
    """`None` unless each has a `plain_key`."""
    types = set(map(type, cells))
    if types == {int}:
        return list(map(str, cells))
    if types == {str}:
        return cells if all(map(_PLAIN_WORD.fullmatch, set(cells))) else None
    found: list[Any] = list(map(plain_key, cells))
    return None if None in found else found


def _canonical(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_floating(kind):
        return _float_text(values)
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        text = (values if pa.types.is_time(kind) else values.cast(pa.timestamp(kind.unit))).cast(pa.large_string())
        return pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?$", "")
    try:
        text = values.cast(pa.large_string())
    except pa.ArrowInvalid:  # bytes that are not text
        return pa.array([value and value.hex() for value in values.to_pylist()], pa.large_string())
    if pa.types.is_integer(kind):
        return text
    text = pc.utf8_trim_whitespace(text)
    if not flags(pc.string_is_ascii(text).fill_null(True)).all():
        text = pc.utf8_normalize(text, "NFC")  # macOS writes an accent apart from its letter
    if flags(spelt := pc.is_in(text, _FLAGS)).any():
        text = pc.if_else(spelt, pc.ascii_lower(text), text)
    if any_text_has(text, b"."):
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")
    if any_text_has(text, b"+", b"-") and (power := matches(text, r"^-?\d(\.\d+)?[eE][+-]\d\d?$")).any():
        text = pc.replace_with_mask(text, power, _float_text(text.filter(power).cast(pa.float64())))
    return text


def _float_text(values: pa.Array) -> pa.Array:
    whole = pc.and_(pc.equal(values, pc.floor(values)), pc.less(pc.abs(values), 2.0**63))
    integers = pc.if_else(whole, values, None).cast(pa.int64(), safe=False)
    text = pc.if_else(whole, integers.cast(pa.large_string()), values.cast(pa.large_string()))
    return pc.if_else(pc.is_finite(values), text, None)


def typed(texts: pa.Array) -> pa.Array:
    """Canonical texts as flags or numbers, if all of them are and none would change its spelling."""
    if matches(texts, "^(true|false)$").all():
        return pc.equal(texts, "true")
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            if flags(pc.equal(_canonical(numbers := texts.cast(kind)), texts.cast(pa.large_string()))).all():
                return numbers
    return texts.cast(pa.string())


def is_gap_word(text: str) -> bool:
    return text.lower() in GAP_WORDS


def gap_words(texts: pa.Array) -> np.ndarray:
    return flags(pc.is_in(pc.ascii_lower(texts), _GAP_WORDS))


def few_plain_numbers(texts: pa.Array) -> np.ndarray | None:
    """With NaN for a null. `None` unless they are few, and every text is a finite number."""
    if is_text(texts.type) and len(texts) <= FEW:
        with suppress(pa.ArrowInvalid):
            parsed = texts.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
            if np.count_nonzero(np.isfinite(parsed)) + texts.null_count == len(texts):
                return parsed
    return None


def parse_numbers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each text's number, or NaN; and which texts are words, neither a number nor a gap."""
    if not texts.null_count and (plain := few_plain_numbers(texts)) is not None:
        return plain, np.zeros(len(texts), bool)
    numeric = matches(texts, _NUMBER)
    parsed = np.full(len(texts), np.nan)
    parsed[numeric] = texts.filter(numeric).cast(pa.float64()).to_numpy()
    parsed[np.isinf(parsed)] = np.nan
    return parsed, ~numeric & ~gap_words(texts)


def numbers(array: pa.Array) -> np.ndarray:
    """Doubles, with NaN for a gap and for what is not finite."""
    if is_numeric(array.type) or pa.types.is_boolean(array.type):
        floats = array if pa.types.is_floating(array.type) else array.cast(pa.float64(), safe=False)
        found = floats.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
        return np.where(np.isfinite(found), found, np.nan)
    found = keys(array, normalize=True)
    return numbers_of(found)[found.codes]


def parse_quantities(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """As `parse_numbers`, with flags as 0 and 1."""
    parsed, words = parse_numbers(texts)
    if words.any():
        for flag, number in (("false", 0), ("true", 1)):
            spelt = flags(pc.equal(texts, flag))
            parsed[spelt], words[spelt] = number, False
    return parsed, words


def numbers_of(found: Keys) -> np.ndarray:
    """The number of each of the texts."""
    parsed, words = parse_quantities(found.texts)
    if words.any():
        row, text = found.first_row(words)
        comma = " set data.decimal to its decimal mark (',' or '.')," if re.search(r"\d,\d", text) else ""
        raise BadValue(
            row,
            f"{quoted(text)} is not a number. Write it plainly or leave the cell empty,{comma} "
            "or train with data.features.COLUMN.kind=category if the column holds names.",
        )
    return parsed


def looks_like_time(texts: pa.Array) -> np.ndarray:
    return matches(texts, _ISO_TIME)


def date_orders(texts: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which are dates such as 3/4/2025; and which of those must have the day first, or the month."""
    either = matches(texts, dates.EITHER_WAY)
    return either, either & matches(texts, dates.DAY_FIRST), either & matches(texts, dates.MONTH_FIRST)


def _day_is_first(found: Keys, trained: bool | None) -> bool | None:
    either, day, month = date_orders(found.texts)
    if not either.any():
        return trained
    shown = [is_first for is_first, rows in ((True, day), (False, month)) if rows.any()]
    if len(orders := {*shown, trained} - {None}) == 1:
        return orders.pop()
    row, text = found.first_row(either if not orders else day if trained is False else month)
    problem = "is in another order than other dates" if orders else "could have the day or the month first"
    raise BadValue(row, f"{quoted(text)} {problem}. Set data.day_first to true or false, or write 2025-01-31.")


def epoch_seconds(counts: np.ndarray) -> np.ndarray:
    """Counts since 1970 in seconds, ms, µs or ns. From 1973 to 5138, their size tells the unit."""
    return counts / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.abs(np.nan_to_num(counts)), side="right")


def serial_seconds(days: np.ndarray) -> np.ndarray:
    """From a spreadsheet's dates, which count days from the end of 1899."""
    return np.round((days - 25_569) * 86_400)


def instants(
    array: pa.Array,
    pattern: str | None = None,
    from_number: Callable[[np.ndarray], np.ndarray] = epoch_seconds,
    day_first: bool | None = None,
) -> np.ndarray:
    """Seconds since 1970, with NaN for a gap. A time with a zone is taken in UTC, one without as it stands."""
    if is_time(array.type):
        return _seconds(array)
    if is_numeric(array.type) and not pattern:
        return from_number(numbers(array))
    if not pattern and (plain := _few_plain_times(array)) is not None:
        return plain
    found = keys(array, normalize=not pattern)
    if pattern:
        seconds = _seconds(pc.strptime(found.texts, pattern, "s", error_is_null=True))
    else:
        seconds = from_number(parse_numbers(found.texts)[0])
    iso = looks_like_time(found.texts) & np.isnan(seconds) & ~gap_words(found.texts)
    seconds[iso] = _parse_iso(found.texts.filter(iso))
    if (unread := np.isnan(seconds) & ~gap_words(found.texts)).any() and not pattern:
        texts = dates.as_iso(found.texts, _day_is_first(found, day_first))
        local = unread & looks_like_time(texts)
        seconds[local] = _parse_iso(texts.filter(local))
    if (unread := unread & np.isnan(seconds)).any():
        row, text = found.first_row(unread)
        expected = f"the format {pattern!r}" if pattern else "a form such as 2025-01-31 14:00:00"
        fix = "data.features.COLUMN={kind: timestamp, format: '%d/%m/%Y'}"
        raise BadValue(row, f"{quoted(text)} is not a time in {expected}. Correct it, or give its format, as in {fix}.")
    return seconds[found.codes]


def _few_plain_times(texts: pa.Array) -> np.ndarray | None:
    """`None` unless they are few, and all are in ISO 8601: either all with a zone or all without."""
    if is_text(texts.type) and len(texts) <= FEW:
        for zone in None, "UTC":
            with suppress(pa.ArrowInvalid):
                return _seconds(texts.cast(pa.timestamp("us", zone)))
    return None


def _seconds(times: pa.Array) -> np.ndarray:
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("s"), safe=False)
    return numbers(times.cast(pa.int64())) / TICKS_PER_SECOND[times.type.unit]


def _parse_iso(texts: pa.Array) -> np.ndarray:
    """NaN for the first impossible date and for those after it."""
    texts = pc.replace_substring_regex(pc.replace_substring(texts, "/", "-"), r"(\.\d{6})\d+", r"\1")
    texts = pc.replace_substring_regex(texts, r"^(.{10})$", r"\1T00")
    texts = pc.replace_substring_regex(texts, r"^(.{11}[\d:.]+) ?(?:UTC|Z)?$", r"\1Z")
    texts = pc.replace_substring_regex(texts, r" ([+-])", r"\1")
    good, bad, seconds = 0, len(texts) + 1, np.full(len(texts), np.nan)
    count = len(texts)
    while count > good:  # Arrow does not say which text failed, so bisect
        try:
            seconds[:count] = _seconds(texts[:count].cast(pa.timestamp("us", "UTC")))
            good = count
        except pa.ArrowInvalid:
            bad = count
        count = (good + bad) // 2
    return seconds


def bracketed(texts: pa.Array) -> np.ndarray:
    return flags(pc.and_(pc.starts_with(texts, "["), pc.ends_with(texts, "]")))


def lists(array: pa.Array, separator: str | None = None) -> Lists:
    """Rows as lists. Text is read as `[a, b]`, or cut at `separator`; any other value is a list of one."""
    if not is_list(array.type):
        found = keys(array)
        array = _split(found.texts, separator).take(found.codes)
    items = array.flatten()
    if pa.types.is_dictionary(items.type):
        items = items.dictionary_decode()
    return Lists(pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64), items)


def _split(texts: pa.Array, separator: str | None) -> pa.Array:
    """Mark the end of each item with a control character, and cut there."""
    end = "\x1f"
    marked = pc.replace_substring(texts, separator, end) if separator else texts
    if (chosen := bracketed(texts)).any():
        written = texts.filter(chosen)
        inner = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(written, 1, -1))
        # NumPy prints no commas.
        spaced = pc.replace_substring_regex(inner, r"\s+", ",")
        inner = pc.if_else(pc.match_substring_regex(inner, r"^(?:[-+.\de\s]|nan)*$"), spaced, inner)
        items = pc.replace_substring_regex(inner, _LIST_ITEM, rf"\1\2\3{end}")
        items = pc.replace_substring_regex(items, f"{end}$", "")
        if (escaped := flags(pc.match_substring(written, "\\"))).any():
            pairs = zip(written.filter(escaped).to_pylist(), items.filter(escaped).to_pylist(), strict=True)
            exact = [_json_items(text, end) or fallback for text, fallback in pairs]
            items = pc.replace_with_mask(items, escaped, pa.array(exact, items.type))
        marked = pc.replace_with_mask(marked, chosen, items)
    return pc.split_pattern(pc.if_else(pc.equal(marked, GAP), None, marked), end)


def _json_items(text: str, end: str) -> str | None:
    try:
        return end.join("" if item is None else str(item) for item in json.loads(text))
    except ValueError:
        return None
