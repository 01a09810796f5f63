"""What one pass learns about a column: enough to infer its kind and to fit it. Profiles of chunks add up."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.settings import features as settings
from scarabs.core.settings.features import Feature
from scarabs.data import dates, values
from scarabs.data.histogram import Histogram
from scarabs.data.shuffle import Spill
from scarabs.data.source import BadValue
from scarabs.tables.features import nova_keys
from scarabs.tables.features.amounts import SECONDS
from scarabs.tables.features.counts import Counts
from scarabs.tables.features.objects import holds_objects, read_entries
from scarabs.tables.features.reading import (
    LAST_SERIAL_DAY,
    feature_column,
    is_time_span,
    read_items,
    read_quantities,
    read_times,
    read_vectors,
)
from scarabs.tables.features.scales import LARGEST

_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "at", "epoch", "created", "updated", "modified", "dt"}
_DAY_WORDS = {"on", "day", "since", "until", "seen", "start", "end", "dob", "born", "birthday", "birthdate", "joined"}
_DAY_WORDS |= {"when", "due", "deadline", "expiry", "expires", "signup", "registered", "login", "datum", "fecha"}
COMPACT_TIMES = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# The keys of a feature that change how its cells are read.
FORM_KEYS = ("separator", "wrapped", "unit", "decimal")
TIMES, FIRST_PAIRS, LAST_PAIRS = "times", "first pairs", "last pairs"


def name_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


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
    objects                structs and maps
    spans, clocks          Arrow's durations and times of day; the latter alone
    placed                 rows whose times are in `parts`

    `parts` has a histogram for each place of a vector or key of an object. For times it has `TIMES` in seconds, and
    `FIRST_PAIRS` and `LAST_PAIRS` of the digits of dates such as 25/01/31.

    Counts that are too many for one process are in `spills`. Once a scan has ended, those then hold all of them, and
    `counts` is a sample.
    """

    tally: Counter[str] = field(default_factory=Counter)
    counts: Counts = field(default_factory=Counts)
    histogram: Histogram = field(default_factory=Histogram)
    lengths: Counter[int] = field(default_factory=Counter)
    parts: dict[str, Histogram] = field(default_factory=dict)
    spills: list[Spill] = field(default_factory=list)
    has_binary_label: bool = False  # whether the positives are those of the only label

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(
            self.tally + other.tally,
            self.counts + other.counts,
            self.histogram + other.histogram,
            self.lengths + other.lengths,
            self.parts | {key: self.parts.get(key, Histogram()) + part for key, part in other.parts.items()},
            self.spills + other.spills,
        )

    def suffices_for(self, feature: Feature) -> bool:
        """Whether a profile taken before the kind was known holds all that this kind needs."""
        if isinstance(feature, settings.Text | settings.Object) or self.tally["spans"]:
            return False
        if any(getattr(feature, key, None) for key in FORM_KEYS):
            return False
        if self.tally["repointed"] and not isinstance(feature, settings.Quantity):
            return False
        if isinstance(feature, settings.Sequence | settings.Vector):
            counted = isinstance(feature, settings.Vector) or not self.tally["uncounted"]
            return counted and self.tally["opened"] == self.tally["rows"]
        needs_counts = isinstance(feature, settings.Category | settings.Integer)
        return not self.tally["opened"] and not (needs_counts and self.tally["uncounted"])

    def words(self) -> Counts:
        """The counted values that are neither a number nor a gap."""
        return self.counts.where(values.parse_quantities(self.counts.values())[1])


def profile_column(table: pa.Table, name: str, feature: Feature | None, labels: np.ndarray) -> Profile:
    array = feature_column(table, name, feature)
    profile = Profile(Counter(rows=len(array), positives=int(labels.sum())))
    profile.tally["repointed"] = bool(values.decimal_mark(table, name))
    if feature is None:
        _profile_unknown_kind(profile, name, array, labels)
    elif isinstance(feature, settings.Timestamp):
        _profile_times(profile, array, feature, labels)
    elif isinstance(feature, settings.Quantity):
        profile.tally["spans"] = is_time_span(array.type)
        _profile_quantities(profile, read_quantities(array, feature), labels, isinstance(feature, settings.Integer))
    elif isinstance(feature, settings.Nova):
        _profile_keys(profile, array, feature, labels)
    elif isinstance(feature, settings.Category):
        if not feature.hash_buckets:
            profile.counts = _counts(values.keys(array, feature.normalize is not False), labels)
    else:
        _profile_lists(profile, name, read_items(array, feature), feature, labels)
    return profile


