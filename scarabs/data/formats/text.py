"""Text files as UTF-8 blocks of whole records, whatever their encoding and compression."""

import codecs
from collections.abc import Generator, Iterator
from contextlib import closing

import pyarrow as pa

from scarabs.data.formats.file import File, compression_of, reading
from scarabs.data.source import Span
from scarabs.errors import InputError
from scarabs.storage import Place

BLOCK_BYTES = 30 << 20  # from 32 MB, glibc maps fresh pages for every block
HEAD_BYTES = 1 << 18
LONGEST_RECORD = 256 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # starts like UTF-16's mark, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def last_line_end(text: bytes) -> int:
    """Where the last whole line ends. A final CR may be half of a CRLF, so it does not count."""
    return text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, len(text) - 1) + 1


def _encoding_of(start: bytes, given: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if given:
        return given
    if len(start) >= 4 and not any(start[1:4:2]) and all(start[0:4:2]):
        return "utf-16-le"
    if len(start) >= 4 and not any(start[0:4:2]) and all(start[1:4:2]):
        return "utf-16-be"
    return "utf-8"


class Text:
    """The bytes of a text file as UTF-8."""

    def __init__(self, place: Place, encoding: str | None) -> None:
        self.place = place
        with reading(place), place.open() as file:
            self.compression = compression_of(file.read(4))
            file.seek(0)
            self.encoding = _encoding_of(self._unpacked(file).read(4), encoding)
        with closing(self.read((0, None), HEAD_BYTES)) as parts:
            self.head, more = next(parts, b""), next(parts, b"")
        self.head_is_all = not more

    @property
    def seekable(self) -> bool:
        return self.compression is None and self.encoding == "utf-8"

    def _unpacked(self, file: pa.NativeFile) -> pa.NativeFile:
        return pa.CompressedInputStream(file, self.compression) if self.compression else file

    def read(self, span: Span, size: int) -> Generator[bytes, None, None]:
        start, end = span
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

    def unfinished_record(self, offset: int) -> InputError:
        return InputError(f"{self.line_at(offset)} is longer than {LONGEST_RECORD >> 20} MB. Check data.format.")

    def blocks(self, span: Span, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Runs of whole records, each with its offset in the UTF-8 text."""
        offset, pending = span[0], b""
        parts = self.text.read(span, size or BLOCK_BYTES)
        part = next(parts, None)
        while part is not None:
            pending, part = pending + part, next(parts, None)
            if offset == 0 and pending.startswith(codecs.BOM_UTF8):
                offset, pending = 3, pending[3:]
            cut = self.whole_records(pending, at_end=part is None)
            if cut:
                yield offset, pending[:cut]
                offset, pending = offset + cut, pending[cut:]
            if len(pending) > (0 if part is None else LONGEST_RECORD):
                raise self.unfinished_record(offset)

    def spans(self) -> list[Span]:
        if not self.text.seekable or self.place.info().size <= BLOCK_BYTES:
            return [(0, None)]
        starts = [0]
        for offset, _ in self.blocks((0, None), min(BLOCK_BYTES, HEAD_BYTES)):
            if offset - starts[-1] >= 0.95 * BLOCK_BYTES:  # so that a piece is read as one block
                starts.append(offset)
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
            raise self.text.wrong_encoding(self.line_at(offset + error.start)) from None
