"""Dates as people and spreadsheets write them, rewritten as ISO 8601 has them."""

import re

import pyarrow as pa
import pyarrow.compute as pc

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?i:{'|'.join(_MONTHS)})(?i:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_TIME = r"(?:,?[ T](?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?)"
_TIME += r" ?(?P<half>(?i:[ap]m))?(?P<zone>Z|UTC|[+-]\d\d:?\d\d)?)?$"
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", r"(?P<year>\d{4})"
_PLAIN = (
    rf"^{_YEAR}[-/.年]{_MONTH}[-/.月]{_DAY}日?",
    rf"^{_DAY}\.{_MONTH}\.{_YEAR}",
    rf"^{_DAY}[- /](?P<month>{_NAME})[- /](?P<year>\d{{4}}|\d\d)",
    rf"^(?P<month>{_NAME}) {_DAY},? {_YEAR}",
)
# Those where only a number above 12 tells the day from the month.
EITHER_WAY = r"^(\d\d?/\d\d?/(\d{4}|\d\d)|\d\d?-\d\d?-\d{4})($|,?[ T]\d)"
SHORT_YEAR = r"^\d\d/\d\d/([0-2]\d|3[01])($|[ ,T])"  # which might be the day, after a year and a month
DAY_FIRST, MONTH_FIRST = r"^(1[3-9]|[23]\d)[/-]", r"^\d\d?[/-](1[3-9]|[23]\d)[/-]"
LOCAL = "|".join([*(re.sub(r"\?P<\w+>", "", form + _TIME) for form in _PLAIN), EITHER_WAY])


def as_iso(texts: pa.Array, day_first: bool | None) -> pa.Array:
    """Other texts stay as they are, and so do dates that need an order, where there is none."""
    pair = f"{_DAY}[/-]{_MONTH}" if day_first else f"{_MONTH}[/-]{_DAY}"
    ordered = [] if day_first is None else [rf"^{pair}[/-](?P<year>\d{{4}}|\d\d)"]
    ordered += [rf"^{_MONTH}\.{_DAY}\.{_YEAR}"] * (day_first is False)
    for form in (*ordered, *_PLAIN):
        parts = pc.extract_regex(texts.cast(pa.string()), form + _TIME)
        if parts.null_count < len(parts):
            texts = pc.replace_with_mask(texts, parts.is_valid(), _written(parts.drop_null()).cast(texts.type))
    return texts


def _written(parts: pa.StructArray) -> pa.Array:
    year, month, day, hour, rest, half, zone = map(
        parts.field, ("year", "month", "day", "hour", "rest", "half", "zone")
    )
    century = pc.if_else(pc.less(year, "69"), "20", "19")  # as POSIX has it
    year = pc.if_else(pc.equal(pc.utf8_length(year), 2), pc.binary_join_element_wise(century, year, ""), year)
    named = pc.add(pc.index_in(pc.ascii_lower(pc.utf8_slice_codeunits(month, 0, 3)), pa.array(_MONTHS)), 1)
    month = pc.coalesce(named.cast(pa.string()), month)
    hours, half = pc.utf8_lpad(hour, 2, "0").cast(pa.int64()), pc.ascii_lower(half)
    hours = pc.if_else(pc.and_(pc.equal(hours, 12), pc.not_equal(half, "")), 0, hours)
    hours = pc.if_else(pc.and_(pc.equal(half, "pm"), pc.less(hours, 12)), pc.add(hours, 12), hours)
    month, day, hour = (pc.utf8_lpad(part.cast(pa.string()), 2, "0") for part in (month, day, hours))
    return pc.binary_join_element_wise(year, "-", month, "-", day, "T", hour, rest, zone, "")
