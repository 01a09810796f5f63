"""CSV and TSV files. Every cell is read as text, so `007` and a 20-digit id stay what they are."""

import codecs
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from scarabs.data.formats.text import HEAD_BYTES, Text, TextFile, last_line_end
from scarabs.data.source import DECIMAL_COMMA, Span
from scarabs.errors import InputError, quoted
from scarabs.job import Reading

_DELIMITERS = ",\t;|\x01"
_PARSED_AT_ONCE = 1 << 18  # bytes; twice as fast while they fit in the processor's cache


class Dialect:
    """The grammar of a file. Arrow forgives a stray quote by merging rows, so quoting is checked here first."""

    def __init__(self, delimiter: str, quotes: bool) -> None:
        self.delimiter, self.quotes = delimiter, quotes
        self._stop = stop = f"\\x{ord(delimiter):02x}"
        plain = f"[^{stop}\\r\\n]*+"
        self._cell = f' *+"(?:[^"]++|"")*+" *+|(?! *"){plain}' if quotes else plain
        self._record = f"(?:{self._cell})(?:{stop}(?:{self._cell}))*+(?:\\r\\n|\\r|\\n|\\Z)"
        strict = f'(?:"(?:[^"]|"")*"|[^" {stop}\\r\\n][^{stop}\\r\\n]*| +(?:[^" {stop}\\r\\n][^{stop}\\r\\n]*)?)?'
        self._strict = f"\\A(?:{strict}[{stop}\\r\\n])*{strict}\\z"

    def is_strict(self, block: bytes) -> bool:
        """Whether Arrow can take the block as it is. RE2 decides this far faster than `re`."""
        if not self.quotes or b'"' not in block:
            return True
        return pc.match_substring_regex(pa.array([block], pa.large_binary()), self._strict)[0].as_py()

    def whole_records(self, block: bytes) -> int:
        if self.is_strict(block):
            return len(block)
        match = re.match(f"(?:{self._record})*+".encode(), block)
        return match.end() if match else 0

    def records(self, block: bytes) -> Iterator[tuple[int, int, list[bytes]]]:
        """The start, end and cells of each record that is not an empty line. Slow: for headers and errors."""
        record, cell = re.compile(self._record.encode()), re.compile(f"({self._cell}){self._stop}".encode())
        start = 0
        while start < len(block) and (match := record.match(block, start)):
            line = match.group().rstrip(b"\r\n")
            if line.strip(b" \t".replace(self.delimiter.encode(), b"")):
                yield start, match.end(), [self._bare(text) for text in cell.findall(line + self.delimiter.encode())]
            start = match.end()

    def _bare(self, cell: bytes) -> bytes:
        inner = cell.strip(b" ")
        return inner[1:-1].replace(b'""', b'"') if self.quotes and inner.startswith(b'"') else cell

    def tightened(self, block: bytes) -> bytes:
        """The block without spaces around quoted cells, as in `a, "b"`."""
        if self.is_strict(block):
            return block
        cells = re.compile(f"({self._cell})({self._stop}|\\r|\\n|\\Z)".encode())
        return cells.sub(lambda m: (m[1].strip(b" ") if m[1].lstrip(b" ")[:1] == b'"' else m[1]) + m[2], block)


class DelimitedFile(TextFile):
    is_delimited = True

    def __init__(self, text: Text, options: Reading) -> None:
        super().__init__(text)
        self.decimal = options.decimal
        head = text.head.removeprefix(codecs.BOM_UTF8)
        head = head if text.head_is_all else head[: last_line_end(head)] or head
        stated = re.match(rb'"?sep=(.)"?[\r\n]+', head)  # Excel's own hint
        self.body = len(text.head) - len(text.head.removeprefix(codecs.BOM_UTF8)) + (stated.end() if stated else 0)
        head = head[stated.end() :] if stated else head
        delimiter = options.delimiter or (stated and chr(stated[1][0])) or _likeliest_delimiter(head, options)
        self.dialect = Dialect(delimiter, _uses_quotes(head, delimiter, options))
        self.columns = options.column_names or self._read_header()
        if not options.column_names:
            self.missing_column_hint = " If the file has no header, list its columns in data.column_names."
        self.check_names()

    def _read_header(self) -> list[str]:
        for offset, block in self.blocks((0, None), HEAD_BYTES):
            for start, end, cells in self.dialect.records(block):
                if offset + start >= self.body and any(cell.strip() for cell in cells):
                    self.body = offset + end
                    names = [self.decode(offset + start, cell).strip() for cell in cells]
                    return [name or f"Unnamed: {index}" for index, name in enumerate(names)]
        return []

    def whole_records(self, block: bytes, at_end: bool) -> int:
        end = super().whole_records(block, at_end)
        return self.dialect.whole_records(block[:end]) if b'"' in block else end

    def unfinished_record(self, offset: int) -> InputError:
        if not self.dialect.quotes:
            return super().unfinished_record(offset)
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
                table = self._parse(offset, block, list(columns or self.columns))
                yield table.replace_schema_metadata(DECIMAL_COMMA) if self.decimal == "," else table

    def _parse(self, offset: int, block: bytes, columns: list[str]) -> pa.Table:
        try:
            return self._arrow_table(self.dialect.tightened(block), columns, _PARSED_AT_ONCE)
        except pa.ArrowInvalid:
            self.decode(offset, block)
        records = []
        for start, end, cells in self.dialect.records(block):
            if len(cells) == len(self.columns):
                records.append(block[start:end])
            elif any(cell.strip() for cell in cells):
                raise InputError(
                    f"{self.line_at(offset + start)} has {len(cells)} cells, but the file has {len(self.columns)} "
                    f"columns, cut at {quoted(self.dialect.delimiter)}. Fix the line, remove any title above the "
                    "header, or set data.delimiter."
                )
        # Only lines of white space were in the way, or a very long one.
        block = self.dialect.tightened(b"".join(records) + b"\n")
        return self._arrow_table(block, columns, len(block))

    def _arrow_table(self, block: bytes, columns: list[str], at_once: int) -> pa.Table:
        return csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(column_names=self.columns, block_size=at_once, use_threads=False),
            csv.ParseOptions(
                delimiter=self.dialect.delimiter,
                quote_char='"' if self.dialect.quotes else False,
                newlines_in_values=self.dialect.quotes and b'"' in block,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(columns, pa.string()),
                include_columns=columns,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )


def _likeliest_delimiter(head: bytes, options: Reading) -> str:
    """The delimiter that cuts the most lines into as many cells as the first, and then into the most cells."""
    if options.format == "tsv":
        return "\t"

    def fit(delimiter: str) -> tuple[bool, float, int]:
        records = Dialect(delimiter, _uses_quotes(head, delimiter, options)).records(head)
        widths = [len(cells) for _, (_, _, cells) in zip(range(50), records, strict=False)]
        return (widths[0] > 1, widths.count(widths[0]) / len(widths), widths[0]) if widths else (False, 0, 0)

    return max((mark for mark in _DELIMITERS if mark.encode() in head), key=fit, default=",")


def _uses_quotes(head: bytes, delimiter: str, options: Reading) -> bool:
    if options.quotes is not None:
        return options.quotes
    # Many TSV writers never quote, so that a cell may well start with a quotation mark.
    quoting = Dialect(delimiter, quotes=True)
    endings = (head, head + b'"')  # the head may end inside a quoted cell
    return delimiter != "\t" or any(quoting.whole_records(text) == len(text) for text in endings)
