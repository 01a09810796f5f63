"""What one pass learns about a column: enough to infer its kind and to fit it. Profiles of chunks add up."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from scarabs.data import dates, values
from scarabs.data.histogram import Histogram
from scarabs.data.source import column_of
from scarabs.features.vocabulary import Counts
from scarabs.settings import features as settings
from scarabs.settings.features import Feature

_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "at", "epoch", "created", "updated"}
COMPACT_TIMES = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_LARGEST = float(np.finfo(np.float32).max)


def name_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def quantities(numbers: np.ndarray) -> np.ndarray:
    """In single precision, so that a float32 column and its text in a CSV file fall on one side of every edge."""
    return np.clip(numbers, -_LARGEST, _LARGEST).astype(np.float32).astype(np.float64)


@dataclass
class Profile:
    """`tally` counts rows, or for a list its items:

    rows, lists, singles   all rows; those that hold a list; those that hold a single value
    positives              rows with a positive label
    opened                 rows that were read as lists, empty or not
    numbers, fractions     values that are numbers; those of them that are not whole
    codes                  whole numbers that cannot be quantities: zero-padded, or too long for a double
    epochs, times          numbers that could be recent times under a time-like name; dates and times
    words                  values that are neither a number nor a gap
    %Y%m%d and the like    numbers under a time-like name that fit this format
    repointed              chunks whose numbers were rewritten
    either_way, day_first, month_first   dates such as 3/4/2025; those of them that show their order
    short_years            those of them that could start with the year
    uncounted              values that are missing from `counts`
    """

    tally: Counter[str] = field(default_factory=Counter)
    counts: Counts = field(default_factory=Counts)
    histogram: Histogram = field(default_factory=Histogram)
    lengths: Counter[int] = field(default_factory=Counter)

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(
            self.tally + other.tally,
            self.counts + other.counts,
            self.histogram + other.histogram,
            self.lengths + other.lengths,
        )

    def suffices_for(self, feature: Feature) -> bool:
        """Whether a profile taken before the kind was known holds all that this kind needs."""
        if self.tally["repointed"] and not isinstance(feature, settings.QUANTITIES):
            return False
        if isinstance(feature, settings.Sequence | settings.Vector):
            counted = isinstance(feature, settings.Vector) or not self.tally["uncounted"]
            return counted and self.tally["opened"] == self.tally["rows"]
        needs_counts = isinstance(feature, settings.Category | settings.Integer)
        return not self.tally["opened"] and not (needs_counts and self.tally["uncounted"])


def feature_column(table: pa.Table, name: str, feature: Feature | None) -> pa.Array:
    may_be_time = feature is None or (isinstance(feature, settings.Timestamp) and not feature.format)
    array = values.time_column(table, name) if may_be_time else column_of(table, name)
    may_be_number = feature is None or isinstance(feature, settings.QUANTITIES)
    return values.plainly_written(array, values.decimal_mark(table)) if may_be_number else array


def profile_column(table: pa.Table, name: str, feature: Feature | None, labels: np.ndarray) -> Profile:
    array = feature_column(table, name, feature)
    profile, found = Profile(Counter(rows=len(array), positives=int(labels.sum()))), None
    profile.tally["repointed"] = bool(values.decimal_mark(table))
    is_list = isinstance(feature, settings.Sequence | settings.Vector)
    if feature is None and not (values.is_numeric(array.type) or values.is_time(array.type)):
        found = None if values.is_list(array.type) else values.keys(array)
        is_list = found is None or _are_written_lists(found.texts)
    if not is_list:
        _profile_values(profile, name, array, feature, labels, found)
        return profile
    lists = values.lists(array, getattr(feature, "separator", None))
    lengths, rows = np.unique(lists.lengths, return_counts=True)
    profile.lengths.update(dict(zip(lengths.tolist(), rows.tolist(), strict=True)))
    with lists.blame_rows():
        _profile_values(profile, name, lists.items, feature, np.repeat(labels, lists.lengths), None)
    profile.tally["lists"] = int(np.count_nonzero(lists.lengths))
    profile.tally["singles"] = 0
    profile.tally["opened"] = len(array)
    return profile


def _profile_values(
    profile: Profile, name: str, array: pa.Array, feature: Feature | None, labels: np.ndarray, found: values.Keys | None
) -> None:
    if feature is None:
        _profile_for_any_kind(profile, name, array, labels, found)
    if isinstance(feature, settings.Timestamp) and not feature.format and not values.is_time(array.type):
        found = values.keys(array)
        _tally_dates(profile.tally, found.texts, _tallies(found, labels)[0] * ~values.gap_words(found.texts))
        numbers = values.parse_numbers(found.texts)[0]
        profile.histogram = Histogram.of(numbers[~np.isnan(numbers)])
    if isinstance(feature, settings.Number | settings.Integer | settings.Bucket | settings.Vector):
        profile.histogram = Histogram.of(quantities(values.numbers(array)), positives=labels)
    if isinstance(feature, settings.Integer) or (isinstance(feature, settings.Ids) and not feature.hash_buckets):
        found = values.keys(array)
        profile.counts = Counts.of(found.texts, *_tallies(found, labels))


def _tallies(found: values.Keys, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.bincount(found.codes, minlength=len(found.texts)), np.bincount(found.codes, labels, len(found.texts))


def _profile_for_any_kind(
    profile: Profile, name: str, array: pa.Array, labels: np.ndarray, found: values.Keys | None
) -> None:
    tally = profile.tally
    if values.is_time(array.type):
        tally["singles"] = tally["words"] = tally["times"] = tally["uncounted"] = len(array) - array.null_count
        return
    # Measurements and times rarely repeat, so counting them would take memory for every row.
    is_timed = bool(_TIME_WORDS.intersection(name_words(name)[-2:]))
    if values.is_numeric(array.type):
        numbers = values.numbers(array)
        if is_timed or (numbers % 1 > 0).any():
            _tally_numbers(profile, numbers, np.ones(len(array)), labels, is_timed)
            if _needs_no_counts(tally):
                tally["singles"] = tally["uncounted"] = tally["numbers"]
                return
    found = found or values.keys(array)
    counts, positives = _tallies(found, labels)
    numbers, words = values.parse_numbers(found.texts)
    _tally_numbers(profile, numbers, counts, positives, is_timed)
    tally["words"] = int(counts[words].sum())
    if tally["numbers"]:
        numeric = ~np.isnan(numbers)
        tally["codes"] = int(counts[numeric][values.matches(found.texts.filter(numeric), r"^(0\d+|-?\d{16,})$")].sum())
    if tally["words"] and values.any_text_has(found.texts, b"-", b"/", b".", b" ", "年".encode()):
        is_time = values.looks_like_time(found.texts) & words
        if not is_time[words].all() and (is_local := values.matches(found.texts, dates.LOCAL) & words).any():
            is_time |= is_local
            _tally_dates(tally, found.texts, counts * words)
        tally["times"] = int(counts[is_time].sum())
    tally["singles"] = tally["numbers"] + tally["words"]
    if _needs_no_counts(tally):
        tally["uncounted"] = tally["singles"]
    else:
        profile.counts = Counts.of(found.texts, counts, positives)


def _tally_dates(tally: Counter[str], texts: pa.Array, counts: np.ndarray) -> None:
    kinds = *values.date_orders(texts), values.matches(texts, dates.SHORT_YEAR)
    for key, rows in zip(("either_way", "day_first", "month_first", "short_years"), kinds, strict=True):
        tally[key] = int(counts[rows].sum())


def are_serial_days(name: str, histogram: Histogram) -> bool:
    words = name_words(name)
    is_named = "date" in words[:1] + words[-1:] and words[-2:] != ["to", "date"]
    return is_named and bool(histogram.total) and histogram.values[0] > 25_000 and histogram.values[-1] < 60_000


def _are_written_lists(texts: pa.Array) -> bool:
    if not values.any_text_has(texts, b"["):
        return False
    bracketed = values.bracketed(texts)
    return bool(bracketed.any() and (bracketed | values.gap_words(texts)).all())


def _needs_no_counts(tally: Counter[str]) -> bool:
    if tally["words"]:
        return tally["times"] == tally["words"]
    return tally["fractions"] > 0 or tally["epochs"] == tally["numbers"] > 0


def _tally_numbers(
    profile: Profile, numbers: np.ndarray, counts: np.ndarray, positives: np.ndarray, is_timed: bool
) -> None:
    present = ~np.isnan(numbers)
    numbers, counts, positives = numbers[present], counts[present], positives[present]
    profile.histogram = Histogram.of(quantities(numbers), counts, positives)
    profile.tally["numbers"] = int(counts.sum())
    profile.tally["fractions"] = int(counts[numbers % 1 > 0].sum())
    if is_timed:
        seconds = values.epoch_seconds(numbers)
        profile.tally["epochs"] = int(counts[(seconds > 6e8) & (seconds < 4.2e9)].sum())  # 1989 to 2103
        for digits, pattern in COMPACT_TIMES.items():
            day, clock = np.divmod(numbers, 10 ** (digits - 8))
            fits = (day >= 1990_01_01) & (day < 2100_00_00) & (clock // 10 ** max(digits - 10, 0) < 24)
            fits &= np.isin(day // 100 % 100, range(1, 13)) & np.isin(day % 100, range(1, 32))
            profile.tally[pattern] = int(counts[fits].sum())
