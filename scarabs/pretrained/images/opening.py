"""From a file's bytes to the picture that a viewer opens: its first page, upright."""

import io
from contextlib import suppress
from functools import cache
from typing import Any

# Pillow knows others, and hands some of them to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_JPEG_START = b"\xff\xd8\xff"
_ORIENTATION, _SUBFILE_TYPE = 274, 254  # tags of EXIF and TIFF
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def opened(content: bytes) -> Any:
    """Only its header is read so far."""
    from PIL import Image

    if not content.startswith(_JPEG_START):
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    image = _jpeg_class()(io.BytesIO(content))
    # `Image.open` would check this.
    if Image.MAX_IMAGE_PIXELS and image.width * image.height > 2 * Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError(f"{image.width} x {image.height} pixels are too many")
    return image


@cache
def _jpeg_class() -> Any:
    from PIL.JpegImagePlugin import JpegImageFile

    class Jpeg(JpegImageFile):
        def _read_dpi_from_exif(self) -> None:
            """Pillow cannot open a file whose resolution is a short text, and the pixels do not depend on it."""

    return Jpeg


def seek_first_page(image: Any) -> None:
    """A TIFF may start with a thumbnail, and an animated PNG with a still that is no part of the animation."""
    is_thumbnail = image.format == "TIFF" and image.tag_v2.get(_SUBFILE_TYPE, 0) & 1
    if (is_thumbnail or image.info.get("default_image")) and image.is_animated:
        image.seek(1)


def upright(image: Any, pixels: Any) -> Any:
    """`pixels` were made from `image`, whose EXIF tags say how to turn them.

    Pillow's `exif_transpose` also writes the tags back, which fails if any of them has an unusual type.
    """
    from PIL import Image

    method = None
    with suppress(Exception):  # a viewer shows a picture whose tags are damaged
        method = _TRANSPOSITIONS.get(image.getexif().get(_ORIENTATION))
    return pixels.transpose(Image.Transpose[method]) if method else pixels
