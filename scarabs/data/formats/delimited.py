"""CSV and TSV files. Every cell is read as text, so `007` and a 20-digit id stay what they are."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from scarabs.core.console import warn_once
from scarabs.core.errors import InputError, counted, quoted
from scarabs.core.job import Reading
from scarabs.data import values
from scarabs.data.formats import heading
from scarabs.data.formats.dialect import Dialect
from scarabs.data.formats.non_data import COMMENT, NonData, cells_that_add_up, describing_rows, is_aside, may_be_no_row
from scarabs.data.formats.shape import Shape
from scarabs.data.formats.sniffing import ROWS_EXAMINED, likeliest_dialect, usual_width
from scarabs.data.formats.text import HEAD_BYTES, Text, TextFile, count_lines, last_line_end
from scarabs.data.known import KnownColumns
from scarabs.data.source import MOST_COLUMNS, Span, folded, too_many_columns

_PARSED_AT_ONCE = 1 << 20  # bytes; twice as fast while they fit in the processor's cache
_PARSED_FOR_A_COLUMN = 1 << 12  # each such part gives every column an array of its own
_CELLS_EXAMINED = 20_000
_FOOTER_BYTES, _FOOTER_LINES = 1 << 14, 50
# More comment lines than the search for the header looks past. The last one may be the header.
_LONG_PREFACE = re.compile(rf"(?m)(?>(?:{COMMENT}|#\r).*\n(?=[#/%-])){{10,}}+".encode())
_NO_HEADER = (
    " If the file has no header, list its columns in data.column_names, or name one by its place, as in column_1."
)


class _Line(NamedTuple):
    start: int
    end: int
    cells: list[str]


class DelimitedFile(TextFile):
    is_delimited = True

    def __init__(self, text: Text, options: Reading, known: KnownColumns) -> None:
        super().__init__(text)
        self.numbers, self.header, self._said = heading.Numbers(), [], set[str]()
        head = text.head.removeprefix(codecs.BOM_UTF8)
        stated = re.match(rb'"?sep=(.)"?[,;]*[\r\n]+', head)  # Excel's own hint
        top = self.body = len(text.head) - len(head) + (stated.end() if stated else 0)
        if options.header_line:
            lines = text.head.splitlines(keepends=True)[: options.header_line - 1]
            top = self.body = max(self.body, sum(map(len, lines)))
        elif preface := _LONG_PREFACE.match(text.head, self.body):
            self.body = preface.end()
        head = text.head[self.body : None if text.head_is_all else last_line_end(text.head) or None]
        if max(map(re.match(rb'[^\r\n"]*', head)[0].count, b",;|\t")) >= MOST_COLUMNS:  # type: ignore[index]
            raise too_many_columns(self.name)
        self.dialect = likeliest_dialect(head, text.head_is_all, options, stated and chr(stated[1][0]), known.names)
        if lines_at_top := self._first_lines():
            self._read_header(lines_at_top, top, options, known)
            self.check_names()
            self._learn_rows(lines_at_top, known)

    def settle_decimal(self, others: set[str], remembered: str | None) -> None:
        """A file that leaves its mark open follows the others, and then the model. Nothing doubtful goes unsaid."""
        numbers, delimiter = self.numbers, self.dialect.delimiter
        marks = numbers.marks or others or ({remembered} if remembered and delimiter != "," else set())
        has_groups = numbers.has_groups and not (delimiter == ";" and "," in numbers.doubtful[1])
        self.decimal = "," if marks == {","} else "." if marks == {"."} and has_groups else None
        column, cell = numbers.doubtful
        is_usual = remembered == self.decimal and (delimiter == ";") == (self.decimal == ",")
        if cell and not is_usual and not (numbers.marks == {"."} and "." in cell) and (self.decimal or "." in cell):
            read = values.plainly_written(pa.array([cell]), self.decimal)[0]
            warn_once(
                f"{self.name}, column {quoted(column)}: reading {quoted(cell)} as {read}. If that is wrong, set "
                "data.decimal, or the column's kind."
            )

    def _first_lines(self) -> list[_Line]:
        """The first records that are not blank."""
        for offset, block in self.blocks((0, None), HEAD_BYTES):
            offset, block = max(offset, self.body), block[max(self.body - offset, 0) :]
            if re.match(rb"[^\r\n\"]*", block)[0].count(self.dialect.mark) >= MOST_COLUMNS:  # type: ignore[index]
                raise too_many_columns(self.name)
            found = [
                _Line(offset + start, offset + end, self._texts(offset + start, cells))
                for start, end, cells, _ in islice(self.dialect.records(block), ROWS_EXAMINED)
            ]
            if found := [line for line in found if any(line.cells)]:
                return found
        return []

    def _texts(self, offset: int, cells: list[bytes]) -> list[str]:
        try:
            return list(map(str.strip, map(bytes.decode, cells)))
        except UnicodeDecodeError:
            return [self.decode(offset, cell).strip() for cell in cells]

    def _read_header(self, lines: list[_Line], top: int, options: Reading, known: KnownColumns) -> None:
        if not options.header_line:
            width = usual_width([len(line.cells) for line in lines if not is_aside(" ".join(line.cells))])
            lines = [line for line in lines if len(line.cells) == width or not is_aside(" ".join(line.cells))] or lines
        rows = [line.cells for line in lines]
        place = 0 if options.header_line is not None or options.column_names else heading.header_place(rows, known)
        if options.column_names:
            self.header = options.column_names
            self.has_header = bool(options.header_line) or list(map(folded, rows[0])) == list(map(folded, self.header))
        elif options.header_line == 0:
            fitting = (names for names in known.orders if len(names) == len(rows[0]))
            self.header, self.has_header = list(next(fitting, heading.by_place(len(rows[0])))), False
        elif not (place or options.header_line) and (names := heading.names_without_header(rows[0], known)):
            self.header, self.has_header = list(names), False
        else:
            cells = rows[place]
            self.header = heading.header_names(cells, rows[place + 1 :], is_from_r=self.dialect.shows_quoting)
            self.missing_column_hint = f"{_NO_HEADER} If it stands further down, set data.header_line."
            if heading.seems_to_be_data(cells) and len(set(self.header)) < len(cells):
                raise InputError(f"{self.name} starts with {quoted(cells[:4])}, which are not names.{_NO_HEADER}")
        self.body = lines[place].end if self.has_header else lines[place].start
        above = self.text.head[top : lines[place].start]
        if title := re.search(rb'[^\s,;|"][^\r\n]*', above):
            first = title[0].decode(errors="replace").rstrip(',;|\t"')
            warn_once(
                f"Passing over {counted(count_lines(above), 'line')} above the "
                f"{'header' if self.has_header else 'rows'} of {self.name}, from {quoted(first)} on. If that is wrong, "
                "set data.header_line."
            )

    def _learn_rows(self, lines: list[_Line], known: KnownColumns) -> None:
        """Move the body's start past any units, and note what the rows below look like."""
        below = [line for line in lines if line.start >= self.body and len(line.cells) == len(self.header)]
        count = describing_rows(self.header, [line.cells for line in below]) if self.has_header else 0
        described = [line.cells for line in below[:count]]
        for cells in described:
            self._say_passed_over("what describes the columns", cells)
        preamble = [line.cells for line in lines if line.end <= self.body and self.has_header] + described
        if count and all(line in below for line in lines if self.body <= line.start < below[count - 1].end):
            self.body = below[count - 1].end
        preamble += [] if self.has_header else [list(self.header)]
        rows = [line.cells for line in below if line.cells not in preamble]
        # Comments and a footer would blur the shape.
        plain = [cells for cells in rows if not may_be_no_row(cells)]
        rows = plain if len(plain) > 0.8 * len(rows) else rows
        shape = Shape.of(rows[: max(len(rows) - 5, len(rows) // 2, 1)], len(self.header))
        self.non_data = NonData(self.header, preamble, shape)
        if (dialect := self.dialect).shape and dialect.shape.width != shape.width:
            self.dialect = Dialect(dialect.delimiter, dialect.quotes, shape, dialect.shows_quoting)
        words = set(map(folded, known.not_numeric))
        rows = [cells for cells in rows if not self.non_data.is_note(cells, stands_apart=False)]
        columns = zip(self.header, zip(*rows[: _CELLS_EXAMINED // len(self.header) + 2], strict=True), strict=False)
        self.numbers = heading.numbers_in({name: cells for name, cells in columns if folded(name) not in words})

    def _say_passed_over(self, what: str, cells: Sequence[str]) -> None:
        if what not in self._said:
            self._said.add(what)
            warn_once(f"Passing over {what} in {self.name}, such as {quoted(', '.join(filter(None, cells)))}.")

    def whole_records(self, block: bytes, at_end: bool) -> int:
        end = super().whole_records(block, at_end)
        return self.dialect.whole_records(block[:end], at_end) if b'"' in block else end

    def unfinished_record(self, offset: int, has_quotes: bool) -> InputError:
        if self.dialect.quotes is False or not has_quotes:
            return super().unfinished_record(offset, has_quotes)
        return self._unclosed(self.line_at(offset))

    @staticmethod
    def _unclosed(line: str) -> InputError:
        return InputError(
            f"{line}: a quoted cell is not closed where the cell ends. Check that the file is whole, write a quote "
            'inside quotes as "", or set data.quotes=false if quotes in this file are ordinary text.'
        )

    def is_empty(self) -> bool:
        if not self.header:
            return True
        if len(self.text.head) - self.body < 1000 and self.text.head_is_all:  # perhaps only "(0 rows)"
            with suppress(InputError):  # a missing column is the more useful message
                if not any(map(len, self.read((0, None), None))):
                    return True
        blocks = self.blocks((0, None), HEAD_BYTES)
        filler = b' "\t\r\n' + self.dialect.mark
        return not any(block[max(self.body - offset, 0) :].strip(filler) for offset, block in blocks)

    def spans(self) -> list[Span]:
        spans = super().spans()
        # The last piece must hold the whole footer, which can only be told from the file's end.
        while len(spans) > 1 and self._lines_from(spans[-1][0]) < _FOOTER_LINES // 5:
            spans[-2:] = [(spans[-2][0], None)]
        return spans

    def _lines_from(self, offset: int) -> float:
        start = next(self.text.read((offset, None), _FOOTER_BYTES), b"")
        return count_lines(start) if len(start) < _FOOTER_BYTES // 4 else np.inf

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """Gives every column, since only all of its cells show that a line is no row."""
        held_offset, held = max(span[0], self.body), b""
        for offset, block in self.blocks(span):
            block = block[max(self.body - offset, 0) :]
            if span[1] is None and len(block) < _FOOTER_BYTES:
                held += block  # perhaps part of a footer
                continue
            if held:
                yield self._rows(held_offset, self._as_utf8(held_offset, held))
            held_offset, held = max(offset, self.body), block
        held = self._as_utf8(held_offset, held)
        if held := held[: self._footer_start(held_offset, held) if span[1] is None else None]:
            yield self._rows(held_offset, held)

    def _as_utf8(self, offset: int, block: bytes) -> bytes:
        return block if block.isascii() else self.decode(offset, block).encode()

    def _last_lines(self, block: bytes) -> list[_Line]:
        """Those after the last that is plainly a row."""
        found, end = list[_Line](), len(block)
        lines = block[-_FOOTER_BYTES:].splitlines(keepends=True)[len(block) > _FOOTER_BYTES :]
        for line in reversed(lines):
            record = self.dialect.record_at(line, 0)
            may_end_a_cell = line.count(b'"') % 2 and self.dialect.quotes is not False
            if not record or may_end_a_cell or sum(any(one.cells) for one in found) >= _FOOTER_LINES:
                break
            cells = [cell.decode().strip() for cell in record.cells]
            if not self.non_data.may_be_footer(cells):
                break
            found.append(_Line(end - len(line), end, cells))
            end -= len(line)
        return found[::-1]

    def _footer_start(self, offset: int, block: bytes) -> int:
        start, stands_apart, footer = len(block), False, list[list[str]]()

        def adds_up(cells: Sequence[str]) -> int:
            above = self._rows(offset, block[:start] + b"\n").replace_schema_metadata(self.notes())
            return cells_that_add_up(above, offset <= self.body, cells)

        for line in self._last_lines(block):
            start = min(start, line.start)
            if not any(line.cells):
                stands_apart = True
            elif self.non_data.is_note(line.cells, stands_apart) or self.non_data.is_summary(line.cells, adds_up):
                stands_apart = True
                footer.append(line.cells)
            else:
                start, stands_apart, footer = len(block), False, []
        if not footer:
            return len(block)
        self._say_passed_over("totals or notes at the end", footer[0])
        return start

    def _rows(self, offset: int, block: bytes) -> pa.Table:
        table = self._parse(offset, block)
        if len(self.header) == 1 and self.dialect.quotes is None and b'"' in block:
            self._say_joined_lines(table.column(0))
        keep = np.ones(len(table), bool)
        for number, what, cells in self.non_data.among_rows(table):
            if what == "another order":
                raise InputError(
                    f"{self.name} has a second header with its columns in another order: {quoted(cells)}. Give the "
                    "files that were joined into it one by one."
                )
            keep[number] = False
            self._say_passed_over(what, cells)
        return table if keep.all() else table.filter(keep)

    def _say_joined_lines(self, column: pa.ChunkedArray) -> None:
        """In a single column, nothing shows whether two quotes on different lines belong together."""
        if pc.any(pc.match_substring(column, "\n")).as_py():
            warn_once(
                f"Reading the lines between two quotes in {self.name} as one row. If each line is a row, set "
                "data.quotes=false."
            )

    def _parse(self, offset: int, block: bytes) -> pa.Table:
        standard, stray = self.dialect.standardised(block)
        try:
            table = self._arrow_table(standard, max(_PARSED_AT_ONCE, _PARSED_FOR_A_COLUMN * len(self.header)))
        except pa.ArrowInvalid:  # a bad line, a very long one, or quotes that only the width of a row gives away
            self._refuse_bad_line(offset, block)
            standard, stray = self.dialect.standardised(block, check_each=True)
            table = self._arrow_table(standard + b"\n", len(standard) + 1)
        if stray and "stray quotes" not in self._said:
            self._said.add("stray quotes")
            cell = next((cell for cell in stray.cells if b'"' in cell), b"").decode()
            warn_once(
                f"Reading stray quotes in {self.name} as text, as in {quoted(cell)}. Set data.quotes if that is wrong."
            )
        return table

    def _is_no_row(self, cells: Sequence[str]) -> bool:
        """For a line that has too few or too many cells."""
        if not any(cells):
            return True
        if self.non_data.is_no_row(cells):
            self._say_passed_over("lines that are not rows", cells)
            return True
        return False

    def _refuse_bad_line(self, offset: int, block: bytes) -> None:
        opened = None
        for record in self.dialect.records(block):
            has_other_width = len(record.cells) != len(self.header)
            if has_other_width and not self._is_no_row([cell.decode().strip() for cell in record.cells]):
                line = self.line_at(offset, count_lines(block[: (opened or record).start]))
                if opened or record.has_stray_quote:
                    raise self._unclosed(line)
                raise InputError(
                    f"{line} has {counted(len(record.cells), 'cell')}, but the file has "
                    f"{counted(len(self.header), 'column')}, cut at {quoted(self.dialect.delimiter)}. Fix the line, "
                    "or set data.delimiter, data.quotes or data.header_line."
                )
            opened = record if record.has_stray_quote else None

    def _arrow_table(self, block: bytes, at_once: int) -> pa.Table:
        delimiter, has_quotes = self.dialect.for_arrow, self.dialect.quotes is not False and b'"' in block

        def on_other_width(row: csv.InvalidRow) -> str:
            return "skip" if self._is_no_row([cell.strip(' \t"') for cell in row.text.split(delimiter)]) else "error"

        return csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(column_names=self.header, block_size=at_once, use_threads=False),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if has_quotes else False,
                newlines_in_values=has_quotes,
                invalid_row_handler=on_other_width,
            ),
            csv.ConvertOptions(
                check_utf8=False,  # the whole block was checked at once, which is faster
                column_types=dict.fromkeys(self.header, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
