"""What a table's first rows show: where its header is, or that it has none, and how it writes its numbers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from scarabs.data.formats.non_data import is_aside
from scarabs.data.formats.shape import Rows
from scarabs.data.formats.sniffing import usual_width
from scarabs.data.known import KnownColumns
from scarabs.data.source import folded
from scarabs.data.values import GROUPING, WRITTEN_WITH

MOST_TITLE_ROWS = 30
_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")
_DIGIT, _SEPARATOR = re.compile(r"\d"), re.compile(f"[.,]|{GROUPING}")
_WRITTEN_WITH = {mark: re.compile(form) for mark, form in WRITTEN_WITH.items()}


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def count_names(cells: Sequence[str], known: KnownColumns) -> int:
    return len(set(map(folded, known.names)).intersection(map(folded, cells)))


def header_place(rows: Rows, known: KnownColumns) -> int:
    """Titles, export details and the names of groups are short rows, above a full one of words."""
    width, named_first = usual_width(list(map(len, rows))), count_names(rows[0], known)
    if known.names and named_first == count_names(known.names, known):
        return 0
    for place, cells in enumerate(rows[1:MOST_TITLE_ROWS], 1):
        if len(cells) != width or not any(cells):
            continue
        above, named = [row for row in rows[:place] if any(row)], count_names(cells, known)
        if named > named_first:
            is_header = all(_filled(row) < _filled(cells) or len(row) != width or is_aside(row[0]) for row in above)
            is_header = is_header or (named > 1 and not any(map(_NUMBER.fullmatch, cells)))
        elif known.names:
            is_header = False
        else:
            is_short = [len(row) != width or (row[0] and 2 * _filled(row) <= _filled(cells)) for row in above]
            is_header = all(is_short) and not any(map(_NUMBER.fullmatch, cells))
        if is_header:
            return place
    return 0


def header_names(cells: Sequence[str], below: Rows, is_from_r: bool) -> list[str]:
    """A name for each column. R leaves out the one above its row names, and some programs end rows with a delimiter."""
    if len(below) > 2 and len(cells) > 1 and all(len(row) == len(cells) + 1 for row in below):
        if not any(row[-1] for row in below):
            cells = [*cells, ""]
        elif is_from_r and [row[0] for row in below] == [str(number + 1) for number in range(len(below))]:
            cells = ["", *cells]
    return [name or f"Unnamed: {index}" for index, name in enumerate(cells)]


def by_place(width: int) -> list[str]:
    return [f"column_{place}" for place in range(1, width + 1)]


def names_without_header(first: Sequence[str], known: KnownColumns) -> Sequence[str] | None:
    """The columns of a file whose first row is data, where the job or the model tells them."""
    if count_names(first, known):
        return None
    for names in known.orders:
        if len(names) == len(first) and (not known.had_header or _fits(dict(zip(names, first, strict=True)), known)):
            return names
    return by_place(len(first)) if set(by_place(len(first))).intersection(known.names) else None


def _fits(row: dict[str, str], known: KnownColumns) -> bool:
    numbers = [bool(_NUMBER.fullmatch(row[name])) for name in known.numeric if row.get(name)]
    values = [count([row[name]]) for name, count in known.vocabularies.items() if row.get(name)]
    return all(numbers) and 2 * sum(values) >= len(values) and bool(numbers or values)


def seems_to_be_data(first: Sequence[str]) -> bool:
    is_counting = list(first) == [str(place) for place in range(len(first))]  # pandas' names for unnamed columns
    return not is_counting and 4 * sum(bool(_NUMBER.fullmatch(cell)) for cell in first) >= _filled(first)


@dataclass
class Numbers:
    marks: set[str] = field(default_factory=set)  # the decimal marks that some column needs
    has_groups: bool = False  # whether one sets its thousands apart
    doubtful: tuple[str, str] = "", ""  # a column that either mark explains, with a cell such as 1.234


def numbers_in(columns: Mapping[str, Sequence[str]]) -> Numbers:
    found = Numbers()
    for name, column in columns.items():
        if not _SEPARATOR.search("".join(column)):
            continue
        cells = [cell for cell in filter(_DIGIT.search, dict.fromkeys(column)) if not cell.startswith("#")]
        fitting = [mark for mark, form in _WRITTEN_WITH.items() if all(map(form.fullmatch, cells))]
        if not fitting or all(re.fullmatch(r"\d{3}([ ,]\d{3})*", cell) for cell in cells):  # more likely lists of ids
            continue
        found.has_groups |= bool(re.search(rf"\d(,|{GROUPING})\d", "\n".join(cells)))
        if len(fitting) == 1:
            found.marks.update(fitting)
        elif cell := next((cell for cell in cells if re.search("[.,]", cell)), None):
            found.doubtful = name, cell
    return found
