"""From what a user names (files, folders, globs, tables) to opened sources."""

import fnmatch
import os
import re
from collections.abc import Sequence
from typing import Any, Literal
from urllib.parse import unquote

from scarabs.console import warn
from scarabs.data.formats.delimited import DelimitedFile
from scarabs.data.formats.file import reading
from scarabs.data.formats.image_files import image_files
from scarabs.data.formats.json_lines import JsonFile
from scarabs.data.formats.memory import open_memory
from scarabs.data.formats.parquet import ParquetFile
from scarabs.data.formats.plain import PlainFile
from scarabs.data.formats.text import Text
from scarabs.data.known import NOTHING, Known
from scarabs.data.source import Piece, Source
from scarabs.errors import InputError, listed, nearest, quoted, suggestion
from scarabs.job import Reading
from scarabs.storage import Place

# Records hold nested objects, which are kept exactly. So do documents, where a file of no stated format is plain text
# unless it is Parquet or is named as a table. Images are files of their own, or lie in a table.
Reads = Literal["tables", "records", "documents", "images"]
# Markers, checksums, hidden files, notes and spreadsheets' lock files that lie beside data.
_NOT_DATA = re.compile(r"(^|/)([._]|~\$|(readme|licen[cs]e)(\.txt|\.rst)?$)|\.(md|crc|md5|sha256)$", re.IGNORECASE)
# Among documents, Markdown is data.
_NOT_TEXT = re.compile(r"(^|/)([._]|~\$|(readme|licen[cs]e)(\.txt|\.rst|\.md)?$)|\.(crc|md5|sha256)$", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX(/|$))")  # cameras start their files' names with an underscore
_NAMED_TABLE = re.compile(r"\.((nd)?jsonl?|csv|tsv)(\.gz|\.gzip|\.zstd?)?$", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?\[]")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"ARROW1": "an Arrow file",
    b"\xfd7zXZ": "an xz archive",
    b"BZh9": "a bzip2 archive",
    b"version https://git-lfs": "a Git LFS pointer",
}


def open_sources(
    given: Any, key: str, options: Reading, reads: Reads = "tables", known: Known = NOTHING
) -> list[Source]:
    """Open everything under one job key. Each source that comes back has rows."""
    sources = _open(given, key, options, reads, known)
    marks = {mark for source in sources if isinstance(source, DelimitedFile) for mark in source.numbers.marks}
    for source in sources:
        source.adopt([*known.names, *sources[0].columns] if source is not sources[0] else known.names)
        source.day_first = options.day_first
        if isinstance(source, DelimitedFile) and options.decimal:
            source.decimal = options.decimal
        elif isinstance(source, DelimitedFile):
            source.settle_decimal(marks, known.decimal)
    return sources


def _open(given: Any, key: str, options: Reading, reads: Reads, known: Known) -> list[Source]:
    is_paths = isinstance(given, list | tuple) and all(isinstance(item, str | os.PathLike) for item in given)
    if isinstance(given, str | os.PathLike):
        given, is_paths = [given], True
    if not is_paths:
        source = open_memory(given, key)
        if source.is_empty():
            raise InputError(f"{source.name} is empty: it has no rows.")
        return [source]
    if not given or "" in given:
        raise InputError(f"{key} is empty. Name at least one file.")
    sources = []
    for entry, path in enumerate(given):
        for source in _open_path(os.fspath(path), key, options, reads, known):
            source.entry = entry
            sources.append(source)
    return sources


def _open_path(path: str, key: str, options: Reading, reads: Reads, known: Known) -> list[Source]:
    takes_text = options.format == "text" or (options.format == "auto" and reads == "documents")
    with reading(path):
        if reads == "images" and (images := image_files(path, _find_files(path, key, _HIDDEN))):
            return [images]
        places = _find_files(path, key, _NOT_TEXT if takes_text else _NOT_DATA)
    opened = [(place, _open_file(place, options, takes_text, reads != "tables", known)) for place in places]
    sources = [source for _, source in opened if source]
    if not sources:
        raise InputError(f"{path} is empty: it has no rows. Point {key} at a file with data.")
    for place, source in opened if options.partitions is not False else ():
        if source:
            _note_partitions(source, place, Place.of(path))
    # Spark and Hive leave empty parts behind as a matter of course.
    if empty := [place.name for place, source in opened if not (source or re.match(r"part-|\d+_\d", place.name))]:
        warn(f"Skipping files without rows in {path}: {listed(empty, 3)}.")
    doubtful = [source.name for source in sources if isinstance(source, PlainFile) and source.looks_like_json_lines]
    if doubtful and options.format == "auto":
        warn(f"Reading {listed(doubtful, 3)} as plain text. For JSON Lines, set data.format=jsonl.")
    return sources


def _note_partitions(source: Source, file: Place, named: Place) -> None:
    """As for Spark, a folder such as `day=3` gives a column if it lies below the path that was named."""
    folders, given = file.parent.path.split("/"), named.path.split("/")
    for depth, folder in enumerate(folders):
        if (found := re.fullmatch(r"([^\W\d][\w%.-]*)=(.*)", folder)) and unquote(found[1]) not in source.header:
            cell = {unquote(found[1]): None if found[2] in ("", "__HIVE_DEFAULT_PARTITION__") else unquote(found[2])}
            if depth >= len(given):
                source.partitions = {**source.partitions, **cell}
            else:
                source.outer_partitions = {**source.outer_partitions, **cell}


