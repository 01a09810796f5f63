"""Dates as people and spreadsheets write them, rewritten as ISO 8601 has them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?i:{'|'.join(_MONTHS)})(?i:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
# How the months' names start in German, French, Spanish, Italian, Portuguese and Dutch.
_FOREIGN_MONTHS = {
    "jan": "januar|janv|janeiro|ene|gen|jän",
    "feb": "februar|f[eé]v|febr?(?:ero|braio)",
    "mar": "m[äa]rz|mär|mrz|mars|março|maart|mrt",
    "apr": "avr|abr|aprile",
    "may": "mai|mayo|mag|mei",
    "jun": "jun[ih]|juin|giu",
    "jul": "jul[ih]|juil|lug",
    "aug": "ao[uû]t|ago|augustus",
    "sep": "sep?tiembre|septembre|set",
    "oct": "okt|oct[ou]bre|ott|out",
    "nov": "novi?embr",
    "dec": "dez|déc|dic",
}
_ZONES = {"GMT": "Z", "EST": "-0500", "EDT": "-0400", "PST": "-0800", "PDT": "-0700", "CET": "+0100", "CEST": "+0200"}
# Each brings a rarer form nearer to one that is read.
_REWRITES = (
    (r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-zA-Z]*\.?,? ", ""),
    (r"(\d)(?:st|nd|rd|th)\b(?: of)?", r"\1"),
    (r" at (\d)", r" \1"),
    (r"^(\d\d?)\.? (?:de )?(\pL+)\.?,? (?:de )?(\d{4})", r"\1 \2 \3"),
    *((rf"^(\d\d?[ -])(?i:{starts})\pL*", rf"\1{month}") for month, starts in _FOREIGN_MONTHS.items()),
    (rf"^({_NAME}) +(\d\d?) ([\d:]+)( \S+)? (\d{{4}})$", r"\1 \2 \5 \3\4"),  # C's ctime
    (rf"^(\d\d?)[/ ]?({_NAME})[/ ]?(\d{{4}}):?", r"\1 \2 \3 "),  # web servers' logs, and SAS
    (r"^(\d{4})[年년.] ?(\d\d?)[月월.] ?(\d\d?)[日일.] ?", r"\1-\2-\3 "),
    (r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    # A month or a quarter stands for its first day.
    (r"^((?:19|20)\d\d)[-/年](0[1-9]|1[0-2]|\d月|1\d月)月?$", r"\1-\2-01"),
    (r"月-01$", "-01"),
    (r"^(0?[1-9]|1[0-2])/((?:19|20)\d\d)$", r"\2-\1-01"),
    (rf"^({_NAME})[- ](\d{{4}})$", r"1 \1 \2"),
    (r"^(Q[1-4])[- ](\d{4})$", r"\2\1"),
    *((rf"^((?:19|20)\d\d)[- ]?Q{quarter + 1}$", rf"\1-{3 * quarter + 1}-01") for quarter in range(4)),
    (r" (?:GMT|UTC)([+-]\d\d:?\d\d)(?: \(.*\))?$", r"\1"),
    *((f" {zone}$", offset) for zone, offset in _ZONES.items()),
    (r"(:\d\d),(\d{3})", r"\1.\2"),
    (r" +", " "),
    (r" $", ""),
)
_TIME = r"(?:,?[ T](?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?)"
_TIME += r" ?(?P<half>(?i:[ap]m))? ?(?P<zone>Z|UTC|[+-]\d\d:?\d\d)?)?$"
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", r"(?P<year>\d{4})"
_PLAIN = (
    rf"^{_YEAR}[-/.年]{_MONTH}[-/.月]{_DAY}日?",
    rf"^{_DAY}\.{_MONTH}\.{_YEAR}",
    r"^(?P<day>0[1-9]|[12]\d|3[01])\.(?P<month>0[1-9]|1[0-2])\.(?P<year>\d\d)",
    rf"^{_DAY}[- /](?P<month>{_NAME})[- /](?P<year>\d{{4}}|\d\d)",
    rf"^(?P<month>{_NAME}) {_DAY},? {_YEAR}",
)
# Those where only a number above 12 tells the day from the month.
EITHER_WAY = r"^(\d\d?/\d\d?/(\d{4}|\d\d)|\d\d?-\d\d?-\d{4}|[0-3]\d-(0\d|1[0-2])-\d\d|[01]\d-[0-3]\d-\d\d)($|,?[ T]\d)"
SHORT_YEAR = r"^\d\d[/-]\d\d[/-]([0-2]\d|3[01])($|[ ,T])"  # which might be the day, after a year and a month
DAY_FIRST, MONTH_FIRST = r"^(1[3-9]|[23]\d)[/-]", r"^\d\d?[/-](1[3-9]|[23]\d)[/-]"
LOCAL = "|".join([*(re.sub(r"\?P<\w+>", "", form + _TIME) for form in _PLAIN), EITHER_WAY])
# Spares ids and prose the rewriting.
_MAY_BE_RARE = r"^(.{0,32}\D)?(19|20)\d\d(\d{4}T\d{6}.{0,12}|\D.{0,50})?$"


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _in_common_forms(texts: pa.Array) -> pa.Array:
    """A text that this would not make a date stays as it is."""
    is_rare = _matches(texts, _MAY_BE_RARE) & ~_matches(texts, LOCAL)
    if not is_rare.any():
        return texts
    rewritten = rare = texts.filter(is_rare)
    for pattern, replacement in _REWRITES:
        rewritten = pc.replace_substring_regex(rewritten, pattern, replacement)
    return pc.replace_with_mask(texts, is_rare, pc.if_else(_matches(rewritten, LOCAL), rewritten, rare))


def are_local(texts: pa.Array) -> np.ndarray:
    """Which texts `as_iso` can read."""
    return _matches(_in_common_forms(texts), LOCAL)


def as_iso(texts: pa.Array, day_first: bool | None) -> pa.Array:
    """Other texts stay as they are, and so do dates that need an order, where there is none."""
    texts = _in_common_forms(texts)
    pair = f"{_DAY}[/-]{_MONTH}" if day_first else f"{_MONTH}[/-]{_DAY}"
    ordered = [] if day_first is None else [rf"^{pair}[/-](?P<year>\d{{4}}|\d\d)"]
    if day_first is False:
        ordered.append(rf"^{_MONTH}\.{_DAY}\.{_YEAR}")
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
