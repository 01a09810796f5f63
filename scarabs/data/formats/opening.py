"""One file, opened in the format that its content shows."""

import re
from dataclasses import replace

from scarabs.core.errors import InputError
from scarabs.core.job import Reading
from scarabs.core.storage import Place
from scarabs.data.formats.columnar import ArrowFile, OrcFile
from scarabs.data.formats.conll import open_conll
from scarabs.data.formats.delimited import DelimitedFile
from scarabs.data.formats.file import File, compression_of, reading, unpacked
from scarabs.data.formats.foreign import refuse_binary_format, refuse_text_format
from scarabs.data.formats.json_lines import JsonFile
from scarabs.data.formats.parquet import ParquetFile
from scarabs.data.formats.plain import PlainFile
from scarabs.data.formats.squad import SquadFile, looks_like_squad
from scarabs.data.formats.text import Text
from scarabs.data.formats.usual_names import TAG_COLUMNS, WORD_COLUMNS
from scarabs.data.formats.workbook import Sheet
from scarabs.data.known import KnownColumns

_START_BYTES = 512
_COMPRESSED = r"(\.(gz|gzip|zstd?|bz2|xz|lz4))?$"
_NAMED_JSON = re.compile(rf"\.(nd)?jsonl?{_COMPRESSED}", re.IGNORECASE)
_NAMED_TABLE = re.compile(rf"\.((nd)?jsonl?|csv|tsv){_COMPRESSED}", re.IGNORECASE)
_NAMED_WORKBOOK = re.compile(r"\.(xls[xmb]?|ods)$", re.IGNORECASE)


def open_file(
    place: Place, options: Reading, takes_text: bool, exact_objects: bool, known: KnownColumns
) -> File | None:
    """`None` if it has no rows."""
    with reading(place), place.open() as file:
        start = inner_start = file.read(_START_BYTES)
        if compression := compression_of(start):
            file.seek(0)
            inner_start = unpacked(file, compression).read(_START_BYTES)
    if not start:
        return None
    source = _open_binary(place, start, options, known) if options.format in ("auto", "parquet") else None
    if source is None:
        refuse_binary_format(place, inner_start)
        if options.format == "parquet" or (options.format == "auto" and place.name.lower().endswith(".parquet")):
            source = ParquetFile(place)  # for its message
        elif options.format == "text" or (takes_text and not _NAMED_TABLE.search(place.name)):
            source = _open_document(Text(place, options.encoding), options)
        else:
            source = _open_table(Text(place, options.encoding), options, exact_objects, known)
    return None if source.is_empty() else source


def _open_binary(place: Place, start: bytes, options: Reading, known: KnownColumns) -> File | None:
    if start.startswith(b"PAR1"):
        return ParquetFile(place)
    if options.format == "parquet":
        return None
    if start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return ArrowFile(place, is_stream=not start.startswith(b"ARROW1"))
    if start.startswith(b"ORC") and (place.name.lower().endswith(".orc") or b"\0" in start):
        return OrcFile(place)
    is_office_file = start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
    if is_office_file and (_NAMED_WORKBOOK.search(place.name) or _holds_sheets(place, start)):
        return Sheet(place, options, known)
    return None


def _holds_sheets(place: Place, start: bytes) -> bool:
    """A zip archive lists its files at its end."""
    with reading(place), place.open() as file:
        file.seek(max(file.size() - (1 << 16), 0))
        return b"opendocument.spreadsheet" in start or b"xl/workbook." in file.read()


def _open_document(text: Text, options: Reading) -> File:
    if b"\0" in (text.head if options.format == "auto" else text.head.partition(b"\n")[0]):
        raise InputError(
            f"{text.place} is not text: it holds zero bytes. Remove them, or name only the text files, as in "
            "'books/*.txt'."
        )
    return PlainFile(text)


def _open_table(text: Text, options: Reading, exact_objects: bool, known: KnownColumns) -> File:
    if b"\0" in text.head.partition(b"\n")[0] or text.head[:_START_BYTES].count(b"\0") > 3:
        raise InputError(
            f"{text.place} is not text, nor in a format that scarabs reads. Give Parquet, CSV or JSON Lines."
        )
    looks_json = _NAMED_JSON.search(text.place.name) or re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', text.head)
    if options.format in ("json", "jsonl") or (options.format == "auto" and looks_json):
        if exact_objects and _has_role("question", options, known) and looks_like_squad(text.head):
            return SquadFile(text)
        return JsonFile(text, objects_as_text=exact_objects)
    if exact_objects and _has_role("tokens", options, known):
        if conll := open_conll(text, options, known):
            return conll
        # Or a row with the word "text" would seem a better header than the first line.
        known = replace(known, names=[*known.names, *sorted(WORD_COLUMNS | TAG_COLUMNS)])
    if not options.delimiter:
        refuse_text_format(text.place, text.head)
    return DelimitedFile(text, options, known)


def _has_role(role: str, options: Reading, known: KnownColumns) -> bool:
    """Whether the task reads such a column, under that name or under one that a job's `data.columns` gives."""
    return role in known.names or role in getattr(options, "columns", ())
