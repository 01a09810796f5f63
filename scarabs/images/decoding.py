"""From a cell, which holds a path or a file's bytes, to an upright image."""

import base64
import io
import warnings
from typing import Any

import numpy as np

from scarabs.data.cells import Cells
from scarabs.errors import InputError, optional, quoted
from scarabs.job_paths import absolute
from scarabs.storage import Place

# Pillow knows others, and hands some of them to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


def path_in(cell: Any, folder: str | None) -> str | None:
    """A relative one starts at the table's folder. Rows that have none, as a server's, may name no file."""
    if isinstance(cell, dict):
        cell = None if cell.get("bytes") else cell.get("path")
    if folder is None or not isinstance(cell, str) or not cell.strip() or cell.startswith("data:"):
        return None
    path = cell.strip()
    if "://" not in folder:
        return absolute(path, folder)
    return Place.of(folder).beside(path) if "://" in path else str(Place.of(folder) / path)


def _content(cells: Cells) -> bytes:
    cell = cells.nested("image")
    if path := path_in(cell, cells.chunk.piece.source.folder):
        try:
            if path.startswith(("http://", "https://")):
                raise OSError("it is a web address, which is not fetched")
            return Place.of(path).read_bytes()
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


def decoded(cells: Cells, mode: str) -> Any:
    optional("PIL")
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(action="ignore"):
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(_content(cells)), formats=_FORMATS))
            if image.mode[0] in "IF":  # `convert` would clip 16 bits to white, and round fractions to black
                levels = np.nan_to_num(np.asarray(image, np.float32))
                most = 65535 if levels.max() > 255 else 1 if image.mode == "F" and levels.max() <= 1 else 255
                image = Image.fromarray((levels * (255 / most)).round().clip(0, 255).astype(np.uint8))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else str(error).rstrip(". ")
        name = path_in(cells.nested("image"), cells.chunk.piece.source.folder) or "the image"
        raise cells.bad("image", f"cannot decode {name}: {cause}. Save it again as JPEG or PNG.") from None
