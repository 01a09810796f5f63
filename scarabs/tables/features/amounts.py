"""Numbers as people write them: with separators, a unit or a currency, or as a duration or a time of day."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data import values

SECONDS, CLOCK = "seconds", "clock"
_SIGNS = "$€£¥₹₩₽₺₪฿₫"
_CODES = "USD|EUR|GBP|JPY|CNY|RMB|INR|CAD|AUD|CHF|BRL|MXN|KRW|RUB|SEK|NOK|DKK|PLN"
_CURRENCY = rf"[A-Z]{{0,2}}[{_SIGNS}]|(?:{_CODES}|Rs\.?) "
_AMOUNT = (
    rf"^(?P<sign>[-+(]?)(?P<before>{_CURRENCY})? ?(?P<inner_sign>-?)"
    r"(?P<digits>\d(?:[\d,.' ]*\d)?|[.,]\d+)"
    rf" ?(?P<after>[{_SIGNS}]|[%‰°\pL][\pL²³/.]{{0,11}}(?: [\pL]{{1,6}})?)?\)?$"
)
_DURATION = (
    r"(?i)^(?P<sign>-?)P?(?:(?P<days>[\d.]+) ?d(?:ays?)?,? ?)?T?"
    r"(?:(?P<hours>[\d.]+) ?h(?:rs?|ours?)?,? ?)?"
    r"(?:(?P<minutes>[\d.]+) ?m(?:ins?|inutes?)?,? ?)?"
    r"(?:(?P<seconds>[\d.]+) ?s(?:ecs?|econds?)?)?"
    r"(?:\+?(?P<first>\d+):(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?)?$"
)
# How a text that fits either of the two starts. It is far quicker to compile than they are.
START = rf"^[-+(]?(?:{_CURRENCY}|[Pp]?[Tt]?\+?) ?-?[\d.,]"
_SCALES = {"k": 1e3, "m": 1e6, "b": 1e9, "bn": 1e9, "万": 1e4, "亿": 1e8}
# Units that convert into one another, in lower case.
_FAMILIES: tuple[dict[str, float], ...] = (
    {"mg": 1e-3, "g": 1, "kg": 1e3, "t": 1e6, "oz": 28.349523125, "lb": 453.59237},
    {"mm": 1e-3, "cm": 1e-2, "m": 1, "km": 1e3, "in": 0.0254, "ft": 0.3048, "mi": 1609.344, "mile": 1609.344},
    {"ml": 1e-3, "cl": 1e-2, "dl": 0.1, "l": 1},
    {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40},
    {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
    | {"d": 86_400, "day": 86_400, "week": 604_800, "month": 2_629_800, "yr": 31_557_600, "year": 31_557_600},
)


def is_currency(unit: str | None) -> bool:
    return bool(re.fullmatch(f"{_CURRENCY}|{_CODES}", unit or ""))


def _singular(unit: str) -> str:
    unit = unit.lower().rstrip(".")
    return unit.removesuffix("s") if len(unit) > 2 else unit


def _factor(before: str, after: str, unit: str | None) -> float:
    """What a number with these signs around it is worth in `unit`, or NaN."""
    own, after = _singular(unit or ""), _singular(after)
    if before:
        return _SCALES.get(after, np.nan if after else 1.0) if _singular(before.strip()) == own else np.nan
    if after in ("", own):
        return 1.0
    for family in _FAMILIES:
        if own in family and after in family:
            return family[after] / family[own]
    return _SCALES.get(after, np.nan) if not unit or is_currency(unit) else np.nan


def _fields(texts: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """The pattern's groups, which are empty for a text that does not match."""
    texts = texts.cast(pa.string())
    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():  # the class of all letters is slow to compile
        pattern = pattern.replace(r"\pL", "A-Za-z")
    parts = pc.extract_regex(texts, pattern)
    return {field.name: group.fill_null("") for field, group in zip(parts.type, parts.flatten(), strict=True)}


