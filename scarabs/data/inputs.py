"""From what a user names (files, folders, globs, tables) to opened sources."""

import os
import re
from collections.abc import Sequence
from typing import Any, Literal
from urllib.parse import unquote

from scarabs.core.console import warn
from scarabs.core.errors import InputError, listed, nearest, quoted, suggestion
from scarabs.core.job import Reading
from scarabs.core.job_paths import hub_address
from scarabs.core.location import as_location
from scarabs.core.storage import Place
from scarabs.data.data_set import DataSet, find_data_set
from scarabs.data.formats.delimited import DelimitedFile
from scarabs.data.formats.file import reading
from scarabs.data.formats.image_files import image_files
from scarabs.data.formats.memory import open_memory
from scarabs.data.formats.opening import open_file
from scarabs.data.formats.parquet import ParquetFile
from scarabs.data.formats.plain import PlainFile
from scarabs.data.formats.text import TextFile
from scarabs.data.known import NO_KNOWN_COLUMNS, KnownColumns
from scarabs.data.layout import SPLIT_PARTITION
from scarabs.data.listing import HIDDEN, NOT_DATA, NOT_TEXT
from scarabs.data.own_files import earlier_predictions
from scarabs.data.source import Piece, Source

# Records hold nested objects, which are kept exactly. So do documents, where a file of no stated format is plain text
# unless it is Parquet or is named as a table. Images are files of their own, or lie in a table.
Reads = Literal["tables", "records", "documents", "images"]
MANY_FILES = 256


def open_sources(
    given: Any, key: str, options: Reading, reads: Reads = "tables", known: KnownColumns = NO_KNOWN_COLUMNS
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


def paths_in(given: Any, key: str) -> list[str] | None:
    """`None` for rows in memory."""
    given = [given] if isinstance(given, str | os.PathLike) else given
    if not (isinstance(given, list | tuple) and all(isinstance(item, str | os.PathLike) for item in given)):
        return None
    if not given or "" in given:
        raise InputError(f"{key} is empty. Name at least one file.")
    return [hub_address(path) or as_location(os.fspath(path)) for path in given]


def _takes_text(options: Reading, reads: Reads) -> bool:
    return options.format == "text" or (options.format == "auto" and reads == "documents")


def skipped_files(options: Reading, reads: Reads) -> re.Pattern[str]:
    if reads == "images":
        return HIDDEN
    return NOT_TEXT if _takes_text(options, reads) else NOT_DATA


def _open(given: Any, key: str, options: Reading, reads: Reads, known: KnownColumns) -> list[Source]:
    if (paths := paths_in(given, key)) is None:
        source = open_memory(given, key, exact_objects=reads == "documents")
        if source.is_empty():
            raise InputError(f"{source.name} is empty: it has no rows.")
        return [source]
    sources = []
    for entry, path in enumerate(paths):
        with reading(path):
            found = find_data_set(path, key, skipped_files(options, reads), is_chosen=True)
        for source in _open_files(found, options, reads, known):
            source.entry, source.noted_classes = entry, found.class_names
            sources.append(source)
    return sources


def _open_files(found: DataSet, options: Reading, reads: Reads, known: KnownColumns) -> list[Source]:
    path, key, places = found.address_of(found.chosen), found.key, found.places()
    if reads == "images":
        with reading(path):
            if images := image_files(found.image_root(), places):
                return [images]
        places = found.without_notes(places)
    takes_text = _takes_text(options, reads)
    opened = [(place, open_file(place, options, takes_text, reads != "tables", known)) for place in places]
    sources: list[Source] = [source for _, source in opened if source]
    if predictions := earlier_predictions(sources):
        warn(f"Passing over earlier predictions in {path}: {listed((source.name for source in predictions), 3)}.")
        sources = [source for source in sources if source not in predictions]
    if not sources:
        raise InputError(f"{path} is empty: it has no rows. Point {key} at a file with data.")
    named = found.root if found.hub else Place.of(found.path)
    for place, source in opened:
        if source and options.partitions is not False:
            _note_partitions(source, place, named, found.chosen in found.splits)
    # Spark and Hive leave empty parts behind as a matter of course.
    if empty := [place.name for place, source in opened if not (source or re.match(r"part-|\d+_\d", place.name))]:
        warn(f"Skipping files without rows in {path}: {listed(empty, 3)}.")
    doubtful = [source.name for source in sources if isinstance(source, PlainFile) and source.looks_like_json_lines]
    if doubtful and options.format == "auto":
        warn(f"Reading {listed(doubtful, 3)} as plain text. For JSON Lines, set data.format=jsonl.")
    return sources


def _note_partitions(source: Source, file: Place, named: Place, is_a_split: bool) -> None:
    """As for Spark, a folder such as `day=3` gives a column if it lies below the path that was named."""
    folders, given = file.parent.path.split("/"), named.path.split("/")
    for depth, folder in enumerate(folders):
        if (found := re.fullmatch(r"([^\W\d][\w%.-]*)=(.*)", folder)) and unquote(found[1]) not in source.header:
            cell = {unquote(found[1]): None if found[2] in ("", "__HIVE_DEFAULT_PARTITION__") else unquote(found[2])}
            if depth >= len(given) and not (is_a_split and SPLIT_PARTITION.fullmatch(folder)):
                source.partitions = {**source.partitions, **cell}
            else:
                source.outer_partitions = {**source.outer_partitions, **cell}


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
    pieces = []
    for source in sources:
        # Finding where to cut a text file means reading it, which many files make needless.
        are_spans_known = isinstance(source, ParquetFile) or (isinstance(source, TextFile) and source.is_cut)
        spans = source.spans() if are_spans_known or len(sources) < MANY_FILES else [(0, None)]
        pieces += [Piece(source, span) for span in spans]
    return pieces
