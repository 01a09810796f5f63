"""The `metadata.csv` or `metadata.jsonl` of a folder of images, which has a row for each of them."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job import Reading
from scarabs.core.storage import Place
from scarabs.data.formats.delimited import DelimitedFile
from scarabs.data.formats.file import File
from scarabs.data.formats.memory import table_from_rows
from scarabs.data.formats.opening import open_file
from scarabs.data.known import KnownColumns
from scarabs.data.layout import names_a_split
from scarabs.data.source import Piece, folded

# Folded, and in the order in which they are looked for.
PATH_COLUMNS = ("filename", "imagefilename", "image", "imagepath", "filepath", "path", "file", "imagename", "imageid")
_NAMED = re.compile(r"(metadata|labels|annotations)\.(csv|tsv|jsonl|parquet)(\.gz)?", re.IGNORECASE)
_TABLE = re.compile(r"(?!.*submission).*\.(csv|tsv|jsonl?|parquet)(\.gz)?", re.IGNORECASE)
_COLUMNS = KnownColumns(["file_name", "label"])
Row = dict[str, Any]


def _has_labels(place: Place) -> bool:
    """A table of any other name describes the images only if its columns say so."""
    with suppress(InputError):
        if _TABLE.fullmatch(place.name) and (file := open_file(place, Reading(), False, True, _COLUMNS)):
            names = set(map(folded, file.columns))
            return "label" in names and "prediction" not in names and not names.isdisjoint(PATH_COLUMNS)
    return False


def metadata_files(root: Place, images: Sequence[Place]) -> list[Place]:
    """Those in the images' folders and above them, up to the folder that holds `root`, which may be one split."""
    folders: dict[str, Place] = {}
    for image in images:
        folder = image.parent
        while folder.path not in folders and len(folder.path) >= len(root.path):
            folders[folder.path] = folder
            folder = folder.parent
    children = [child for folder in folders.values() for child in folder.children()]
    found = [child for child in children if _NAMED.fullmatch(child.name)] or list(filter(_has_labels, children))
    stems = ["metadata", *(["labels"] if names_a_split(root.name) else [])]
    above = (root.parent / f"{stem}.{suffix}" for stem in stems for suffix in ("csv", "jsonl", "parquet"))
    return found or [place for place in above if place.exists()]


class _Images:
    """Finds the image that a cell names: by its path, or else by a file name that only one of them has."""

    def __init__(self, images: Sequence[Place]) -> None:
        self.paths = {image.path for image in images}
        names = [(name, image.path) for image in images for name in {image.name, posixpath.splitext(image.name)[0]}]
        counts = Counter(name for name, _ in names)
        self.by_name = {name: path for name, path in names if counts[name] == 1}

    def path_of(self, cell: str, folder: Place) -> str:
        path = posixpath.normpath(posixpath.join(folder.path, cell.replace("\\", "/")))
        if path in self.paths or cell not in self.by_name or (folder / cell).exists():
            return path
        return self.by_name[cell] if self.by_name[cell].startswith(f"{folder.path}/") else path


def described_images(
    metadata: Sequence[Place], images: Sequence[Place], folders: Sequence[str | None], named: Sequence[Place]
) -> tuple[pa.Table, list[File]]:
    """A row for each image, and the files that describe any of them.

    A file that is among the `named` ones also adds its rows for images that are gone, so that those are reported.
    """
    known, rows, used = _Images(images), dict[str, Row](), list[File]()
    for place in metadata:
        if not (file := open_file(place, Reading(), False, True, _COLUMNS)):
            continue
        is_named, size = place in named, len(rows)
        for where, cell, row in _rows(file, is_named):
            path = known.path_of(cell, place.parent)
            if path not in known.paths and (not is_named or place.system.get_file_info(path).is_file):
                continue
            if rows.setdefault(path, row) != row:
                raise InputError(
                    f"{file.name_row(where)} lists {quoted(cell)} again, with other values. Give each image one row, "
                    "with a list if it has several labels."
                )
        if len(rows) > size:
            used.append(file)
    table = [
        {"image": str(image), "folder": folder} | rows.pop(image.path, {})
        for image, folder in zip(images, folders, strict=True)
    ]
    table += [{"image": str(replace(images[0], path=path))} | row for path, row in rows.items()]
    return table_from_rows(table, str(metadata[0])), used


def _rows(file: File, is_named: bool) -> Iterator[tuple[int, str, Row]]:
    """Each one's number, the cell that names its image, and its other cells."""
    file.adopt(["label"])
    if isinstance(file, DelimitedFile):
        file.settle_decimal(set(), None)
    names = {folded(name): name for name in file.columns}
    column = next((names[name] for name in PATH_COLUMNS if name in names), None)
    if column is None:
        if not is_named:
            return
        raise InputError(
            f"{file.name} has no column 'file_name' to name each row's image. It has {listed(file.columns)}. Rename "
            "one, or move the file away."
        )
    for chunk in Piece(file).chunks(skip_blank_rows=True):
        for number, row in zip(chunk.rows, chunk.table.to_pylist(), strict=True):
            cell = row.pop(column)
            if cell is None or not (name := str(cell).strip()):
                raise InputError(f"{file.name_row(number)} names no image. Fill in its {quoted(column)}.")
            row.pop("image", None)
            yield int(number), name, row
