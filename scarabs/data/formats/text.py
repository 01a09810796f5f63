"""Text files as UTF-8 blocks of whole records, whatever their encoding and compression."""

import codecs
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

import pyarrow as pa

from scarabs.charsets import NAMES, guessed_encoding, marked_encoding
from scarabs.console import warn_once
from scarabs.data.formats.file import File, compression_of, reading
from scarabs.data.known import NOTHING, Known
from scarabs.data.source import Span
from scarabs.errors import InputError, quoted
from scarabs.storage import Place

BLOCK_BYTES = 30 << 20  # from 32 MB, glibc maps fresh pages for every block
HEAD_BYTES = 1 << 18
LONGEST_RECORD = 64 << 20
# In these a text's length in bytes follows from the text, so that a piece can start in the middle of a file.
_STATELESS = re.compile(r"utf-8|utf-\d\d-[lb]e|cp125\d|iso8859-\d+|gbk|gb2312|gb18030|ascii")


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def last_line_end(text: bytes) -> int:
    """Where the last whole line ends. A final CR may be half of a CRLF, so it does not count."""
    return text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, len(text) - 1) + 1


class Text:
    """The bytes of a text file as UTF-8."""

    def __init__(self, place: Place, encoding: str | None, known: Known = NOTHING) -> None:
        self.place, self.starts = place, {0: 0}  # from offsets in the UTF-8 text to those in the file
        with reading(place), place.open() as file:
            self.compression = compression_of(file.read(4))
            file.seek(0)
            raw = self._unpacked(file).read(HEAD_BYTES)
        marked = marked_encoding(raw[:4], encoding)
        self.is_undecided = not marked and raw.isascii()
        self.encoding = marked or self.guess(raw, known) or "utf-8"
        with closing(self.read((0, None), HEAD_BYTES)) as parts:
            self.head, more = next(parts, b""), next(parts, b"")
        self.head_is_all = not more

    def guess(self, raw: bytes, known: Known = NOTHING) -> str | None:
        found = None if b"\0" in raw[:4096] else guessed_encoding(raw, known.count_familiar)
        if found not in (None, "utf-8"):
            word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", raw.decode(found, "replace"))
            warn_once(
                f"Reading {self.place} as {NAMES.get(found, found)}, which gives {quoted(word and word[0])}. If that "
                "is wrong, set data.encoding."
            )
        return found

    @property
    def seekable(self) -> bool:
        return self.compression is None and bool(_STATELESS.fullmatch(self.encoding))

    def _unpacked(self, file: pa.NativeFile) -> pa.NativeFile:
        return pa.CompressedInputStream(file, self.compression) if self.compression else file

    def read(self, span: Span, size: int) -> Generator[bytes, None, None]:
        start, end = span if self.encoding == "utf-8" else (self.starts[span[0]], span[1] and self.starts[span[1]])
        with reading(self.place), self.place.open() as file:
            file.seek(start)
            stream = self._unpacked(file)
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
            "data.encoding=gbk, or save it as UTF-8."
        )


class TextFile(File):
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
            pending = b"".join(gathered)
            if offset == 0 and pending.startswith(codecs.BOM_UTF8):
                offset, pending = 3, pending[3:]
            cut = self.whole_records(pending, at_end=part is None)
            if cut:
                yield offset, pending[:cut]
                offset, pending = offset + cut, pending[cut:]
            if len(pending) > (0 if part is None else LONGEST_RECORD):
                raise self.unfinished_record(offset, b'"' in pending)
            tried = 0 if cut else min(len(pending), LONGEST_RECORD - len(pending))

    def spans(self) -> list[Span]:
        if not self.text.seekable or self.place.info().size <= BLOCK_BYTES:
            return [(0, None)]
        starts, encoding, in_file = [0], self.text.encoding, 0
        for offset, block in self.blocks((0, None), min(BLOCK_BYTES, HEAD_BYTES)):
            if offset - starts[-1] >= 0.95 * BLOCK_BYTES:  # so that a piece is read as one block
                starts.append(offset)
                self.text.starts[offset] = in_file
            if encoding != "utf-8":
                mark = "\ufeff" * (offset == 3 and not in_file and self.text.head.startswith(codecs.BOM_UTF8))
                in_file += len((mark + block.decode()).encode(encoding))
        return list(zip(starts, [*starts[1:], None], strict=True))

    def line_at(self, offset: int) -> str:
        """Name the line at an offset. Reads the file up to there, which only an error pays for."""
        lines, previous = 1, b""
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
            if self.text.is_undecided and (encoding := self.text.guess(block)):
                with suppress(UnicodeError):
                    return block.decode(encoding)
            raise self.text.wrong_encoding(self.line_at(offset + error.start)) from None
