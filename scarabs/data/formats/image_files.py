"""Image files as a table: each one's path, and as its label the folder that it lies in."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from scarabs.console import warn
from scarabs.data.formats.file import File
from scarabs.data.source import Span
from scarabs.errors import listed
from scarabs.storage import Place

# Those that Pillow cannot open are images too, and must not be passed over in silence.
_IMAGE = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|p[bgp]m|hei[cf])$", re.IGNORECASE)
_SPAN_ROWS, _USUAL_BYTES = 1024, 10_000


class ImageFiles(File):
    missing_column_hint = " Put the images in a folder for each class, or name a table of their paths."

    def __init__(self, place: Place, paths: list[str], labels: list[str | None]) -> None:
        super().__init__(place)
        self.table = pa.table({"image": paths} | ({"label": labels} if any(labels) else {}))
        self.header = self.table.column_names

    def stamp(self) -> Any:
        return self.table.to_pydict()

    def size(self) -> int:
        return len(self.table) * _USUAL_BYTES

    def name_row(self, row: int) -> str:
        return str(self.table["image"][row])

    def spans(self) -> list[Span]:
        return [(start, start + _SPAN_ROWS) for start in range(0, len(self.table), _SPAN_ROWS)]

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        yield self.table[slice(*span)]


def image_files(path: str, places: Sequence[Place]) -> ImageFiles | None:
    """The images among the files that `path` names. A class is the first folder below it, or below a glob's start."""
    images, root = [place for place in places if _IMAGE.search(place.name)], Place.of(path)
    if not images:
        return None
    if others := [place.name for place in places if not _IMAGE.search(place.name)]:
        warn(f"Passing over files in {path} that are not named as images: {listed(others, 3)}.")
    while not root.is_folder() and root.parent.path != root.path:
        root = root.parent
    folders = (os.path.relpath(image.path, root.path).partition("/") for image in images)
    return ImageFiles(root, list(map(str, images)), [first if below else None for first, _, below in folders])
