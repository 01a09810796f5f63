"""A source that is a file, plain or compressed."""

import lzma
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pyarrow as pa

from scarabs.core.errors import InputError, first_line
from scarabs.core.storage import Place
from scarabs.data.source import Source

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "lz4": rb"\x04\x22\x4d\x18",
    "xz": rb"\xfd7zXZ",
}


def compression_of(start: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, start)), None)


def unpacked(file: pa.NativeFile, compression: str | None) -> Any:
    if compression == "xz":  # Arrow lacks it
        return lzma.LZMAFile(file)
    return pa.CompressedInputStream(file, compression) if compression else file


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"Cannot read {name}: {first_line(error)}. Check that the file is whole and readable."
        ) from None


class File(Source):
    def __init__(self, place: Place) -> None:
        self.place, self.name, self.folder = place, str(place), str(place.parent)

    def stamp(self) -> Any:
        return self.stamp_of(self.place)

    def size(self) -> int:
        return self._size

    @cached_property
    def _size(self) -> int:
        """Asking may be a request to an object store."""
        return self.place.info().size or 0

    @staticmethod
    def stamp_of(place: Place) -> Any:
        info = place.info()
        # `cp -p` and rsync restore the time of modification, but nothing can set the time of change back.
        changed = os.stat(place.path).st_ctime_ns if place.is_local else None
        return [str(place), info.size, info.mtime_ns, changed]
