"""A column's cells as its feature reads them. Fitting and encoding both go through here."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.settings import features as settings
from scarabs.core.settings.features import Feature
from scarabs.data import values
from scarabs.data.source import BadValue, column_of
from scarabs.tables.features import amounts
from scarabs.tables.features.lists import ListForm, read_lists
from scarabs.tables.features.objects import read_entries
from scarabs.tables.features.words import read_words

LAST_SERIAL_DAY = 2_958_466  # the end of the year 9999


def feature_column(table: pa.Table, name: str, feature: Feature | None) -> pa.Array:
    """With what its file says about dates and decimal marks applied."""
    if _may_stay_a_dictionary(table, name, feature):
        return table[name].chunk(0)
    may_be_time = feature is None or (isinstance(feature, settings.Timestamp) and not feature.format)
    array = values.time_column(table, name) if may_be_time else column_of(table, name)
    mark = values.decimal_mark(table, name)
    may_be_number = feature is None or (isinstance(feature, settings.Quantity) and feature.decimal != mark)
    may_be_number |= isinstance(feature, settings.Nova) and feature.target != "Hash2Feature"
    return values.plainly_written(array, mark) if may_be_number else array


def _may_stay_a_dictionary(table: pa.Table, name: str, feature: Feature | None) -> bool:
    """Where the texts are only read through `values.keys`, which would make a dictionary of them again."""
    column = table[name]
    if not (pa.types.is_dictionary(column.type) and values.is_text(column.type.value_type) and column.num_chunks == 1):
        return False
    is_plain = feature is None or (isinstance(feature, settings.Quantity) and not (feature.unit or feature.decimal))
    return isinstance(feature, settings.Category) or (is_plain and not values.has_notes(table, name))


def is_time_span(kind: pa.DataType) -> bool:
    return pa.types.is_duration(kind) or pa.types.is_time(kind)


def read_quantities(array: pa.Array, feature: settings.Quantity) -> pa.Array:
    """Numbers, or text in which each number is written plainly."""
    if is_time_span(array.type) and feature.unit in (amounts.SECONDS, amounts.CLOCK):
        ticks = array.cast(pa.int32() if pa.types.is_time32(array.type) else pa.int64())
        return pa.array(values.numbers(ticks) / values.TICKS_PER_SECOND[array.type.unit], from_pandas=True)
    if not (feature.unit or feature.decimal) or not values.is_text(array.type):
        return array
    found = values.keys(array, normalize=True)
    return amounts.as_plain_numbers(found.texts, feature.unit, feature.decimal).take(found.codes)


def read_items(array: pa.Array, feature: Feature | None) -> values.Lists:
    if isinstance(feature, settings.Text):
        return read_words(array)
    if isinstance(feature, settings.Object):
        return read_entries(array, ()).items
    if isinstance(feature, settings.Sequence | settings.Vector):
        return read_lists(array, ListForm(feature.separator, feature.wrapped))
    return values.lists(array)


def read_vectors(array: pa.Array, feature: settings.Vector) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have a vector, and the matrix of those."""
    lists, size = read_items(array, feature), feature.size or 1
    present = lists.lengths > 0
    if (odd := present & (lists.lengths != size)).any():
        row = int(np.argmax(odd))
        raise BadValue(
            row,
            f"the vector has {lists.lengths[row]} numbers, not {size}. Give every row as many or none, or add the "
            "column to data.ignore.",
        )
    with lists.blame_rows():
        return present, values.numbers(lists.items).reshape(-1, size)


def read_times(array: pa.Array, feature: settings.Timestamp) -> np.ndarray:
    """Seconds since 1970, with NaN for a gap."""
    if feature.words and values.is_text(array.type):
        found = values.keys(array, normalize=True)
        is_word = values.flags(pc.is_in(found.texts, pa.array(feature.words, found.texts.type)))
        array = pc.if_else(is_word[found.codes], None, array)
    seconds = values.instants(array, feature.format, partial(seconds_from_numbers, feature), feature.day_first)
    return np.clip(seconds, -1e12, 1e12)


def seconds_from_numbers(feature: settings.Timestamp, counts: np.ndarray) -> np.ndarray:
    """As seconds, a spreadsheet's day numbers would all lie on one day of 1970."""
    # On a time line, all such numbers must keep their order.
    low, high = (0, LAST_SERIAL_DAY) if feature.timeline else (20_000, 80_000)
    is_serial = (counts > low) & (counts < high) & bool(feature.serial_days)
    return np.where(is_serial, values.serial_seconds(counts), values.epoch_seconds(counts))
