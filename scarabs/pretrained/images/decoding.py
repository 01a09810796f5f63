"""From a cell, which holds a path or a file's bytes, to an opened image."""

import base64
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from scarabs.core.errors import InputError, optional, quoted
from scarabs.core.job_paths import absolute
from scarabs.core.location import Location
from scarabs.core.storage import Place
from scarabs.data.cells import Cells
from scarabs.data.source import BadValue
from scarabs.pretrained.images.opening import opened
from scarabs.pretrained.images.rendering import UnknownScale

_IN_A_BUCKET = re.compile(r"((?:s3|gs)://[^/?]+)/([^?]+)(\?.*)?")
_bucket = lru_cache(maxsize=64)(Place.of)


def place_of(path: str) -> Place:
    """As `Place.of`, but with one client for a whole bucket. A new one connects anew, and may ask for the region."""
    found = "://" in path and _IN_A_BUCKET.fullmatch(Location(path).with_secrets)
    return _bucket(found[1] + (found[3] or "")) / unquote(found[2]).rstrip("/") if found else Place.of(path)


def path_in(cell: Any, folder: str | None) -> str | None:
    """A relative one starts at the table's folder. Rows that have none, as a server's, may name no file."""
    if isinstance(cell, dict):
        cell = None if cell.get("bytes") else cell.get("path")
    if folder is None or not isinstance(cell, str) or not cell.strip() or cell.startswith("data:"):
        return None
    path = cell.strip()
    if "://" not in folder:
        return absolute(path, folder)
    return place_of(folder).beside(path) if "://" in path else str(place_of(folder) / path)


def _content(cells: Cells) -> bytes:
    cell = cells.nested("image")
    if path := path_in(cell, cells.chunk.piece.source.folder):
        try:
            if path.startswith(("http://", "https://")):
                raise OSError("it is a web address, which is not fetched")
            return place_of(path).read_bytes()
        except (OSError, InputError) as error:
            cause = "it does not exist" if isinstance(error, FileNotFoundError) else str(error).rstrip(". ")
            raise cells.bad("image", f"cannot read {path[:300]}: {cause}. Check the path.") from None
    cell = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(cell, str) and cell.startswith("data:"):
        return base64.b64decode(cell.partition(",")[2])
    if isinstance(cell, str) and cells.chunk.piece.source.folder is None:
        try:
            return base64.b64decode("".join(cell.split()), validate=True)
        except ValueError:
            raise cells.bad("image", "a server opens no paths. Send the image's bytes in base64.") from None
    if not isinstance(cell, bytes):
        raise cells.bad("image", f"{quoted(cell)} is not an image. Give a file's path, or its bytes.")
    return cell


@contextmanager
def image_in(cells: Cells) -> Iterator[Any]:
    """Pillow decodes late, so what fails within the block is named as this cell's fault too."""
    optional("PIL")
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):
            yield opened(_content(cells))
    except BadValue:
        raise
    except Exception as error:  # a damaged file can raise nearly any type in Pillow's parsers
        cause = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else str(error).rstrip(". ")
        name = path_in(cells.nested("image"), cells.chunk.piece.source.folder) or "the image"
        fix = "Save it with 8 bits" if isinstance(error, UnknownScale) else "Save it again as JPEG or PNG"
        raise cells.bad("image", f"cannot decode {name}: {cause or type(error).__name__}. {fix}.") from None
