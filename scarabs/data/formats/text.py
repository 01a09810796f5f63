"""Text files as UTF-8 blocks of whole records, whatever their encoding and compression."""

import codecs
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

import pyarrow as pa

from scarabs.core.charsets import encoding_of
from scarabs.core.console import warn_once
from scarabs.core.errors import InputError, not_shared, quoted
from scarabs.core.storage import Place
from scarabs.data.formats.file import File, compression_of, reading, unpacked
from scarabs.data.source import Span

BLOCK_BYTES = 30 << 20  # from 32 MB, glibc maps fresh pages for every block
HEAD_BYTES = 1 << 18
LONGEST_RECORD = 64 << 20
# In these a text's length in bytes follows from the text, so that a piece can start in the middle of a file.
_STATELESS = re.compile(r"utf-8|utf-\d\d-[lb]e|cp125\d|iso8859-\d+|gbk|gb2312|gb18030|ascii|cp9(32|49|50)|big5")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # starts like UTF-16's mark, so it comes first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CELL_ENDS = bytes.maketrans(b',;"\t\r\x01', b"\n" * 6)  # no code page uses these within a character
_EXAMINED_BYTES = 2 << 20
_USUAL_COMPRESSION = 4
_COPY_COMPRESSION = "lz4"  # one core writes the copy of a file, so this must not be what it waits for


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def last_line_end(text: bytes) -> int:
    """Where the last whole line ends. A final CR may be half of a CRLF, so it does not count."""
    return text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, len(text) - 1) + 1


class Text:
    """The bytes of a text file as UTF-8."""

    copy: Place | None = None  # a folder with the text from each of `starts` on, which is read in the file's place

    def __init__(self, place: Place, encoding: str | None) -> None:
        self.place, self.starts = place, {0: 0}  # from offsets in the UTF-8 text to those in the file
        with reading(place), self.open() as file:
            self.compression = compression_of(file.read(16))
            file.seek(0)
            raw = unpacked(file, self.compression).read(HEAD_BYTES)
        # A byte-order mark says more than `data.encoding`, which has to serve a whole folder.
        stated = next((name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), encoding)
        self.is_stated = bool(stated)
        if stated:
            self.encoding = stated
        elif b"\0" in raw:  # UTF-16 or UTF-32, if it is text at all
            found = encoding_of(raw)
            self.encoding = found if found and found.startswith("utf-") else "utf-8"
        else:
            self.encoding = "utf-8" if _is_utf8(raw) else self.code_page or "utf-8"
        with closing(self.read((0, None), HEAD_BYTES)) as parts:
            self.head, more = next(parts, b""), next(parts, b"")
        self.head_is_all = not more

    def __getstate__(self) -> dict[str, Any]:
        """Sources travel to every task, and the heads of small files are all of the data. Reading needs only a mark."""
        return self.__dict__ | {"head": self.head[: len(codecs.BOM_UTF8)], "head_is_all": False}

    def open(self) -> pa.NativeFile:
        return self.place.open()

    @cached_property
    def code_page(self) -> str | None:
        """The encoding of a file that is not UTF-8. Every piece of it gets the same answer."""
        sample = self._cells_beyond_ascii()
        as_utf8 = sample.decode(errors="replace")
        damaged = as_utf8.count("\ufffd")
        if len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) >= 2 * damaged:
            return None  # UTF-8 with a few bad bytes: a code page would garble all the rest
        if found := encoding_of(sample):
            word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", sample.decode(found, "replace"))
            warn_once(
                f"Reading {self.place} as {found}, which gives {quoted(word and word[0])}. If that is wrong, set "
                "data.encoding."
            )
        return found

    def _cells_beyond_ascii(self) -> bytes:
        """Only these show an encoding, and the first of them may lie far into the file."""
        cells, rest, examined = dict[bytes, None](), b"", 0
        with reading(self.place), self.open() as file:
            stream = unpacked(file, self.compression)
            while examined < _EXAMINED_BYTES and (part := stream.read(HEAD_BYTES)):
                whole, _, rest = (rest[-HEAD_BYTES:] + part).translate(_CELL_ENDS).rpartition(b"\n")
                if not whole.isascii():
                    cells |= dict.fromkeys(cell for cell in whole.split(b"\n") if not cell.isascii())
                    examined += len(whole)
        return b"\n".join([*cells, rest])

    @property
    def seekable(self) -> bool:
        return self.compression is None and bool(_STATELESS.fullmatch(self.encoding))

    def read(self, span: Span, size: int) -> Generator[bytes, None, None]:
        return self._read_copy(self.copy, span, size) if self.copy else self._read_file(span, size)

    def _read_copy(self, folder: Place, span: Span, size: int) -> Generator[bytes, None, None]:
        for start in self.starts:
            if start >= span[0] and (span[1] is None or start < span[1]):
                if not (folder / str(start)).exists():
                    raise not_shared(folder, "A node that joined the cluster")
                with (folder / str(start)).open() as file:
                    stream = unpacked(file, _COPY_COMPRESSION)
                    while part := stream.read(size):
                        yield part

    def _read_file(self, span: Span, size: int) -> Generator[bytes, None, None]:
        start, end = span if self.encoding == "utf-8" else (self.starts[span[0]], span[1] and self.starts[span[1]])
        with reading(self.place), self.open() as file:
            file.seek(start)
            stream = unpacked(file, self.compression)
            decoder = None if self.encoding == "utf-8" else codecs.getincrementaldecoder(self.encoding)()
            if self.compression is None:
                end = file.size() if end is None else end
            try:
                while raw := stream.read(size if end is None else min(size, end - start)):
                    start += len(raw)
                    yield decoder.decode(raw).encode() if decoder else raw
                if decoder:
                    decoder.decode(b"", final=True)
            except UnicodeError:
                raise self.wrong_encoding(str(self.place)) from None

    def wrong_encoding(self, where: str) -> InputError:
        return InputError(
            f"{where} is not {self.encoding.upper()} text. Name its encoding, such as data.encoding=cp1252 or "
            "data.encoding=gbk, or save all of it as UTF-8."
        )


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)  # the last character may be cut short
    except UnicodeError:
        return False
    return True