def profile_parts(table: pa.Table, name: str, feature: Feature | None, labels: np.ndarray) -> Profile:
    """Only the `parts`, which can be read once the feature is complete."""
    array = feature_column(table, name, feature)
    if isinstance(feature, settings.Timestamp):
        return Profile(parts={TIMES: Histogram.of(read_times(array, feature), positives=labels)})
    if isinstance(feature, settings.Vector):
        keys, numbers = list(map(str, range(feature.size or 1))), read_vectors(array, feature)[1]
    else:
        assert isinstance(feature, settings.Object)
        keys, numbers = feature.numbers or [], read_entries(array, feature.numbers or []).numbers
    return Profile(parts={key: _histogram(own) for key, own in zip(keys, numbers.T, strict=True)})


def _histogram(numbers: np.ndarray, counts: np.ndarray | None = None, positives: np.ndarray | None = None) -> Histogram:
    return Histogram.of(np.clip(numbers, -LARGEST, LARGEST), counts, positives)


def _counts(found: values.Keys, labels: np.ndarray) -> Counts:
    return Counts.of(found.texts, *_tallies(found, labels))


def _profile_unknown_kind(profile: Profile, name: str, array: pa.Array, labels: np.ndarray) -> None:
    tally, present, found = profile.tally, len(array) - array.null_count, None
    if holds_objects(array.type):
        tally["singles"] = tally["uncounted"] = tally["objects"] = present
        return
    if is_time_span(array.type):
        tally["singles"] = tally["uncounted"] = tally["spans"] = present
        tally["clocks"] = present if pa.types.is_time(array.type) else 0
        profile.histogram = _histogram(values.numbers(read_quantities(array, settings.Number(unit=SECONDS))))
        return
    if not (values.is_numeric(array.type) or values.is_time(array.type) or values.is_list(array.type)):
        found = values.keys(array, normalize=True)
    if values.is_list(array.type) or (found and _are_written_lists(found.texts)):
        _profile_lists(profile, name, values.lists(array), None, labels)
        return
    _profile_for_any_kind(profile, name, array, labels, found)
    if tally["times"] + tally["epochs"] == tally["singles"]:
        _place_times(profile, array, settings.Timestamp(), labels)


def _profile_lists(
    profile: Profile, name: str, lists: values.Lists, feature: Feature | None, labels: np.ndarray
) -> None:
    lengths, rows = np.unique(lists.lengths, return_counts=True)
    profile.lengths.update(dict(zip(lengths.tolist(), rows.tolist(), strict=True)))
    labels = np.repeat(labels, lists.lengths)
    with lists.blame_rows():
        if not isinstance(feature, settings.Items | settings.Vector):
            _profile_for_any_kind(profile, name, lists.items, labels, None)
        elif isinstance(feature, settings.Vector):
            _profile_quantities(profile, lists.items, labels, counts_all=False)
        elif not feature.hash_buckets or isinstance(feature, settings.Object) or lists.lengths.max(initial=0) <= 1:
            # Hashed items need no counts, but an object's keys and a list's unknown separator are found in them.
            profile.counts = _counts(values.keys(lists.items, feature.normalize is not False), labels)
    profile.tally["lists"] = int(np.count_nonzero(lists.lengths))
    profile.tally["singles"] = 0
    profile.tally["opened"] = len(lists.lengths)


def _profile_keys(profile: Profile, array: pa.Array, feature: settings.Nova, labels: np.ndarray) -> None:
    if feature.target == "RawFeature":
        return
    lists = nova_keys.read_lists(array, feature)
    with lists.blame_rows():
        counts = _counts(nova_keys.read_keys(lists.items, feature), np.repeat(labels, lists.lengths))
    profile.counts = counts.where(~values.gaps(counts.values()))
    if feature.length > 1:
        profile.lengths[feature.length] = len(array)


def _profile_quantities(profile: Profile, array: pa.Array, labels: np.ndarray, counts_all: bool) -> None:
    """Words are counted and not refused, since they may yet turn out to be numbers in some unit."""
    if values.is_numeric(array.type) and not counts_all:
        profile.histogram = _histogram(values.numbers(array), positives=labels)
        return
    found = values.keys(array, normalize=True)
    (numbers, is_word), (counts, positives) = values.parse_quantities(found.texts), _tallies(found, labels)
    profile.histogram = _histogram(numbers, counts, positives)
    profile.tally["words"] = int(counts[is_word].sum())
    kept = is_word | counts_all
    profile.counts = Counts.of(found.texts.filter(kept), counts[kept], positives[kept])


