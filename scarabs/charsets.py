"""Which encoding some bytes are in. Detectors always answer; a doubtful guess must be a refusal here."""

import codecs
import re
from collections.abc import Callable

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # starts like UTF-16's mark, so it comes first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
NAMES = {"cp1252": "Windows-1252", "gb18030": "GBK"}
_TRIED = ("cp1252", "gb18030", "cp1250", "cp1251", "cp1254", "cp932", "cp949", "big5", "mac-roman")
_CELL = re.compile(rb'(?<![^,;\t|"\r\n])[^,;\t|"\r\n\x80-\xff]{0,200}+[\x80-\xff][^,;\t|"\r\n]*+')
_SAMPLE_BYTES = 1 << 18
# What other alphabets, and UTF-8, look like in Windows-1252: runs of accents, and signs within words.
_NOT_WESTERN = re.compile(r"[^\0-\x7f]{4}|[ÃÂ][\x80-\xbf]|[a-zÀ-ÿ][£¥¦¨¬¯±¶¸¹¼½¾×÷][a-zÀ-ÿ]|[£¥³¿][a-zà-ÿ]{2}")  # noqa: RUF001


def marked_encoding(start: bytes, given: str | None) -> str | None:
    """By a byte-order mark, the user's word, or the zeros of UTF-16."""
    if found := next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), given):
        return found
    if len(start) >= 4 and not any(start[1:4:2]) and all(start[0:4:2]):
        return "utf-16-le"
    if len(start) >= 4 and not any(start[0:4:2]) and all(start[1:4:2]):
        return "utf-16-be"
    return None


def _decoded(raw: bytes, encoding: str) -> str | None:
    """The last character may be cut short."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(raw)
    except UnicodeError:
        return None


def guessed_encoding(raw: bytes, count_familiar: Callable[[list[str]], int] = lambda texts: 0) -> str | None:
    """UTF-8; or the encoding that gives values which a model knows; or what is plainly Chinese or Western text."""
    text = _decoded(raw, "utf-8")
    if raw.isascii() or (text is not None and (not text.isascii() or len(raw) >= _SAMPLE_BYTES)):
        return "utf-8"
    start = max(re.search(rb"[\x80-\xff]", raw).start() - 200, 0)  # type: ignore[union-attr]
    sample = raw[start : start + _SAMPLE_BYTES]
    readings = {encoding: text for encoding in _TRIED if (text := _decoded(sample, encoding)) is not None}
    cells = list(dict.fromkeys(_CELL.findall(sample)))[:200]
    familiar = {name: count_familiar([cell.decode(name, "replace").strip() for cell in cells]) for name in readings}
    if any(familiar.values()):
        return max(familiar, key=familiar.__getitem__)
    if "gb18030" in readings and _is_chinese(readings["gb18030"]):
        return "gb18030"
    return "cp1252" if "cp1252" in readings and not _NOT_WESTERN.search(readings["cp1252"]) else None


def _is_chinese(text: str) -> bool:
    """Nearly all of it lies among GB 2312's signs and common characters, whose later half Korean would not use."""
    codes = [letter.encode("gb18030") for letter in re.findall(r"[^\0-\x7f]", text)[:5000]]
    common = [code[0] for code in codes if (code[0] <= 0xA3 or 0xB0 <= code[0] <= 0xD7) and min(code) >= 0xA1]
    has_words = bool(re.search(r"[\u4e00-\u9fff]{2}", text))
    return has_words and len(common) >= 0.85 * len(codes) and (max(common) > 0xC8 or len(set(codes)) < 8)


def encoding_of(raw: bytes) -> str | None:
    """The encoding of a whole small file, or `None` if it is no text."""
    return marked_encoding(raw[:4], None) or guessed_encoding(raw)
