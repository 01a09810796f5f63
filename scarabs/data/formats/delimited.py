"""CSV and TSV files. Every cell is read as text, so `007` and a 20-digit id stay what they are."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from scarabs.console import warn_once
from scarabs.data import values
from scarabs.data.formats import heading
from scarabs.data.formats.dialect import likeliest_dialect
from scarabs.data.formats.text import HEAD_BYTES, Text, TextFile, count_lines, last_line_end
from scarabs.data.known import Known
from scarabs.data.source import MOST_COLUMNS, Span, folded, too_many_columns
from scarabs.errors import InputError, counted, quoted
from scarabs.job import Reading

_PARSED_AT_ONCE = 1 << 18  # bytes; twice as fast while they fit in the processor's cache
_ROWS_EXAMINED, _CELLS_EXAMINED = 200, 20_000
_TOTAL = re.compile('(?i)[ \t",;|]*((grand )?totals?|sum(me)?|gesamt|合计|总计):?"? *[,;|\t]'.encode())
_NO_HEADER = (
    " If the file has no header, list its columns in data.column_names, or name one by its place, as in column_1."
)


class DelimitedFile(TextFile):
    is_delimited = True

    def __init__(self, text: Text, options: Reading, known: Known) -> None:
        super().__init__(text)
        head = text.head.removeprefix(codecs.BOM_UTF8)
        stated = re.match(rb'"?sep=(.)"?[\r\n]+', head)  # Excel's own hint
        self.body = len(text.head) - len(head) + (stated.end() if stated else 0)
        if options.header_line:
            lines = text.head.splitlines(keepends=True)[: options.header_line - 1]
            self.body = max(self.body, sum(map(len, lines)))
        head = text.head[self.body : None if text.head_is_all else last_line_end(text.head) or None]
        self.dialect = likeliest_dialect(head, options, stated and chr(stated[1][0]), known.names)
        self.numbers, self.header = heading.Numbers(), []
        if records := self._first_records():
            self._read_header(records, options, known)
            rows = [cells for end, cells in records if end > self.body and len(cells) == len(self.header)]
            words = set(map(folded, known.not_numeric))
            columns = zip(self.header, zip(*rows[: _CELLS_EXAMINED // len(self.header) + 2], strict=True), strict=False)
            self.numbers = heading.numbers_in({name: cells for name, cells in columns if folded(name) not in words})
        self.check_names()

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

    def _first_records(self) -> list[tuple[int, list[str]]]:
        """The end and the cells of each one that is not blank."""
        for offset, block in self.blocks((0, None), HEAD_BYTES):
            offset, block = max(offset, self.body), block[max(self.body - offset, 0) :]
            if re.match(rb"[^\r\n\"]*", block)[0].count(self.dialect.delimiter.encode()) >= MOST_COLUMNS:  # type: ignore[index]
                raise too_many_columns(self.name)
            found = [
                (offset + end, [self.decode(offset + start, cell).strip() for cell in cells])
                for start, end, cells in islice(self.dialect.records(block), _ROWS_EXAMINED)
            ]
            if found := [(end, cells) for end, cells in found if any(cells)]:
                return found
        return []

    def _read_header(self, records: list[tuple[int, list[str]]], options: Reading, known: Known) -> None:
        rows = [cells for _, cells in records]
        if options.column_names:
            self.header = options.column_names
            self.has_header = bool(options.header_line) or list(map(folded, rows[0])) == list(map(folded, self.header))
            self.body = records[0][0] if self.has_header else self.body
            return
        place = 0 if options.header_line is not None else heading.header_place(rows, known)
        if options.header_line == 0:
            fitting = (names for names in known.orders if len(names) == len(rows[0]))
            self.header, self.has_header = list(next(fitting, heading.by_place(len(rows[0])))), False
        elif not (place or options.header_line) and (names := heading.names_without_header(rows[0], known)):
            self.header, self.has_header = list(names), False
        else:
            self.body, cells = records[place]
            self.header = [name or f"Unnamed: {index}" for index, name in enumerate(cells)]
            self.missing_column_hint = f"{_NO_HEADER} If it stands further down, set data.header_line."
            if heading.seems_to_be_data(cells) and len(set(self.header)) < len(cells):
                raise InputError(f"{self.name} starts with {quoted(cells[:4])}, which are not names.{_NO_HEADER}")
        if place:
            lines = counted(count_lines(self.text.head[: records[place - 1][0]]), "line")
            warn_once(
                f"Passing over {lines} above the header of {self.name}, from {quoted(max(rows[0], key=len))} on. If "
                "that is wrong, set data.header_line."
            )

    def whole_records(self, block: bytes, at_end: bool) -> int:
        end = super().whole_records(block, at_end)
        return self.dialect.whole_records(block[:end]) if b'"' in block else end

    def unfinished_record(self, offset: int, has_quotes: bool) -> InputError:
        if not self.dialect.quotes or not has_quotes:
            return super().unfinished_record(offset, has_quotes)
        return InputError(
            f"{self.line_at(offset)}: a quoted cell is not closed where the cell ends. Write a quote inside quotes "
            'as "", or set data.quotes=false if quotes in this file are ordinary text.'
        )

    def is_empty(self) -> bool:
        blocks = self.blocks((0, None), HEAD_BYTES)
        filler = b' "\t\r\n' + self.dialect.delimiter.encode()
        return not any(block[max(self.body - offset, 0) :].strip(filler) for offset, block in blocks)

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        for offset, block in self.blocks(span):
            if offset < self.body:
                offset, block = self.body, block[self.body - offset :]
            if block:
                table = self._parse(offset, block, list(columns or self.header))
                yield table.slice(0, self._rows_above_totals(offset, block)) if span[1] is None else table

    def _rows_above_totals(self, offset: int, block: bytes) -> int | None:
        """A spreadsheet's last row may add up the others."""
        tail = block[-HEAD_BYTES:].rstrip(b" \t\r\n" + self.dialect.delimiter.encode())
        if not _TOTAL.match(tail[last_line_end(tail + b" ") :]):
            return None
        table, is_total = self._parse(offset, block, self.header), False
        table = table.replace_schema_metadata(self.notes())
        last = max(np.flatnonzero(column.is_valid().to_numpy()).max(initial=0) for column in table.columns)
        words = 0
        for name in self.header:
            found = values.keys(values.number_column(table, name).slice(0, last + 1))
            numbers, is_word = (part[found.codes] for part in values.parse_numbers(found.texts))
            words += is_word[-1]
            total, most = np.nansum(numbers[:-1]), 1.001 if offset <= self.body else np.inf  # a block may be a part
            is_total |= bool(
                np.count_nonzero(numbers[:-1] > 0) > 2 and 0 < 0.999 * total <= numbers[-1] <= most * total
            )
        if not is_total or words != 1:
            return None
        warn_once(f"Passing over the row of totals at the end of {self.name}.")
        return int(last)

    def _parse(self, offset: int, block: bytes, columns: list[str]) -> pa.Table:
        try:
            return self._arrow_table(self.dialect.tightened(block), columns, _PARSED_AT_ONCE)
        except pa.ArrowInvalid:
            block = self.decode(offset, block).encode()
        with suppress(pa.ArrowInvalid):  # it was in another encoding
            return self._arrow_table(self.dialect.tightened(block), columns, _PARSED_AT_ONCE)
        records = []
        for start, end, cells in self.dialect.records(block):
            if len(cells) == len(self.header):
                records.append(block[start:end])
            elif any(cell.strip() for cell in cells):
                raise InputError(
                    f"{self.line_at(offset + start)} has {counted(len(cells), 'cell')}, but the file has "
                    f"{counted(len(self.header), 'column')}, cut at {quoted(self.dialect.delimiter)}. Fix the line, "
                    "or set data.delimiter or data.header_line."
                )
        # Only lines of white space were in the way, or a very long one.
        block = self.dialect.tightened(b"".join(records) + b"\n")
        return self._arrow_table(block, columns, len(block))

    def _arrow_table(self, block: bytes, columns: list[str], at_once: int) -> pa.Table:
        has_quotes = self.dialect.quotes and b'"' in block
        return csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(column_names=self.header, block_size=at_once, use_threads=False),
            csv.ParseOptions(
                delimiter=self.dialect.delimiter,
                quote_char='"' if has_quotes else False,
                newlines_in_values=has_quotes,
            ),
            csv.ConvertOptions(
                check_utf8=not block.isascii(),  # cell by cell, that takes nearly a third of the time
                column_types=dict.fromkeys(columns, pa.string()),
                include_columns=columns,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
