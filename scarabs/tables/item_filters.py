"""What a row or a call asks of its recommendations: how many, which items to leave out, and which to choose among."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.arrays import distinct, owners_of, ranges, starts_of
from scarabs.core.errors import InputError, quoted
from scarabs.data import values
from scarabs.data.cache import list_column, matrix_column
from scarabs.data.formats.memory import array_from_values
from scarabs.data.source import BadValue, column_of, in_column
from scarabs.tables.features.catalogue import Catalogue

FIELDS = ("top_k", "exclude", "among")
MOST_TOP_K = 10_000  # for one row, where a client may choose it


class Lists(NamedTuple):
    """For each row, numbers of items in the catalogue."""

    lengths: np.ndarray
    numbers: np.ndarray

    @staticmethod
    def empty(count: int) -> "Lists":
        """For `count` rows."""
        return Lists(np.zeros(count, np.int64), np.zeros(0, np.int64))

    @staticmethod
    def of_pairs(rows: np.ndarray, numbers: np.ndarray, count: int) -> "Lists":
        """For `count` rows. Each item is kept once, in order, and negative numbers are left out."""
        pairs = distinct(((rows.astype(np.int64) << 32) | numbers)[numbers >= 0])
        return Lists(np.bincount(pairs >> 32, minlength=count), pairs & 0xFFFFFFFF)

    @staticmethod
    def of_column(column: pa.Array) -> "Lists":
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        return Lists(lengths.astype(np.int64), column.flatten().to_numpy().astype(np.int64))

    @property
    def rows(self) -> np.ndarray:
        """The row of each of `numbers`."""
        return owners_of(self.lengths)

    def take(self, rows: np.ndarray) -> "Lists":
        lengths = self.lengths[rows]
        return Lists(lengths, self.numbers[ranges(starts_of(self.lengths)[rows], lengths)])

    def split(self) -> list[np.ndarray]:
        return np.split(self.numbers, np.cumsum(self.lengths)[:-1])

    def has(self, numbers: np.ndarray) -> np.ndarray:
        """For a matrix with a row for each list, whether each number is in its row's list."""
        pairs = (np.arange(len(numbers))[:, None] << 32) | numbers
        return np.isin(pairs, (self.rows << 32) | self.numbers)


def row_filters(rows: pa.Table, catalogue: Catalogue, taken: Collection[str]) -> dict[str, pa.Array]:
    """The encoded columns for the rows' own `FIELDS`, less those whose names the model has `taken` for its features."""
    stated = [name for name in FIELDS if name in rows.column_names and name not in taken]
    given = {name: column_of(rows, name) for name in stated}
    top_k, has_among = np.zeros(len(rows), np.int32), np.zeros(len(rows), np.int8)
    lists = dict.fromkeys(("exclude", "among"), Lists.empty(len(rows)))
    for name, cells in given.items():
        with in_column(name):
            if name == "top_k":
                top_k = _top_k(cells, len(catalogue))
            else:
                lists[name] = _item_lists(cells, catalogue)
    if "among" in given:  # an empty list allows nothing, and an empty cell everything
        cells = given["among"]
        is_given = pc.not_equal(pc.utf8_trim_whitespace(cells), "") if values.is_text(cells.type) else cells.is_valid()
        has_among = values.flags(is_given).astype(np.int8)
    columns = {"top_k": matrix_column(top_k[:, None]), "has_among": matrix_column(has_among[:, None])}
    return columns | {name: list_column(own.lengths, own.numbers.astype(np.int32)) for name, own in lists.items()}


def _top_k(cells: pa.Array, items: int) -> np.ndarray:
    """0 where a row leaves it open."""
    found = values.keys(cells)
    is_given = ~values.gaps(found.texts)
    if (is_bad := is_given & ~values.matches(found.texts, r"^[1-9]\d*$")).any():
        row, text = found.first_row(is_bad)
        raise BadValue(row, f"{quoted(text)} is not a whole number of 1 or more. Say how many items you want.")
    counts = np.minimum(pc.if_else(is_given, found.texts, "0").cast(pa.float64()).to_numpy(), items)
    if (is_large := counts > MOST_TOP_K).any():
        row, text = found.first_row(is_large)
        raise BadValue(row, f"{text} items are too many. Ask for at most {MOST_TOP_K:,}.")
    return counts.astype(np.int32)[found.codes]


def _item_lists(cells: pa.Array, catalogue: Catalogue) -> Lists:
    """An item that the catalogue lacks is never recommended, so it is left out of either kind of list."""
    is_nested = pa.types.is_nested(cells.type.value_type if values.is_list(cells.type) else cells.type)
    if is_nested and cells.null_count < len(cells):
        row = int(np.argmax(values.flags(cells.is_valid())))
        raise BadValue(row, f"{quoted(cells[row].as_py())} is not a list of ids. Give one such as [7, 12].")
    lists = values.lists(cells)
    found = values.keys(lists.items)
    return Lists.of_pairs(owners_of(lists.lengths), catalogue.numbers(found.texts)[found.codes], len(cells))


def call_filter(name: str, items: Any, catalogue: Catalogue) -> np.ndarray:
    """The numbers of the items in the option `exclude` or `among`, each once and in order."""
    is_many = isinstance(items, Collection) and not isinstance(items, str | bytes | dict)
    cells = array_from_values([list(items) if is_many else [items]])
    try:
        return _item_lists(cells, catalogue).numbers
    except BadValue as bad:
        raise InputError(f"{name}: {bad.problem}") from None