def _profile_times(profile: Profile, array: pa.Array, feature: settings.Timestamp, labels: np.ndarray) -> None:
    if values.is_numeric(array.type) and not feature.format:
        profile.histogram = _histogram(values.numbers(array))
    elif not feature.format and not values.is_time(array.type):
        found = values.keys(array, normalize=True)
        _tally_dates(profile, found.texts, _tallies(found, labels)[0] * ~values.gap_words(found.texts))
        profile.histogram = _histogram(values.parse_numbers(found.texts)[0])
    _place_times(profile, array, feature, labels)


def _place_times(profile: Profile, array: pa.Array, feature: settings.Timestamp, labels: np.ndarray) -> None:
    """Spares most columns of times a pass of their own: those whose reading no other row can change."""
    may_be_serial = (np.abs(profile.histogram.values) < LAST_SERIAL_DAY).any()
    if not (profile.tally["either_way"] or may_be_serial):
        with suppress(BadValue):
            profile.parts[TIMES] = Histogram.of(read_times(array, feature), positives=labels)
            profile.tally["placed"] = len(array)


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
    is_timed = is_named_as_time(name)
    if values.is_numeric(array.type):
        numbers = values.numbers(array)
        if is_timed or (numbers % 1 > 0).any():
            _tally_numbers(profile, numbers, np.ones(len(array)), labels, is_timed)
            if _needs_no_counts(tally):
                tally["singles"] = tally["uncounted"] = tally["numbers"]
                return
    found = found or values.keys(array, normalize=True)
    counts, positives = _tallies(found, labels)
    numbers, words = values.parse_numbers(found.texts)
    _tally_numbers(profile, numbers, counts, positives, is_timed)
    tally["words"] = int(counts[words].sum())
    if tally["numbers"]:
        numeric = ~np.isnan(numbers)
        tally["codes"] = int(counts[numeric][values.matches(found.texts.filter(numeric), r"^(0\d+|-?\d{16,})$")].sum())
    if tally["words"] and values.any_text_has(found.texts, b"-", b"/", b".", b" ", b"T", b"Q", b"J", "年".encode()):
        is_time = values.looks_like_time(found.texts) & words
        if not is_time[words].all() and (is_local := dates.are_local(found.texts) & words).any():
            is_time |= is_local
            _tally_dates(profile, found.texts, counts * words)
        tally["times"] = int(counts[is_time].sum())
    tally["singles"] = tally["numbers"] + tally["words"]
    if _needs_no_counts(tally):
        tally["uncounted"] = tally["singles"]
    else:
        profile.counts = Counts.of(found.texts, counts, positives)


def _tally_dates(profile: Profile, texts: pa.Array, counts: np.ndarray) -> None:
    kinds = *values.date_orders(texts), values.matches(texts, dates.SHORT_YEAR)
    for key, rows in zip(("either_way", "day_first", "month_first", "short_years"), kinds, strict=True):
        profile.tally[key] = int(counts[rows].sum())
    for key, start in (FIRST_PAIRS, 0), (LAST_PAIRS, 6):
        if kinds[-1].any():
            pairs = pc.utf8_slice_codeunits(texts.filter(kinds[-1]), start, start + 2)
            profile.parts[key] = Histogram.of(values.numbers(pairs))


def is_named_as_time(name: str) -> bool:
    words = name_words(name)
    return bool(_TIME_WORDS.intersection(words[-2:])) or words[:1] == ["date"]


def are_serial_days(name: str, histogram: Histogram) -> bool:
    """From 1954 to 2064. A quantity that is taken for them still keeps its order and magnitude."""
    words = name_words(name)
    is_named = (is_named_as_time(name) or bool(_DAY_WORDS.intersection(words[-1:]))) and words[-2:] != ["to", "date"]
    return is_named and bool(histogram.total) and histogram.values[0] > 20_000 and histogram.values[-1] < 60_000


def _are_written_lists(texts: pa.Array) -> bool:
    """Of plain items. Objects and NumPy's scalars are found later, in the column's counts."""
    if not values.any_text_has(texts, b"[") or values.matches(texts, r"^\[\s*(\{|np\.)").any():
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
    profile.histogram = _histogram(numbers, counts, positives)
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
