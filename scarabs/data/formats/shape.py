"""What the rows of a delimited file look like, which tells a row from a line that only resembles one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from scarabs.data import values

Rows = Sequence[Sequence[str]]
_CELLS_EXAMINED = 20_000
_VALUE = re.compile(
    r"[^\w\s(\[#]{0,2}[\d.,' \xa0]*\d(e[-+]?\d+)? ?[^\w\s]?"  # a number, perhaps with a currency or per cent sign
    r"|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}.*|\d\d?:\d\d.*|true|false|yes|no",
    re.IGNORECASE,
)


def is_value(cell: str) -> bool:
    """Whether it is a number, a time or a flag."""
    return len(cell) < 50 and bool(_VALUE.fullmatch(cell))


def without_missing(rows: Rows) -> list[list[str]]:
    """With an empty cell for each word such as `NA`."""
    missing = {cell for cell in set(chain.from_iterable(rows)) if 0 < len(cell) < 20 and values.is_gap_word(cell)}
    return [["" if cell in missing else cell for cell in row] if missing else list(row) for row in rows]


def _are_mostly_values(cells: Sequence[str]) -> bool:
    """The second half is only read if the first leaves it open."""
    needed = len(cells) // 2 + 1
    count = sum(map(is_value, cells[:needed]))
    return count == needed or (count > 0 and count + sum(map(is_value, cells[needed:])) >= needed)


@dataclass(frozen=True)
class Shape:
    width: int
    typed: Sequence[int]  # the columns of numbers, times or flags
    vocabularies: Mapping[int, set[str]]  # the values of the other columns, where they repeat
    always_filled: set[int]

    @staticmethod
    def of(rows: Rows, width: int) -> "Shape":
        rows = without_missing([row for row in rows if len(row) == width][: _CELLS_EXAMINED // max(width, 1) + 5])
        typed, vocabularies, always_filled = [], {}, set()
        for place, column in enumerate(zip(*rows, strict=True)):
            cells = list(filter(None, column))
            if _are_mostly_values(cells):  # the sample may hold a footer or a row of units
                typed.append(place)
            elif len(cells) >= max(8, 2 * len(set(cells))):
                vocabularies[place] = set(cells)
            if len(cells) == len(rows):
                always_filled.add(place)
        return Shape(width, typed, vocabularies, always_filled)

    def agrees_with(self, rows: Rows) -> bool | None:
        """Whether most of these rows have the values that the columns usually hold. `None` if no column can tell."""
        rows = without_missing([[cell.strip(' "') for cell in row] for row in rows])
        for place in self.typed:
            if 2 * sum(not row[place] or is_value(row[place]) for row in rows) <= len(rows):
                return False
        is_typed = any(2 * sum(is_value(row[place]) for row in rows) > len(rows) for place in self.typed)
        familiar = (sum(row[place] in known for row in rows) for place, known in self.vocabularies.items())
        return is_typed or any(2 * count > len(rows) for count in familiar) or None
