"""An image's colours in sRGB, by the ICC profile that it carries."""

import io
from functools import lru_cache
from typing import Any

import numpy as np

_ROUNDING = 2  # levels of 255 by which the many profiles of sRGB differ


def in_srgb(image: Any) -> Any:
    """As RGB, without any transparency."""
    from PIL import Image

    profile = image.info.get("icc_profile")
    if image.mode in ("1", "L", "LA", "La"):
        colours = (image.convert("LA") if image.mode == "La" else image).convert("L")
    else:
        colours = image if image.mode == "CMYK" else image.convert("RGB")
    transform = _transform(profile, colours.mode) if isinstance(profile, bytes) and image.mode != "LAB" else None
    if transform:
        return transform.apply(colours, Image.new("RGB", colours.size))
    return colours.convert("RGB")


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> Any:
    """`None` for sRGB itself, and for a profile that viewers ignore: one that is damaged or for other channels."""
    from PIL import Image, ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(32 * 32 * Image.getmodebands(mode)))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return transform if np.abs(change).max() > _ROUNDING else None
