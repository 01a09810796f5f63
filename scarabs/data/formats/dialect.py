"""The grammar of a delimited file, and how its first lines show it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data.source import folded
from scarabs.job import Reading

_DELIMITERS = ",\t;|\x01"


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


def likeliest_dialect(head: bytes, options: Reading, stated: str | None, names: Sequence[str]) -> Dialect:
    """The delimiter that cuts the most lines into one number of cells, and then into the most cells."""

    def dialect(delimiter: str) -> Dialect:
        return Dialect(delimiter, _uses_quotes(head, delimiter, options))

    def fit(delimiter: str) -> tuple[bool, float, int]:
        widths = [len(cells) for _, _, cells in islice(dialect(delimiter).records(head), 50)]
        usual = usual_width(widths)
        return usual > 1, widths.count(usual) / max(len(widths), 1), usual

    stated = options.delimiter or stated or ("\t" if options.format == "tsv" else None)
    first = re.split(rb"[\r\n]", head.lstrip(), maxsplit=1)[0].decode(errors="replace").strip('" ')
    if not stated and folded(first) in map(folded, names):  # one column, whose text may hold anything
        return dialect(",")
    return dialect(stated or max((mark for mark in _DELIMITERS if mark.encode() in head), key=fit, default=","))


def usual_width(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _uses_quotes(head: bytes, delimiter: str, options: Reading) -> bool:
    if options.quotes is not None:
        return options.quotes
    # Many TSV writers never quote, so that a cell may well start with a quotation mark.
    quoting = Dialect(delimiter, quotes=True)
    endings = (head, head + b'"')  # the head may end inside a quoted cell
    return delimiter != "\t" or any(quoting.whole_records(text) == len(text) for text in endings)
