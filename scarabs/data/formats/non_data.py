"""Lines among a table's rows that are not data: units, repeated headers, rules, comments, totals and notes.

A row that is dropped is worse than one that is refused, so a line as wide as a row must break the table's shape.
"""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data import values
from scarabs.data.formats.shape import Rows, Shape, is_value, without_missing
from scarabs.data.source import folded

COMMENT = r"(?:#+|//|--|%)(?:[ \t]|$)|##"
_RULE = r"[-=+|:_*~ \t\x1f,;]*?[-=_*~]{3}[-=+|:_*~ \t\x1f,;]*+$"
_ROW_COUNT = (
    r"[(\[]?[\d,.]+ (?:rows?|row\(s\)|records?|zeilen?|lignes?|filas?|行记录)"
    r"(?: (?:affected|selected|returned|fetched|exported|in set|x \d+ columns)\b.*)?[)\]]?\.?[,;|\t]*$"
)
_ASIDE = re.compile(
    rf'"?(?:{COMMENT}|#[a-z][\w-]*[:= ]|(?=.{{,2000}}$){_RULE}|{_ROW_COUNT}|sep=."?$|```\w*$|\x1a|\\\.$)', re.IGNORECASE
)
_NOTE = re.compile(
    r"[*†©]|\(c\)|(?:notes?|sources?|quelle|fuente|remarks?|legend|注|备注|数据来源|来源)\s*[:\uff1a]"
    r"|end( of .*)?$|eof$|(?:(?:report|file|data) )?(?:generated|exported|created|printed|downloaded|extracted"
    r"|last updated|copyright|confidential|completion time|elapsed|time taken"
    r"|(?:row|record) count|rows|records|(?:grand )?totals?)\b",
    re.IGNORECASE,
)
_SUMMARY = re.compile(
    r"(?:(?:grand |sub)?totals?|totale|totaal|sum|summe|gesamt(?:summe|ergebnis)?|average|avg|mean|median|count|all"
    r"|mittelwert|итого|всего|合计|总计|合計|平均|합계)(?: \(.*\))?\s*:?",
    re.IGNORECASE,
)
_SUBTOTALS = ("subtotal", "sub-total", "sub total", "grand total", "zwischensumme", "小计", "小計")
_TYPE = (
    r"u?int(?:eger)?\d*|(?:big|small|tiny)int|long|float\d*|double|real|decimal|num(?:ber|eric)?|bool(?:ean)?|binary"
    r"|str(?:ing)?|text|n?(?:var)?char|object|categor(?:y|ical)|factor|nominal|continuous|discrete|date(?:time)?\d*"
    r"|time(?:stamp)?"
)
_TYPE_NAME = re.compile(rf"(?:nullable\()?(?:{_TYPE})(?:[(\[].*)?\)?", re.IGNORECASE)
_UNIT = re.compile(
    r"[(\[<{].*[)\]>}]|[%‰$€£¥°].{,3}|0 ?[/|-] ?1|1/[a-z0]+|y(?:es)?/no?|yyyy.*|dd.mm.*|mm.dd.*|hh:mm.*|utc"
    r"|(?:[kmcµ]?(?:m|g|s|l|w|wh|v|a|pa|hz|j|b)[23²³]?|h|min|mi|ft|in|lbs?|oz|mph|ppm|deg ?[cf]?"
    r"|usd|eur|gbp|jpy|cny|chf|pcs|units?|count|flag|percent|points"
    r"|dollars|euros?|met(?:er|re)s|(?:year|yr|month|week|day|hour|minute|second)s?)"
    r"(?:/\w{1,5})?",
    re.IGNORECASE,
)
_MOST_DESCRIBING_ROWS = 3
_SPELLINGS = (str, str.lower, str.upper, str.title)


def is_aside(line: str) -> bool:
    """Whether it reads as a comment, a rule or a count of rows. That settles it for a line of another width."""
    return bool(_ASIDE.match(line.strip().removeprefix("\ufeff")))


def may_be_no_row(cells: Sequence[str]) -> bool:
    return is_aside(cells[0]) or _label(cells).lower() in _SUBTOTALS


def _is_rule(cells: Sequence[str]) -> bool:
    line = " ".join(cells)
    return len(line) < 2000 and bool(re.match(_RULE, line))


def describing_rows(header: Sequence[str], rows: Rows) -> int:
    """How many of the rows right under the header give the columns' units, types or descriptions."""
    rows = [row for row in rows if len(row) == len(header)]
    for count, row in enumerate(rows[:_MOST_DESCRIBING_ROWS]):
        below = [other for other in rows[count + 1 :] if other != row]
        if not (_is_rule(row) or _describes(header, row, below)):
            return count
    return min(len(rows), _MOST_DESCRIBING_ROWS)


