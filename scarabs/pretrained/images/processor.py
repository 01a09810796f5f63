"""A model's image processor in two halves: resizing, which is cached as bytes, and scaling, done to each batch."""

import tempfile
from functools import cached_property
from typing import Any, Self

import numpy as np

from scarabs.core.errors import InputError
from scarabs.core.storage import Place
from scarabs.pretrained.named import Named, explained

FILE = "preprocessor_config.json"


class Processor:
    """Always Pillow's version of it, so that a model sees the same pixels with and without torchvision."""

    def __init__(self, own: Any, channels: int) -> None:
        self.own = own
        self.mode = "L" if channels == 1 else "RGB"

    @classmethod
    def of(cls, named: Named, channels: int) -> Self:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        with named.located() as location, explained(f"the image processor of {named.name}"):
            own = AutoImageProcessor.from_pretrained(
                location, backend="pil", revision=named.revision, trust_remote_code=named.trusted
            )
        return cls(own, channels)

    @classmethod
    def square(cls, side: int, channels: int, like: Any = None) -> Self:
        from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

        scaling = {key: getattr(like, key, None) or [0.5] * channels for key in ("image_mean", "image_std")}
        size = {"height": side, "width": side}
        return cls(ViTImageProcessorPil(size=size, do_convert_rgb=channels == 3, **scaling), channels)

    @classmethod
    def load(cls, folder: Place, channels: int) -> Self:
        with tempfile.TemporaryDirectory() as local:
            (folder / FILE).copy_to(Place.of(local) / FILE)
            return cls.of(Named(local), channels)

    def save(self, folder: Place) -> None:
        (folder / FILE).write_bytes(self.own.to_json_string().encode())

    def _through(self, image: Any, **keys: bool) -> np.ndarray:
        return np.asarray(self.own(image, **keys)["pixel_values"][0]).transpose(1, 2, 0)

    def resized(self, image: Any) -> np.ndarray:
        """(height, width, channels), in bytes."""
        steps = [key for key in ("do_rescale", "do_normalize", "include_top") if hasattr(self.own, key)]
        return self._through(image, **dict.fromkeys(steps, False)).astype(np.uint8)

    def _plain(self, value: int, size: tuple[int, int] = (48, 40)) -> Any:
        from PIL import Image

        return Image.new("L", size, value).convert(self.mode)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        wide, high = (self.resized(self._plain(0, size)).shape for size in ((48, 40), (40, 64)))
        if wide != high:
            raise InputError("The model's image processor keeps each image's own shape. Set data.image_size.")
        return wide

    @cached_property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's factor and offset, as the processor itself applies them."""
        middle = self.shape[0] // 2, self.shape[1] // 2
        black, white = (self._through(self._plain(value))[middle].astype(np.float32) for value in (0, 255))
        factors = (white - black) / 255
        grey = self._plain(200)
        if not np.allclose(self.resized(grey) * factors + black, self._through(grey), atol=1e-3):
            raise InputError("The model's image processor does more than resize and scale. Set data.image_size.")
        return factors, black
