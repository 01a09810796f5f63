"""An opened image as 8-bit pixels, the way a viewer shows it. What a viewer leaves open is settled for a whole set."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from scarabs.pretrained.images import depth
from scarabs.pretrained.images.colour import in_srgb
from scarabs.pretrained.images.opening import seek_first_page, upright

_BACKGROUNDS = ("white", "black")
_FAINT = 16  # levels of 255 between a picture's darkest and brightest pixels


@dataclass(frozen=True)
class Rendering:
    scales: dict[str, depth.Scale] = field(default_factory=dict)  # for each kind of deep image
    background: str = "white"

    @staticmethod
    def measure(image: Any, tally: Counter[Any]) -> None:
        """Count what `fitted` needs of one training image. Most images show by their header that there is nothing."""
        seek_first_page(image)
        if depth.is_deep(image):
            levels = depth.levels_of(image)
            if (finite := levels[np.isfinite(levels)]).size:
                tally.update(("level", depth.kind_of(image), float(level)) for level in (finite.min(), finite.max()))
        elif image.has_transparency_data:
            for background in _BACKGROUNDS:
                darkest, brightest = _on_background(image, background).convert("L").getextrema()
                tally["invisible on", background] += brightest - darkest < _FAINT

    @classmethod
    def fitted(cls, tally: Counter[Any]) -> Self:
        """The background is white, as in transformers' processors, unless black shows more of the images."""
        extremes: dict[str, list[float]] = {}
        for _, kind, level in sorted(key for key in tally if key[0] == "level"):
            extremes.setdefault(kind, []).append(level)
        return cls(depth.scales_for(extremes), min(_BACKGROUNDS, key=lambda name: tally["invisible on", name]))

    def pixels(self, image: Any, mode: str, tally: Counter[Any]) -> Any:
        seek_first_page(image)
        tally["pages"] += getattr(image, "is_animated", False)
        image.load()
        if depth.is_deep(image):
            shown = self._in_eight_bits(image, tally)
        else:
            shown = _on_background(image, self.background) if image.has_transparency_data else in_srgb(image)
        return upright(image, shown.convert(mode))

    def _in_eight_bits(self, image: Any, tally: Counter[Any]) -> Any:
        from PIL import Image

        levels, fitted = depth.levels_of(image), self.scales.get(depth.kind_of(image))
        black, white = fitted or depth.usual_scale(image)
        beyond = np.isfinite(levels) & ((levels < black) | (levels > white))
        if not fitted and beyond.mean() > 0.01:
            raise UnknownScale(
                f"its levels run from {np.nanmin(levels):g} to {np.nanmax(levels):g}, and no training image had "
                "such levels to give them a scale"
            )
        tally["clipped"] += bool(beyond.any())
        return Image.fromarray(depth.in_bytes(levels, (black, white)))


class UnknownScale(ValueError):
    pass


def _on_background(image: Any, background: str) -> Any:
    from PIL import Image

    with_alpha = image.convert("LA") if image.mode in ("LA", "La") else image.convert("RGBA")
    # Grey with one transparent level stays grey, since its profile is for grey.
    colours = in_srgb(image if image.mode == "L" else with_alpha)
    colours.putalpha(with_alpha.getchannel("A"))
    return Image.alpha_composite(Image.new("RGBA", image.size, background), colours).convert("RGB")


def pixels_of_release_0_2(image: Any, mode: str) -> Any:
    """What the models of that release learnt from, and so must go on seeing."""
    from PIL import Image

    image.load()
    image = upright(image, image)
    if depth.is_deep(image):
        levels = np.nan_to_num(np.asarray(image, np.float32))
        most = 65535 if levels.max() > 255 else 255
        if image.mode == "F" and levels.max() <= 1:
            most = 1
        image = Image.fromarray((levels * (255 / most)).round().clip(0, 255).astype(np.uint8))
    return image.convert(mode)
