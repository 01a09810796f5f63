"""Text files with a word on each line. A blank line is kept as an empty row, since it ends a sentence.

They are read a line at a time, and none of the guesses about a table's lines apply: a quote, `#` or `NA` is a word.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self

import pyarrow as pa

from scarabs.core.errors import InputError, counted, quoted
from scarabs.data.formats.delimited import DelimitedFile
from scarabs.data.formats.dialect import WHITESPACE
from scarabs.data.formats.text import Text, TextFile, last_line_end
from scarabs.data.source import Span

DOCUMENT_START = "-DOCSTART-"
COMMENT_LINE = re.compile(r"#+[ \t]+\S|#\w[\w.]* ?[=:]|#(begin|end) document|#{2,}$")
_LINE_END = re.compile(r"\r\n|\r|\n")  # `splitlines` would also cut at characters that can be words
_SPACES = re.compile(r"[ \t]+")  # likewise: an ideographic or no-break space can be a word
_PARSED_AT_ONCE = 1 << 20  # bytes

Row = list[str | None]


def cells_in(line: str, delimiter: str) -> list[str]:
    if delimiter != WHITESPACE:
        return line.split(delimiter)
    cells = _SPACES.split(line.strip(" \t"))
    is_word_a_space = len(cells) == 1 and line.startswith(("  ", " \t"))
    return [" ", *cells] if is_word_a_space else cells


def head_lines(text: Text, start: int = 0) -> list[str]:
    head = text.head[start : None if text.head_is_all else last_line_end(text.head)]
    return _LINE_END.split(head.decode(errors="replace").removeprefix("\ufeff"))


class WordLines(TextFile):
    is_delimited = True

    def __init__(self, text: Text, header: list[str], delimiter: str, quotes: bool | None, body: int = 0) -> None:
        """With `quotes=None`, only a quote that is doubled within quotes shows that a line has quoted cells."""
        super().__init__(text)
        self.header, self.delimiter, self.quotes, self.body = header, delimiter, quotes, body

    @classmethod
    def of_table(cls, file: DelimitedFile) -> Self:
        dialect = file.dialect
        is_quoted_header = b'"' in file.text.head[: file.body]
        is_csv = dialect.delimiter not in ("\t", WHITESPACE)
        quotes = True if dialect.quotes is None and (is_csv or is_quoted_header) else dialect.quotes
        lines = cls(file.text, file.header, dialect.delimiter, quotes, file.body)
        lines.renamed, lines.partitions, lines.entry = file.renamed, file.partitions, file.entry
        lines.has_header, lines.noted_classes = file.has_header, file.noted_classes
        return lines

    def is_empty(self) -> bool:
        return False

    def first_rows(self, count: int) -> list[Row]:
        """Without the lines that are no rows."""
        rows = map(self._cells, head_lines(self.text, self.body)[:count])
        return [row for row in rows if len(row) == len(self.header) and not self.is_no_word(row)]

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        schema = pa.schema(dict.fromkeys(self.header, pa.string()))
        for start, block in self.blocks(span, _PARSED_AT_ONCE):
            offset, block = max(start, self.body), block[max(self.body - start, 0) :]
            if rows := list(self._rows(offset, block)):
                yield pa.table(list(map(list, zip(*rows, strict=True))), schema=schema)

    def _rows(self, offset: int, block: bytes) -> Iterator[Row]:
        lines = _LINE_END.split(self.decode(offset, block))
        for number, line in enumerate(lines if lines[-1] else lines[:-1]):
            row = self._cells(line := line.removeprefix("\ufeff"))
            if len(row) == len(self.header):
                if not self.is_no_word(row):
                    yield row
            elif not COMMENT_LINE.match(line):
                raise InputError(
                    f"{self.line_at(offset, number)} has {counted(len(row), 'cell')}, {quoted(line)}, but the file has "
                    f"{counted(len(self.header), 'column')}. Give each word one line, with all its columns."
                )

    def is_no_word(self, row: Row) -> bool:
        """For a line that has a cell for each column. The header comes again where files were joined."""
        return self.has_header and row == self.header

    def _cells(self, line: str) -> Row:
        width = len(self.header)
        cells = cells_in(line, self.delimiter)
        if not any(cell.strip(" \t") for cell in cells) or cells[0] == DOCUMENT_START:
            return [None] * width
        if '"' in line and self.quotes is not False and (self.quotes or '"""' in line):
            cells = self._unquoted(line) or cells
        while len(cells) > width and not cells[-1].strip():
            cells.pop()
        return [cell.strip(" ") or cell or None for cell in cells]

    def _unquoted(self, line: str) -> list[str] | None:
        """`None` if the quotes are words."""
        with suppress(csv.Error, TypeError):  # the latter for a delimiter of several characters
            (cells,) = csv.reader(
                [line], delimiter=" " if self.delimiter == WHITESPACE else self.delimiter, strict=True
            )
            if len(cells) == len(self.header):
                return cells
        return None
