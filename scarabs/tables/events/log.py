"""Which columns of a log tell who, what, when and with what outcome, and how their cells are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.settings.features import Feature, Timestamp
from scarabs.data import values
from scarabs.data.holdout import day_first_in
from scarabs.data.labels.binary import sides
from scarabs.data.labels.number import plain_numbers
from scarabs.data.source import BadValue, Piece, Source, column_of, in_column, replace_column
from scarabs.tables.events.index import NO_KEY, keys_of, plain_ids
from scarabs.tables.features.profile import COMPACT_TIMES
from scarabs.tables.features.reading import feature_column, seconds_from_numbers

# What is counted of an event. For each label there follow whether it has one, and whether that is positive.
EVENTS, CHOSEN, FIRST_LABEL = 0, 1, 2
_COMPACT_TIME = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d\d){0,3}$"
_EPOCHS = 6e8, 4.2e9  # 1989 to 2103
# A spreadsheet may have saved a later file's dates as its day numbers.
_FROM_NUMBERS = partial(seconds_from_numbers, Timestamp(serial_days=True, timeline=False))


@dataclass(frozen=True)
class Clock:
    is_calendar: bool = False  # moments are seconds since 1970, and else the column's own numbers
    pattern: str | None = None
    day_first: bool | None = None

    @staticmethod
    def of(pieces: list[Piece], column: str, feature: Feature | None = None) -> "Clock":
        """From the first rows that have a time, unless the column's feature states its form."""
        if pattern := getattr(feature, "format", None):
            return Clock(True, pattern)
        for chunk in (chunk for piece in pieces for chunk in piece.chunks([column], skip_blank_rows=True)):
            with chunk.blame(), in_column(column):
                texts = values.keys(feature_column(chunk.table, column, None)).texts
            if not len(texts := texts.filter(~values.gap_words(texts))):
                continue
            numbers, is_word = values.parse_numbers(texts)
            if is_word.mean() > 0.5:
                stated = getattr(feature, "day_first", None)
                return Clock(True, day_first=day_first_in(column, pieces) if stated is None else stated)
            if values.matches(texts, _COMPACT_TIME).all():
                return Clock(True, COMPACT_TIMES[len(texts[0].as_py())])
            return Clock(bool(_EPOCHS[0] < np.median(values.epoch_seconds(numbers[~is_word])) < _EPOCHS[1]))
        return Clock()

    def ticks(self, moments: np.ndarray) -> np.ndarray:
        """Rounded down on a grid that depends on no data. In seconds since 1970, a step is about an hour."""
        (fractions, exponents), bits = np.frexp(moments), 19 if self.is_calendar else 12
        return np.ldexp(np.floor(np.ldexp(fractions, bits)), exponents - bits)

    def cells(self, table: pa.Table, column: str) -> pa.Array:
        return column_of(table, column) if self.pattern else feature_column(table, column, None)

    def read(self, table: pa.Table, column: str) -> np.ndarray:
        """With NaN for a missing time."""
        with in_column(column):
            if not self.is_calendar:
                return plain_numbers(values.number_column(table, column), "time")
            return values.instants(self.cells(table, column), self.pattern, _FROM_NUMBERS, self.day_first)

    def read_all(self, table: pa.Table, column: str) -> np.ndarray:
        moments = self.read(table, column)
        if (gaps := np.isnan(moments)).any():
            raise BadValue(int(np.argmax(gaps)), "the time is missing. Fill it in, or remove such rows.", column)
        return moments


@dataclass(frozen=True)
class Threshold:
    least: float

    def __call__(self, table: pa.Table, column: str) -> pa.Array:
        numbers = plain_numbers(values.number_column(table, column), "label")
        return pa.array((numbers >= self.least).astype(np.int8), mask=np.isnan(numbers))


class Records(NamedTuple):
    """Events, with only what the past is made of."""

    users: np.ndarray
    items: np.ndarray
    names: pa.Array  # of the items
    times: np.ndarray
    counts: np.ndarray

    @staticmethod
    def joined(parts: Sequence["Records"]) -> "Records":
        users, items, names, times, counts = zip(*parts, strict=True)
        flat = np.concatenate
        return Records(flat(users), flat(items), pa.concat_arrays(names), flat(times), flat(counts))


@dataclass(frozen=True)
class Log:
    user: str | None = None
    item: str | None = None
    time: str | None = None
    clock: Clock = Clock()
    labels: Sequence[str] = ()  # the binary ones
    thresholds: Mapping[str, float] = field(default_factory=dict)
    implied_label: str | None = None  # of a log that has only positives, and no column to say so

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.user, self.item, self.time) if name]

    @property
    def id_columns(self) -> list[str]:
        return [name for name in (self.user, self.item) if name]

    def label(self, sources: Sequence[Source]) -> None:
        """From here on, their rows come with the labels that are learnt, and with plain ids."""
        for source in sources:
            thresholds = {name: Threshold(least) for name, least in self.thresholds.items()}
            source.rewrites = {**thresholds, **dict.fromkeys(self.id_columns if source.decimal else (), plain_ids)}
            if self.implied_label and source.lacks([self.implied_label]):
                source.partitions = {**source.partitions, self.implied_label: "1"}

    def with_thresholds(self, table: pa.Table) -> pa.Table:
        """The same for rows that come from no source."""
        for name, least in self.thresholds.items():
            if name in table.column_names:
                with in_column(name):
                    table = replace_column(table, name, Threshold(least)(table, name))
        return table

    def times(self, table: pa.Table) -> np.ndarray:
        """With NaN where a row has none."""
        if self.time not in table.column_names:
            return np.full(len(table), np.nan)
        return self.clock.read(table, str(self.time))

    def item_names(self, table: pa.Table) -> pa.Array:
        if self.item not in table.column_names:
            return pa.repeat(pa.scalar(values.GAP, pa.large_string()), len(table))
        with in_column(str(self.item)):
            found = values.keys(column_of(table, str(self.item)))
        return found.by_row()

    def records(self, table: pa.Table, times: np.ndarray, all_are_chosen: bool) -> Records:
        """An event without a label counts as chosen, and towards no rate."""
        users, items = (keys_of(table, [name or ""]) for name in (self.user, self.item))
        counts = np.zeros((len(table), FIRST_LABEL + 2 * len(self.labels)), np.int64)
        counts[:, EVENTS], counts[:, CHOSEN] = 1, items != NO_KEY
        for at, name in enumerate(self.labels):
            if name in table.column_names:
                classes = label_sides(table, name)
                counts[:, FIRST_LABEL + 2 * at] = ~np.isnan(classes)
                counts[:, FIRST_LABEL + 2 * at + 1] = classes == 1
                if at == 0 and not all_are_chosen:
                    counts[classes == 0, CHOSEN] = 0
        return Records(users, items, self.item_names(table), times, counts)


def label_sides(table: pa.Table, name: str) -> np.ndarray:
    with in_column(name):
        return sides(values.keys(values.number_column(table, name)))