def _describes(header: Sequence[str], row: Sequence[str], below: Rows) -> bool:
    if not below or len(header) < 2 or (any(map(is_value, row)) and not any(map(_UNIT.fullmatch, row))):
        return False
    (row,) = without_missing([row])
    typed = Shape.of([other for other in below if any(map(is_value, other))], len(header)).typed
    if any(is_value(row[place]) for place in typed):
        return False
    if any(cell and cell == other[place] for other in below for place, cell in enumerate(row)):
        return False
    if all(map(_TYPE_NAME.fullmatch, row)):
        return True
    # A column that has other words, as one of sizes has M among 38 and 40, proves nothing.
    repeated = {_as_written(other) for other in (header, *below[:2])}
    rest = [other for other in below[:-5] if _as_written(other) not in repeated and not may_be_no_row(other)]
    filled = without_missing(rest)
    pure = [place for place in typed if all(is_value(other[place]) for other in filled if other[place])]
    words = {place: row[place] for place in pure if row[place]}
    for place, word in words.items():
        names_column = len(header[place]) > 2 and folded(header[place]) in folded(word)
        if _UNIT.fullmatch(word) or _TYPE_NAME.fullmatch(word) or names_column or len(word.split()) > 3:
            return True
    # One odd word is a bad value, and one word in several columns is a way to write a missing one.
    return len(below) > 2 and len({word for word in words.values() if not re.search(r"\d", word)}) > 1


