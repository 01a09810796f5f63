"""The grammar of a delimited file: where its records and cells end, and which of its quotes are text.

Arrow forgives a stray quote by merging rows, so it only gets text whose quoting was checked or rewritten here.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data.formats.shape import Shape

WHITESPACE = "whitespace"
_UNIT_SEPARATOR = "\x1f"  # stands in for a longer delimiter, since Arrow takes only one byte
# A group that repeats possessively is always atomic, as in (?>...)*+. Before 3.11.5, Python mismatches (?:...)*+.
_LINE_END = r"(?:\r\n|\r|\n)"
_LINE = re.compile(rb"([^\r\n]+)(\r\n|\r|\n|\Z)")
# How many lines between two quotes must look like rows before they are taken as rows, and how many settle it.
_CONVINCING_LINES, _LINES_EXAMINED = 5, 50
_COLUMNS_MATCHED = 12


class Record(NamedTuple):
    start: int
    end: int
    cells: list[bytes]
    has_stray_quote: bool = False


class _Quoting:
    """One way to write a quoted cell."""

    def __init__(self, inside: str, escape: str, bare: str, stop: str, pad: str, last_line: str = r"\Z") -> None:
        closing = rf'"{pad}(?={stop}|[\r\n]|\Z)'
        cell = f'(?>{pad}"{inside}{closing}|{bare})'
        self.record = re.compile(f"{cell}(?>{stop}{cell})*+(?:{_LINE_END}|{last_line})".encode())
        self.unclosed = re.compile(rf'(?>{cell}{stop})*+{pad}"{inside}\Z'.encode())
        self._cell = re.compile(f'(?:{pad}"({inside}){closing}|({bare})){stop}'.encode())
        self._escape = re.compile(escape.encode())

    def cells(self, line: bytes) -> list[bytes]:
        """`line` ends with a delimiter."""
        return [self._escape.sub(rb"\1", inside) if inside else bare for inside, bare in self._cell.findall(line)]


class Dialect:
    def __init__(
        self, delimiter: str, quotes: bool | None, shape: Shape | None = None, shows_quoting: bool = False
    ) -> None:
        """With `quotes=None` a quote encloses a cell, unless the `shape` of the rows shows that it cannot.

        `shows_quoting` is for a file with cells that only make sense as quoted ones.
        """
        self.delimiter, self.quotes, self.shape, self.shows_quoting = delimiter, quotes, shape, shows_quoting
        self.for_arrow = delimiter if len(delimiter) == 1 else _UNIT_SEPARATOR
        self.mark = b" " if delimiter == WHITESPACE else delimiter.encode()
        stop = "".join(f"\\x{byte:02x}" for byte in self.mark)
        if delimiter == WHITESPACE:
            stop, text = r"[ \t]++", r"[^ \t\r\n]*+"
        else:
            text = rf"[^{stop}\r\n]*+" if len(delimiter) == 1 else rf"(?>(?!{stop})[^\r\n])*+"
        pad = "" if self.mark.startswith(b" ") else " *+"
        unquoted = f'(?!{pad}"){text}'
        literal = _Quoting("(?!)", '"(")', text, stop, pad)
        standard = _Quoting('(?>[^"]++|"")*+', '"(")', unquoted, stop, pad)
        backslashes = _Quoting(r'(?>[^"\\]++|\\(?s:.))*+', r'\\(["\\])', unquoted, stop, pad)
        # A file that quotes its cells and ends inside one was cut short.
        last_line = "(?!)" if shows_quoting else r"\Z"
        cell_by_cell = _Quoting(r'(?>[^"\r\n]++|"")*+', '"(")', text, stop, pad, last_line)
        unescaped = _Quoting(r"[^\r\n]*?", '"(")', unquoted, stop, pad)  # as in "a 12" pizza"
        self._by_line = [unescaped, cell_by_cell] if shows_quoting else [cell_by_cell, unescaped]
        if delimiter == "\t" and not shows_quoting:
            self._by_line.append(literal)
        self._across_lines = [literal] if quotes is False else [standard] if quotes else [standard, backslashes]
        self._by_line = self._by_line if quotes is None else []
        self._set_plain_patterns(stop)

    def _set_plain_patterns(self, stop: str) -> None:
        """What needs no closer look: a whole block, which RE2 decides far faster than `re`, or a run of records."""
        self._standard_block = self._doubtful_block = None
        if len(self.delimiter) > 1:
            self._plain_records = re.compile(rf'(?>[^"\r\n]*+{_LINE_END})*+'.encode())
            return
        unquoted = rf'[^" {stop}\r\n][^{stop}\r\n]*'
        unquoted = f"{unquoted}|" if self.delimiter == " " else f" *{unquoted}| *"
        cells = f'(?:(?:"(?:[^"]|"")*"|{unquoted})[{stop}\\r\\n])*'
        self._standard_block = rf'\A{cells}(?:"(?:[^"]|"")*"|{unquoted})\z'
        doubtful = self._doubtful_cell(stop)
        self._doubtful_block = doubtful and rf'\A{cells}"{doubtful}'
        cell = f'(?:"(?!{doubtful or "(?!)"})(?>[^"]++|"")*+"|{unquoted})'
        self._plain_records = re.compile(f"(?>{cell}(?:{stop}{cell})*{_LINE_END})*+".encode())

    def _doubtful_cell(self, stop: str) -> str | None:
        """How a quoted cell starts if it may be rows between two stray quotes."""
        shape, first_line = self.shape, r'(?:[^"\r\n]|"")*[\r\n]+'
        if self.quotes is not None or (shape and shape.width < 2):
            return None
        if not (shape and self.shows_quoting):
            return first_line
        # Such a file may have a million cells of several lines. The next two lines rule out nearly all of them.
        letter, cells = rf'[^"{stop}\r\n]', []
        for place in range(min(shape.width, _COLUMNS_MATCHED)):
            word = rf'[^" {stop}\r\n]{"+" if place in shape.always_filled else "*"}'
            cells.append(rf"(?:{letter}*\d{letter}*|{word})" if place in shape.typed else f"{letter}*")
        rest = r'[^"\r\n]*' if shape.width > _COLUMNS_MATCHED else ""
        return rf"{first_line}(?:{stop.join(cells)}{rest}[\r\n]+){{2}}"

    def _is_plain(self, block: bytes) -> bool:
        if self.quotes is False or b'"' not in block:
            return True

        def matches(pattern: str | None) -> bool:
            return bool(pattern) and pc.match_substring_regex(pa.array([block], pa.large_binary()), pattern)[0].as_py()

        return matches(self._standard_block) and not matches(self._doubtful_block)

    def whole_records(self, block: bytes, at_end: bool) -> int:
        if self._is_plain(block):
            return len(block)
        return max((end for _, end, _ in self._stretches(block, at_end)), default=0)

    def _stretches(self, block: bytes, at_end: bool) -> Iterator[tuple[int, int, Record | None]]:
        """Runs of plain records, and between them each record that needs a closer look."""
        start = 0
        while start < len(block):
            end = self._plain_records.match(block, start).end()  # type: ignore[union-attr]
            if end > start:
                yield start, end, None
            if end == len(block) or not (record := self.record_at(block, end, at_end)):
                return
            yield end, record.end, record
            start = record.end

    def records(self, block: bytes, at_end: bool = True) -> Iterator[Record]:
        """Each record that is not an empty line. Slow: for headers and errors."""
        start = 0
        while line := _LINE.search(block, start):
            if b'"' not in line[1] and self.delimiter != WHITESPACE:
                record: Record | None = Record(line.start(), line.end(), line[1].split(self.mark))
            else:
                record = self.record_at(block, line.start(), at_end)
            if not record:
                return
            if len(record.cells) > 1 or line[1].strip():
                yield record
            start = record.end

    def record_at(self, block: bytes, start: int, at_end: bool = True) -> Record | None:
        """By the first quoting that gives a row. `None` if no quoting does, or if what follows the block decides."""
        misfit = None
        for quoting in self._across_lines:
            if match := quoting.record.match(block, start):
                if self._are_rows(block, start, match.end()):
                    break
                record = Record(start, match.end(), self._cells(quoting, match[0]))
                if not self.shape or len(record.cells) == self.shape.width:
                    return record
                misfit = misfit or record
            elif not at_end and quoting.unclosed.match(block, start):
                if not self._are_rows(block, start, len(block), _LINES_EXAMINED):
                    return None
                break
        record_on_line = self._record_on_line(block, start)
        if record_on_line and self.shape and len(record_on_line.cells) == self.shape.width:
            return record_on_line
        return misfit or record_on_line

    def _record_on_line(self, block: bytes, start: int) -> Record | None:
        misfit = None
        for quoting in self._by_line:
            if match := quoting.record.match(block, start):
                record = Record(start, match.end(), self._cells(quoting, match[0]), has_stray_quote=True)
                if not self.shape or len(record.cells) == self.shape.width:
                    return record
                misfit = misfit or record
        return misfit

    def _cells(self, quoting: _Quoting, line: bytes) -> list[bytes]:
        line = line.strip() if self.delimiter == WHITESPACE else line.rstrip(b"\r\n")
        return quoting.cells(line + self.mark)

    def lines_as_rows(self, block: bytes, start: int, end: int) -> list[list[str]]:
        """The cells of the first lines of a stretch, if nearly all are as wide as a row and end as rows do."""
        if not self.shape or self.shape.width < 2 or not self._by_line:
            return []
        lines = list(islice(_LINE.finditer(block, start, end), _LINES_EXAMINED))
        # Spreadsheets end a row with CRLF, and a line within a cell with LF.
        if len(lines) < 2 or len({line[2] for line in lines if line[2]}) > 1:
            return []
        rows, misfits = list[list[str]](), 0
        for line in lines:
            record = self._record_on_line(line[1] + b"\n", 0)
            if record and len(record.cells) == self.shape.width:
                rows.append([cell.decode(errors="replace") for cell in record.cells])
            elif not rows:
                return []
            elif line[1].strip() and not line[1].startswith(b"#"):
                misfits += 1
        return rows if len(rows) > max(4 * misfits, 1) else []

    def _are_rows(self, block: bytes, start: int, end: int, least_lines: int = 0) -> bool:
        """Whether the lines after an opening quote are rows of their own, and not the text of one cell."""
        if not self.shape or not (rows := self.lines_as_rows(block, start, end)):
            return False
        if len(list(islice(_LINE.finditer(block, start, end), least_lines))) < least_lines:
            return False
        agrees = self.shape.agrees_with(rows)
        is_convincing = len(rows) >= _CONVINCING_LINES
        if self.shows_quoting or agrees is not None:
            return bool(agrees) and (is_convincing or not self.shows_quoting)
        # No column can tell. Prose has a space after its commas, but it hardly ever holds a tab.
        cells = [cell for row in rows for cell in row[1:]]
        if self.delimiter == "\t":
            is_token = '"' in rows[0]
            return is_convincing or is_token or all(len(cell.strip(' "')) > 1 for cell in cells)
        return is_convincing and 2 * sum(cell.startswith(" ") for cell in cells) < len(cells)

    def standardised(self, block: bytes, check_each: bool = False) -> tuple[bytes, Record | None]:
        """The block as Arrow reads it rightly, and its first record with a stray quote."""
        if check_each:
            records = list(self.records(block))
            return b"".join(map(self._written, records)), next((one for one in records if one.has_stray_quote), None)
        if self._is_plain(block):
            return self._with_one_byte_delimiter(block), None
        parts, stray = [], None
        for start, end, record in self._stretches(block, at_end=True):
            parts.append(self._written(record) if record else self._with_one_byte_delimiter(block[start:end]))
            if record and record.has_stray_quote:
                stray = stray or record
        return b"".join(parts), stray

    def _written(self, record: Record) -> bytes:
        cells = record.cells
        if self.quotes is not False:
            cells = [b'"' + cell.replace(b'"', b'""') + b'"' for cell in cells]
        return self.for_arrow.encode().join(cells) + b"\n"

    def _with_one_byte_delimiter(self, lines: bytes) -> bytes:
        if self.delimiter == WHITESPACE:
            return b"".join(self.for_arrow.encode().join(line.split()) + b"\n" for line in lines.splitlines())
        return lines.replace(self.mark, self.for_arrow.encode()) if len(self.mark) > 1 else lines
