"""How the first lines of a delimited file show its delimiter and its use of quotes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice

from scarabs.core.job import Reading
from scarabs.data.formats.dialect import WHITESPACE, Dialect, Record
from scarabs.data.formats.non_data import is_aside
from scarabs.data.formats.shape import Shape, is_value
from scarabs.data.source import folded

ROWS_EXAMINED = 200
_DELIMITERS = (",", "\t", ";", "|", "\x01", "::", "|~|", "~|~", "|^|", "^|^")
_RARE_DELIMITERS = ("\x1f", "^", "~", ":", WHITESPACE)  # these are more often part of a cell


def usual_width(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def likeliest_dialect(head: bytes, is_all: bool, options: Reading, stated: str | None, names: Sequence[str]) -> Dialect:
    stated = options.delimiter or stated or ("\t" if options.format == "tsv" else None)
    first = re.split(rb"[\r\n]", head.lstrip(), maxsplit=1)[0].decode(errors="replace").strip('" ')
    is_one_column = folded(first) in map(folded, names)  # whose text may hold anything
    delimiter = stated or ("," if is_one_column else _likeliest_delimiter(head, is_all, options.quotes))
    dialect = Dialect(delimiter, options.quotes)
    if options.quotes is not None or (is_all and b'"' not in head):
        return dialect
    rows = _first_rows(dialect, head, is_all, ROWS_EXAMINED)
    width = 1 if is_one_column and not stated else usual_width(list(map(len, rows)))
    shaped = Dialect(delimiter, None, Shape.of(rows[1:], width))
    if any(_needs_quotes(shaped, head, record) for record in _with_quotes(dialect, head, is_all)):
        return Dialect(delimiter, None, shaped.shape, shows_quoting=True)
    # Many TSV writers never quote. In such a file, a cell that starts and ends with a quotation mark keeps both.
    if delimiter == "\t" and any(record.has_stray_quote for record in _with_quotes(shaped, head, is_all)):
        return Dialect(delimiter, False)
    return shaped


def _first_cells(dialect: Dialect, head: bytes, is_all: bool, count: int) -> Iterator[list[bytes]]:
    records = islice(dialect.records(head, is_all), ROWS_EXAMINED)
    rows = (cells for start, end, cells, _ in records if not is_aside(head[start:end].decode(errors="replace")))
    return islice(rows, count)


def _first_rows(dialect: Dialect, head: bytes, is_all: bool, count: int) -> list[list[str]]:
    rows = _first_cells(dialect, head, is_all, count)
    return [[cell.decode(errors="replace").strip() for cell in cells] for cells in rows]


def _likeliest_delimiter(head: bytes, is_all: bool, quotes: bool | None) -> str:
    """The one that cuts the most lines into one number of cells, and then into the most cells."""

    def fit(rows: Iterable[Sized]) -> tuple[bool, float, int]:
        widths = list(map(len, rows))
        usual = usual_width(widths)
        return usual > 1, widths.count(usual) / max(len(widths), 1), usual

    present = [mark for mark in _DELIMITERS if mark.encode() in head]
    for longer in [mark for mark in present if len(mark) > 1]:
        rest = head.replace(longer.encode(), b"")
        present = [mark for mark in present if mark == longer or mark.encode() in rest]
    fits = {mark: fit(_first_cells(Dialect(mark, quotes), head, is_all, 50)) for mark in present}
    best = max(fits, key=fits.__getitem__, default=",")
    if fits and fits[best][0]:
        return best
    for mark in _RARE_DELIMITERS:
        rows = _first_rows(Dialect(mark, quotes), head, is_all, 50)
        cuts, share, _ = fit(rows)
        if cuts and share == 1 and any(all(map(is_value, column)) for column in zip(*rows[1:], strict=True)):
            return mark
    return best


def _with_quotes(dialect: Dialect, head: bytes, is_all: bool) -> Iterator[Record]:
    """The first records that hold a quote."""
    start = 0
    for _ in range(ROWS_EXAMINED):
        quote = head.find(b'"', start)
        start = max(start, head.rfind(b"\n", start, quote) + 1, head.rfind(b"\r", start, quote) + 1)
        if quote < 0 or not (record := dialect.record_at(head, start, is_all)):
            return
        yield record
        start = record.end


def _needs_quotes(shaped: Dialect, head: bytes, record: Record) -> bool:
    """Whether only a writer that quotes its cells would write this row."""
    text = head[record.start : record.end].strip()
    if record.has_stray_quote or not shaped.shape or len(record.cells) != shaped.shape.width:
        return False
    if b"\n" in text or b"\r" in text:
        rows = shaped.lines_as_rows(head, record.start, record.end)
        return not rows or shaped.shape.agrees_with(rows) is False
    enclosed = [cell for cell in record.cells if cell not in text or b'"' + cell + b'"' in text]
    is_quoted_header = record.start == 0 and len(enclosed) == len(record.cells)
    return is_quoted_header or any(shaped.mark in cell or b'"' in cell for cell in enclosed)