class NonData:
    """Knows the lines of one file that are as wide as its rows, or that end it, but are not rows."""

    def __init__(self, header: Sequence[str], preamble: Rows, shape: Shape) -> None:
        """`preamble` has the titles, header and units, which come again where files were joined."""
        self.header, self.shape = header, shape
        self.preamble = {_as_written(row) for row in preamble if not all(map(is_value, filter(None, row)))}
        self.words = {cell for row in preamble for cell in row if cell}
        self.names = sorted(folded(name) for name in header if not name.startswith("Unnamed: "))

    def is_repeated(self, cells: Sequence[str]) -> bool:
        return _as_written(cells) in self.preamble

    def among_rows(self, table: pa.Table) -> Iterator[tuple[int, str, list[str]]]:
        """The number, the kind and the cells of each row that is none."""
        if len(self.header) == 1 and not self.shape.typed:  # any line may be the text of a row
            return
        suspects = self._suspects(table)
        columns = [column.take(suspects).to_pylist() for column in table.columns] if len(suspects) else []
        for number, row in zip(suspects, zip(*columns, strict=True), strict=True):
            cells = [(cell or "").removeprefix("\ufeff").strip() for cell in row]
            if self.is_repeated(cells):
                yield number, "repeated headers", cells
            elif self.preamble and len(self.names) > 1 and sorted(map(folded, filter(None, cells))) == self.names:
                if not any(map(is_value, cells)):
                    yield number, "another order", cells
            elif _label(cells).lower() in _SUBTOTALS or (cells[0].lower() == "total" and 0 in self.shape.typed):
                if any(not cells[place] for place in self.shape.always_filled) or 0 in self.shape.typed:
                    yield number, "subtotals", cells
            elif _is_rule(cells) and (all(cells) or self._breaks_shape(cells)):
                yield number, "rules", cells
            elif is_aside(cells[0]) and "\n" not in cells[0] and self._breaks_shape(cells):
                yield number, "comments", cells

    def _suspects(self, table: pa.Table) -> np.ndarray:
        """Few rows are worth a closer look, and the start of a cell finds them quickly."""
        spellings = {spell(word) for word in self.words for spell in _SPELLINGS}
        # Rows of units, and the headers of pandas' files, may start with an empty cell.
        places = {0, *(row.index(_label(row)) for row in self.preamble if len(row) == len(self.header))}
        found = np.zeros(len(table), bool)
        for column in map(table.column, places):
            masks = [pc.is_in(pc.ascii_trim_whitespace(column), pa.array(spellings, pa.string()))]
            masks += [pc.starts_with(column, start) for start in ("#", "--", "==", "// ", "\ufeff", "(")]
            for mask in masks:
                found |= mask.fill_null(False).to_numpy()
        suspects = np.flatnonzero(found)
        for place in self.shape.typed[-1:]:  # where many cells start so, as colours and hashtags do
            is_number = values.matches(table.column(place).take(suspects).combine_chunks(), r"^\s*-?\d[\d.,]*\s*$")
            suspects = suspects if is_value(self.header[place]) else suspects[~is_number]
        totals = pa.array([spell(word) for word in ("total", *_SUBTOTALS) for spell in _SPELLINGS])
        return np.union1d(suspects, np.flatnonzero(pc.is_in(table.column(0), totals).to_numpy()))

    def is_no_row(self, cells: Sequence[str]) -> bool:
        """For a line of another width. One that ends as a row does may be a row with a stray delimiter."""
        if self.is_repeated(cells):
            return True
        if len(cells) > 1 and (
            self.shape.width == 1 or (self.shape.width - 1 in self.shape.typed and is_value(cells[-1]))
        ):
            return False
        is_bare_comment = len(cells) == 1 and cells[0].startswith("#") and 0 in self.shape.typed
        return is_bare_comment or is_aside(" ".join(cells))

    def _breaks_shape(self, cells: Sequence[str]) -> bool:
        """Whether no typed column has a value, and one has words or most of the row is empty against the rule."""
        (cells,) = without_missing([[*cells, *[""] * (self.shape.width - len(cells))]])
        typed = [cells[place] for place in self.shape.typed]
        if any(map(is_value, typed)):
            return False
        return any(typed) or (not any(cells[1:]) and len(self.shape.always_filled - {0}) > 1)

    def may_be_footer(self, cells: Sequence[str]) -> bool:
        """A first sifting of a file's last lines, for `is_note` and `is_summary`."""
        label = _label(cells)
        is_whole = len(cells) == self.shape.width and any(cells[1:])
        return not is_whole or not cells[0] or bool(_SUMMARY.fullmatch(label) or _NOTE.match(label))

    def is_note(self, cells: Sequence[str], stands_apart: bool) -> bool:
        """For one of the last lines. A row that was cut short must not pass for a note."""
        line = " ".join(filter(None, cells))
        if is_value(cells[0]) or self.shape.width == 1:
            return bool(re.match(_ROW_COUNT, line, re.IGNORECASE)) and line.startswith("(")
        is_worded_so = is_aside(line) or bool(_NOTE.match(line))
        is_out_of_place = stands_apart or 0 in self.shape.typed
        if len(cells) != self.shape.width:
            return is_worded_so or (is_out_of_place and " " in cells[0] and not any(map(is_value, cells[1:2])))
        if is_worded_so and 0 in self.shape.typed and cells[0]:
            return True
        return (is_worded_so or (is_out_of_place and " " in cells[0])) and self._breaks_shape(cells)

    def is_summary(self, cells: Sequence[str], adds_up: Callable[[Sequence[str]], int]) -> bool:
        """`adds_up` counts the cells that are the sum or the mean of the rows above."""
        words = [place for place, cell in enumerate(without_missing([cells])[0]) if cell and not is_value(cell)]
        if len(cells) != self.shape.width or len(cells) < 2 or len(words) > 1:
            return False
        if not words:
            return not cells[0] and 0 in self.shape.always_filled and adds_up(cells) > 1
        if not _SUMMARY.fullmatch(cells[words[0]]) or cells[words[0]] in self.shape.vocabularies.get(words[0], ()):
            return False
        if not any(map(is_value, cells)):
            return False
        lacking = [place for place in self.shape.always_filled if not cells[place]]
        return words[0] in self.shape.typed or len(lacking) > 1 or adds_up(cells) > 0


def _label(cells: Sequence[str]) -> str:
    return next(filter(None, cells), "")


def _as_written(cells: Sequence[str]) -> tuple[str, ...]:
    return tuple(cell.strip('\ufeff" ').lower() for cell in cells)


def cells_that_add_up(above: pa.Table, is_all: bool, cells: Sequence[str]) -> int:
    """How many cells are their column's sum or mean. Of a part of a file, the sum can only be a lower bound."""
    count = 0
    for name, cell in zip(above.column_names, cells, strict=True):
        if not is_value(cell):
            continue
        stated = values.parse_numbers(values.plainly_written(pa.array([cell]), values.decimal_mark(above)))[0][0]
        found = values.keys(values.number_column(above, name))
        numbers = values.parse_numbers(found.texts)[0][found.codes]
        if np.count_nonzero(np.nan_to_num(numbers)) < 3:
            continue
        total, mean = np.nansum(numbers), np.nanmean(numbers)
        is_sum = abs(stated - total) <= 0.001 * abs(total) if is_all else stated >= total > 0
        is_mean = stated != round(stated, 0) and abs(stated - mean) <= 0.005 + 0.001 * abs(mean)
        count += bool(total and is_sum) or bool(is_mean and re.match("(?i)av|mea|mit|平", _label(cells)))
    return count