def _amounts(texts: pa.Array, unit: str | None, decimal: str) -> np.ndarray:
    parts = _fields(texts, _AMOUNT)
    numbers = values.parse_numbers(values.plainly_written(parts["digits"], decimal))[0]
    signs = pc.binary_join_element_wise(parts["before"], parts["after"], "|").dictionary_encode()
    factors = np.array([_factor(*pair.split("|"), unit) for pair in signs.dictionary.to_pylist()])  # type: ignore[call-arg]
    is_negative = values.matches(parts["sign"], "[-(]") | values.matches(parts["inner_sign"], "-")
    return np.where(is_negative, -numbers, numbers) * factors[signs.indices.to_numpy()]


def _seconds(texts: pa.Array, is_clock: bool) -> np.ndarray:
    """`3:45` is hours and minutes on a clock, and otherwise minutes and seconds."""
    parts = _fields(texts, _DURATION)
    names = "days", "hours", "minutes", "seconds", "first", "second", "third"
    found = np.array([values.parse_numbers(parts[name])[0] for name in names])
    days, hours, minutes, seconds, first, second, third = np.nan_to_num(found)
    half = pc.ascii_lower(parts["half"])
    first = np.where(values.matches(half, "m"), first % 12 + 12 * values.matches(half, "p"), first)
    with_colons = (first * 60 + second) * np.where(is_clock | ~np.isnan(found[-1]), 60, 1) + third
    in_words = days * 86_400 + hours * 3600 + minutes * 60 + seconds
    is_negative = values.matches(parts["sign"], "-")
    # Python writes an hour ago as `-1 day, 23:00:00`, where only the days are negative.
    total = np.where(is_negative, np.where(days > 0, with_colons, -with_colons) - in_words, in_words + with_colons)
    return np.where(np.isnan(found).all(0), np.nan, total)


def parse(texts: pa.Array, unit: str | None, decimal: str | None) -> np.ndarray:
    """Each text's number in `unit`, or NaN."""
    if unit not in (SECONDS, CLOCK):
        return _amounts(texts, unit, decimal or ".")
    seconds = _seconds(texts, unit == CLOCK)
    return np.where(np.isnan(seconds), _amounts(texts, "s", "."), seconds)


def as_plain_numbers(texts: pa.Array, unit: str | None, decimal: str | None) -> pa.Array:
    """Texts that are no such number stay as they are."""
    numbers = parse(texts, unit, decimal)
    plain = values.keys(pa.array(numbers))
    return pc.if_else(np.isnan(numbers), texts, plain.by_row())


def _decimal_mark(digits: pa.Array, is_money: bool) -> str:
    fits = {mark: values.matches(digits, f"^{pattern}$").sum() for mark, pattern in values.WRITTEN_WITH.items()}
    if fits["."] != fits[","]:
        return max(fits, key=fits.__getitem__)
    # Every separator is then followed by three digits. No price has three decimals.
    return "," if is_money and values.matches(digits, r"\.").any() else "."


def candidate_forms(texts: pa.Array, stated_decimal: str | None) -> Sequence[tuple[str | None, str | None]]:
    """The units and decimal marks under which these texts might be numbers, the likeliest first."""
    parts = _fields(texts, _AMOUNT)
    units = pc.if_else(pc.equal(parts["before"], ""), parts["after"], pc.utf8_trim_whitespace(parts["before"]))
    counted = pc.value_counts(units.filter(pc.not_equal(units, ""))).to_pylist()
    commonest = min(counted, key=lambda entry: (-entry["counts"], entry["values"]))["values"] if counted else None
    decimal = stated_decimal or _decimal_mark(parts["digits"], is_currency(commonest))
    # `1.5k` and `2M` are plain numbers, but a column of `12 m` is in metres, and one of `12B` and `14B` is of seats.
    has_scales = values.matches(parts["after"], "^[kK万]$").any() and not is_currency(commonest)
    amounts = [(None, decimal)] if has_scales or not commonest else [(commonest, decimal)]
    is_clock = values.matches(texts, r"(?i)^([01]?\d|2[0-3]):\d\d(:[\d.]+)? ?([ap]m)?$")
    # Lengths of videos leave out the hour where it is 0. Times of day are all written alike.
    has_seconds = values.matches(texts, ":.*:")
    are_alike = has_seconds[is_clock].all() or not has_seconds.any()
    is_timed = values.matches(texts, ":")
    return [*amounts, (CLOCK if is_timed.any() and is_clock[is_timed].all() and are_alike else SECONDS, None)]