def _ends_a_piece(offset: int, start: int) -> bool:
    return offset - start >= 0.95 * BLOCK_BYTES  # so that a piece is read as one block


class TextFile(File):
    is_divisible = True  # whether a run of whole records can be read alone
    is_cut = False  # whether `text.starts` is known

    def __init__(self, text: Text) -> None:
        super().__init__(text.place)
        self.text = text

    def whole_records(self, block: bytes, at_end: bool) -> int:
        """How many bytes at the start of `block` are whole records."""
        return len(block) if at_end else last_line_end(block)

    def unfinished_record(self, offset: int, has_quotes: bool) -> InputError:
        return InputError(f"{self.line_at(offset)} is longer than {LONGEST_RECORD >> 20} MB. Check data.format.")

    def blocks(self, span: Span, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Runs of whole records, each with its offset in the UTF-8 text."""
        offset, pending, tried = span[0], b"", 0
        parts = self.text.read(span, size or BLOCK_BYTES)
        part = next(parts, None)
        while part is not None:
            gathered, part = [pending, part], next(parts, None)
            for _ in range(tried // len(gathered[1] or b" ")):  # doubling keeps a long record's time linear
                if part is not None:
                    gathered, part = [*gathered, part], next(parts, None)
            pending = b"".join(filter(None, gathered))  # a single part is not copied
            if offset == 0 and pending.startswith(codecs.BOM_UTF8):
                offset, pending = 3, pending[3:]
            cut = self.whole_records(pending, at_end=part is None)
            if cut:
                yield offset, pending[:cut]
                offset, pending = offset + cut, pending[cut:]
            if len(pending) > (0 if part is None else LONGEST_RECORD):
                raise self.unfinished_record(offset, b'"' in pending)
            tried = 0 if cut else min(len(pending), LONGEST_RECORD - len(pending))

    def text_bytes(self) -> int:
        """A guess, if it is compressed."""
        return self.size() * (_USUAL_COMPRESSION if self.text.compression else 1)

    def most_rows(self) -> float:
        shortest_row = len(self.header if self.is_delimited else "{}\n")
        return (super().most_rows() if self.text.compression else self.size()) / max(shortest_row, 1)

    def spans(self) -> list[Span]:
        if not self.is_cut:
            if not (self.is_divisible and self.text.seekable) or self.place.info().size <= BLOCK_BYTES:
                return [(0, None)]
            self.text.starts = self.find_starts()
        starts = list(self.text.starts)
        return list(zip(starts, [*starts[1:], None], strict=True))

    def find_starts(self) -> dict[int, int]:
        """Where pieces start, in the UTF-8 text and in the file."""
        starts, last, encoding, in_file = {0: 0}, 0, self.text.encoding, 0
        for offset, block in self.blocks((0, None), min(BLOCK_BYTES, HEAD_BYTES)):
            if _ends_a_piece(offset, last):
                starts[offset], last = in_file, offset
            if encoding != "utf-8":
                follows_mark = offset == 3 and not in_file and self.text.head.startswith(codecs.BOM_UTF8)
                mark = "\ufeff" if follows_mark else ""
                in_file += len((mark + block.decode()).encode(encoding))
        return starts

    def unpack(self, folder: Place) -> dict[int, int]:
        """Copy the text into a file for each piece, and give the `starts`. No parsing holds this up."""
        starts, blocks = [0], list[bytes]()

        def write_piece() -> None:
            with (folder / str(starts[-1])).writing() as stream:
                stream.write(pa.compress(b"".join(blocks), _COPY_COMPRESSION))
            blocks.clear()

        for offset, block in self.blocks((0, None), min(BLOCK_BYTES, HEAD_BYTES)):
            if _ends_a_piece(offset, starts[-1]):
                write_piece()
                starts.append(offset)
            elif offset and not blocks:  # `blocks` has passed over the mark, and offsets count it
                blocks.append(codecs.BOM_UTF8)
            blocks.append(block)
        write_piece()
        return dict.fromkeys(starts, 0)

    def line_at(self, offset: int, lines_below: int = 0) -> str:
        """Name the line at an offset. Reads the file up to there, which only an error pays for."""
        lines, previous = 1 + lines_below, b""
        for part in self.text.read((0, None), BLOCK_BYTES):
            if offset <= 0:
                break
            lines += count_lines(previous + part[:offset]) - count_lines(previous)
            offset, previous = offset - len(part), part[-1:]
        return f"{self.name}, line {lines}"

    def decode(self, offset: int, block: bytes) -> str:
        try:
            return block.decode()
        except UnicodeDecodeError as error:
            # A file may be plain ASCII for a long way before its first accent.
            if not self.text.is_stated and (encoding := self.text.code_page):
                with suppress(UnicodeError):
                    return block.decode(encoding)
            raise self.text.wrong_encoding(self.line_at(offset + error.start)) from None