def _find_files(path: str, key: str, skipped: re.Pattern[str]) -> list[Place]:
    place = Place.of(path)
    matches = [place] if place.exists() else _glob(place, skipped) if _WILDCARD.search(place.path) else []
    if not matches:
        siblings = [sibling.name for sibling in place.parent.children()] if place.parent.is_folder() else []
        close = nearest(place.name, siblings)
        fix = f"Did you mean {place.parent / close}?" if close else "Check the path."
        problem = "matches no file" if "*" in path else "does not exist"
        raise InputError(f"{key}: {path} {problem}. {fix}")
    files = []
    for match in matches:
        files += _files_below(match, skipped) if match.is_folder() else [match]
    if not files:
        kinds = "text, Parquet" if skipped is _NOT_TEXT else "Parquet"
        raise InputError(f"{key}: {path} holds no data files. Point it at {kinds}, CSV or JSON Lines files.")
    return list({file.path: file for file in files}.values())


def _files_below(folder: Place, skipped: re.Pattern[str]) -> list[Place]:
    names = list(folder.sizes())
    runs = tuple(name.removesuffix("run.json") for name in names if name.endswith("/run.json"))
    runs = tuple(run for run in runs if f"{run}job.yaml" in names)  # an output_dir among the data
    return [folder / name for name in names if not (skipped.search(name) or name.startswith(runs))]


def _glob(pattern: Place, skipped: re.Pattern[str]) -> list[Place]:
    # Checked a level at a time, so that a folder with brackets in its own name is not taken for a pattern.
    parent = pattern.parent
    parents = [parent] if parent.is_folder() or not _WILDCARD.search(parent.path) else _glob(parent, skipped)
    found = []
    for folder in filter(Place.is_folder, parents):
        if pattern.name == "**":
            found += _folders_below(folder)
        else:
            exact = [child for child in folder.children() if child.name == pattern.name]
            children = (child for child in folder.children() if not skipped.search(child.name))
            found += exact or [child for child in children if fnmatch.fnmatchcase(child.name, pattern.name)]
    return found


def _folders_below(folder: Place) -> list[Place]:
    inner = (child for child in folder.children() if child.is_folder() and not _NOT_DATA.search(child.name))
    return [folder, *(below for child in inner for below in _folders_below(child))]


def _open_file(place: Place, options: Reading, takes_text: bool, exact_objects: bool, known: Known) -> Source | None:
    """The file in the format that its content shows, or `None` if it has no rows."""
    with reading(place), place.open() as file:
        start = file.read(32)
    if not start:
        return None
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{place} is {what}. Save its rows as Parquet, CSV or JSON Lines.")
    source: Source
    looks_parquet = start.startswith(b"PAR1") or place.name.lower().endswith(".parquet")
    if options.format == "parquet" or (options.format == "auto" and looks_parquet):
        source = ParquetFile(place)
    else:
        text = Text(place, options.encoding, known)
        if options.format == "text" or (takes_text and not _NAMED_TABLE.search(place.name)):
            if b"\0" in (text.head if options.format == "auto" else text.head.partition(b"\n")[0]):
                raise InputError(
                    f"{place} is not text: it holds zero bytes. Remove them, or name only the text files, as in "
                    "'books/*.txt'."
                )
            source = PlainFile(text)
            return None if source.is_empty() else source
        if text.head.startswith(b"PAR1") or b"\0" in text.head.partition(b"\n")[0]:
            raise InputError(f"{place} is not text. Give Parquet (not zipped as a whole), CSV or JSON Lines.")
        named_json = re.search(r"\.(nd)?jsonl?(\.gz|\.zst)?$", place.name.lower())
        looks_json = named_json or re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', text.head)
        is_json = options.format in ("json", "jsonl") or (options.format == "auto" and looks_json)
        source = JsonFile(text, objects_as_text=exact_objects) if is_json else DelimitedFile(text, options, known)
    return None if source.is_empty() else source


def require_columns(sources: Sequence[Source], columns: Sequence[str], reason: str) -> None:
    for source in sources:
        source.adopt(columns)
        if absent := source.lacks(columns):
            others = f" (nor {listed(absent[1:], 5)})" if absent[1:] else ""
            spare = [name for name in source.columns if name not in columns]
            close = nearest(absent[0], spare)
            hint = suggestion(absent[0], spare) if close else f"It has {listed(source.columns)}."
            hint += source.missing_column_hint if not close and len(absent) == len(columns) else ""
            raise InputError(f"{source.name} has no column {quoted(absent[0])}{others}, {reason}. {hint}")


def common_columns(sources: Sequence[Source], ignored: Sequence[str]) -> list[str]:
    """The columns of files that must agree."""
    first_seen: dict[str, Source] = {}
    for source in sources:
        for name in source.columns:
            if name not in ignored:
                first_seen.setdefault(name, source)
    for source in sources:
        if absent := source.lacks(list(first_seen)):
            raise InputError(
                f"The files' columns disagree: {source.name} has no column {listed(absent)}, but "
                f"{first_seen[absent[0]].name} has. Give them the same columns, or list the odd ones in data.ignore."
            )
    return list(first_seen)


def cut_into_pieces(sources: Sequence[Source]) -> list[Piece]:
    # Finding where to cut a text file means reading it, which many files make needless.
    if len(sources) >= 256:
        return [Piece(source) for source in sources]
    return [Piece(source, span) for source in sources for span in source.spans()]
