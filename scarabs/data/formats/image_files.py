"""Image files as a table: each one's path, and its label from a metadata file or else from its folder."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from scarabs.core.console import warn
from scarabs.core.errors import listed
from scarabs.core.storage import Place
from scarabs.data.formats.file import File
from scarabs.data.formats.image_metadata import described_images, metadata_files
from scarabs.data.layout import IMAGE
from scarabs.data.listing import root_of
from scarabs.data.source import Span

_SPAN_ROWS, _USUAL_BYTES = 1024, 10_000


class ImageFiles(File):
    missing_column_hint = " Put the images in a folder for each class, or name a table of their paths."

    def __init__(self, place: Place, table: pa.Table) -> None:
        super().__init__(place)
        self.table, self.header = table, table.column_names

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


class DescribedImageFiles(ImageFiles):
    """With the columns of their metadata files. An image that those do not list has no values."""

    def __init__(self, place: Place, table: pa.Table, metadata: Sequence[File]) -> None:
        super().__init__(place, table)
        self.metadata = metadata
        self.is_delimited, self.decimal = all(file.is_delimited for file in metadata), metadata[0].decimal
        self.missing_column_hint = f" The labels come from {metadata[0].name}."

    def stamp(self) -> Any:
        return [self.table["image"].to_pylist(), [file.stamp() for file in self.metadata]]

    def stored_classes(self, own_name: str) -> list[str]:
        return self.metadata[0].own_classes(own_name)


def image_files(path: str, places: Sequence[Place]) -> ImageFiles | None:
    """The images among the files that `path` names. A class is the first folder below it, or below a glob's start."""
    images = [place for place in places if IMAGE.search(place.name)]
    if not images:
        return None
    root = root_of(Place.of(path))
    folders = (os.path.relpath(image.path, root.path).partition("/") for image in images)
    classes = [first if below else None for first, _, below in folders]
    metadata = metadata_files(root, images)
    if others := [place.name for place in places if not (IMAGE.search(place.name) or place in metadata)]:
        warn(f"Passing over files in {path} that are not named as images: {listed(others, 3)}.")
    if metadata:
        table, used = described_images(metadata, images, classes, named=places)
        if used:
            return DescribedImageFiles(root, table, used)
    return ImageFiles(root, pa.table({"image": list(map(str, images))} | ({"label": classes} if any(classes) else {})))
