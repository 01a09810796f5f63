"""What a table's first rows show: where its header is, or that it has none, and how it writes its numbers."""

import re
from collections.abc import Sequence

from scarabs.data.formats.dialect import usual_width
from scarabs.data.known import Known
from scarabs.data.source import folded
from scarabs.data.values import GROUPING, WRITTEN_WITH

Rows = Sequence[Sequence[str]]
_MOST_TITLE_ROWS = 30
_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _count_names(cells: Sequence[str], known: Known) -> int:
    return len(set(map(folded, known.names)).intersection(map(folded, cells)))


def header_place(rows: Rows, known: Known) -> int:
    """Titles, export details and the names of groups are short rows, above a full one of words."""
    width, named_first = usual_width(list(map(len, rows))), _count_names(rows[0], known)
    for place, cells in enumerate(rows[1:_MOST_TITLE_ROWS], 1):
        if len(cells) != width or not any(cells) or any(map(_NUMBER.fullmatch, cells)):
            continue
        above, named = [row for row in rows[:place] if any(row)], _count_names(cells, known)
        if named > named_first:
            is_header = all(_filled(row) < _filled(cells) or len(row) != width for row in above)
            is_header = is_header or named > 1  # a title has as many cells as a table of two columns
        else:
            is_short = [len(row) != width or (row[0] and 2 * _filled(row) <= _filled(cells)) for row in above]
            is_header = not known.names and all(is_short)
        if is_header:
            return place
    return 0


def by_place(width: int) -> list[str]:
    return [f"column_{place}" for place in range(1, width + 1)]


def names_without_header(first: Sequence[str], known: Known) -> Sequence[str] | None:
    """The columns of a file whose first row is data, where the job or the model tells them."""
    if _count_names(first, known):
        return None
    for names in known.orders:
        if len(names) == len(first) and (not known.had_header or _fits(dict(zip(names, first, strict=True)), known)):
            return names
    return by_place(len(first)) if set(by_place(len(first))).intersection(known.names) else None


def _fits(row: dict[str, str], known: Known) -> bool:
    numbers = [bool(_NUMBER.fullmatch(row[name])) for name in known.numeric if row.get(name)]
    values = [count([row[name]]) for name, count in known.vocabularies.items() if row.get(name)]
    return all(numbers) and 2 * sum(values) >= len(values) and bool(numbers or values)


def seems_to_be_data(first: Sequence[str]) -> bool:
    is_counting = list(first) == [str(place) for place in range(len(first))]  # pandas' names for unnamed columns
    return not is_counting and 4 * sum(bool(_NUMBER.fullmatch(cell)) for cell in first) >= _filled(first)


def decimal_marks(rows: Rows) -> set[str]:
    """The marks that some column of numbers needs. Also "grouped", if one has separators between thousands."""
    marks = set()
    for column in zip(*rows, strict=False):
        cells = {cell for cell in column if re.search(r"\d", cell)}
        fitting = [mark for mark, form in WRITTEN_WITH.items() if all(re.fullmatch(form, cell) for cell in cells)]
        marks |= set(fitting) if len(fitting) == 1 else set()
        if fitting and any(re.search(rf"\d(,|{GROUPING})\d", cell) for cell in cells):
            marks.add("grouped")
    return marks
