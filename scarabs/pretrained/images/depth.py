"""Grey images of more than 8 bits, such as scans. All those of a set are brought to 8 bits on one scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Scale = Sequence[float]  # the levels that become black and white
_PHOTOMETRIC, _SAMPLE_FORMAT, _BITS = 262, 339, 258  # tags of TIFF
_MIN_IS_WHITE, _UNSIGNED = 0, 1


def is_deep(image: Any) -> bool:
    return image.mode[0] in "IF"


def kind_of(image: Any) -> str:
    return "float" if image.mode == "F" else "integer"


def levels_of(image: Any) -> np.ndarray:
    """Higher is brighter."""
    levels, tags = np.asarray(image), getattr(image, "tag_v2", None)
    if tags is not None and image.mode == "I" and tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED:
        levels = levels.view(np.uint32)  # Pillow has only signed ones
    levels = levels.astype(np.float64)
    # Pillow inverts these only up to 8 bits.
    if tags is not None and tags.get(_PHOTOMETRIC) == _MIN_IS_WHITE:
        return usual_scale(image)[1] - levels
    return levels


def usual_scale(image: Any) -> Scale:
    """For an image of a kind that the training set did not have."""
    if image.mode == "F":
        return 0, 1
    bits = getattr(image, "tag_v2", {}).get(_BITS, (16,))[0]
    return 0, 2**bits - 1 if bits <= 16 else 255  # the 32 bits of a Pillow image mostly hold 8


def scales_for(extremes: dict[str, list[float]]) -> dict[str, Scale]:
    """From each kind's lowest and highest levels. Floats share the scale of integers, unless they are fractions."""
    floats = extremes.get("float", [])
    if floats and "integer" in extremes and max(floats) <= 1:
        return {kind: _scale(min(levels), max(levels), kind) for kind, levels in extremes.items()}
    levels = [level for own in extremes.values() for level in own]
    if not levels:
        return {}
    if floats and max(levels) <= 1:
        return {"float": _scale(min(levels), max(levels), "float")}
    return dict.fromkeys(("integer", "float"), _scale(min(levels), max(levels), "integer"))


def _scale(lowest: float, highest: float, kind: str) -> Scale:
    """The whole range of the bits that are in use, which leaves room for a brighter image later.

    Levels that are negative, or that fill little of that range as a thermal camera's do, get their own range.
    """
    white = 1 if kind == "float" else 2 ** max(int(np.ceil(highest)).bit_length(), 8) - 1
    if lowest < highest and (lowest < 0 or highest - lowest < white / 4):
        return [lowest, highest]
    return [0, white]


def in_bytes(levels: np.ndarray, scale: Scale) -> np.ndarray:
    black, white = scale
    scaled = np.nan_to_num((levels - black) * (255 / (white - black)))
    return scaled.round().clip(0, 255).astype(np.uint8)
