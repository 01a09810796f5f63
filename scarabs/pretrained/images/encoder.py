"""Images as the bytes of their resized pixels, with their labels."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, listed, optional
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cells import Cells, cells_of
from scarabs.data.formats.file import File
from scarabs.data.formats.image_metadata import PATH_COLUMNS
from scarabs.data.formats.usual_names import adopt_usual_name
from scarabs.data.source import BadValue, Chunk, Piece, Source, every_source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained import classifier
from scarabs.pretrained.images.decoding import image_in, path_in, place_of
from scarabs.pretrained.images.processor import FILE, Processor
from scarabs.pretrained.images.rendering import Rendering, pixels_of_release_0_2
from scarabs.pretrained.model_source import Transformers
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks import rows as row_reading
from scarabs.training.tasks.encoder import Encoder, Findings, Tallies, Use
from scarabs.training.tasks.rows import Example

USUAL_SIDE = 224
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_BYTES_IN_A_WINDOW = 256 << 20


def _stamp(image: Place, listings: dict[str, Any]) -> Any:
    """In an object store it comes from its folder's listing, which is kept in `listings`, unless that is forbidden."""
    if image.is_local:
        return File.stamp_of(image)
    if (folder := str(image.parent)) not in listings:
        listings[folder] = None
        with suppress(OSError):
            listings[folder] = image.parent.stamps(recursive=False)
    return File.stamp_of(image) if listings[folder] is None else [str(image), listings[folder].get(image.name)]


class ImageEncoder(Encoder):
    model_source: Transformers
    roles = classifier.ClassifierRoles(inputs=("image",), labels=("label",))
    reads, share_rows = "images", 1024
    key_groups = ("images", "bad rows")
    stored = ("label", "channels", "is_convolutional")
    schema = pa.schema({"pixels": pa.large_binary(), "targets": pa.large_list(pa.float32())})
    label: dict[str, Any]
    head_labels = cached_property(classifier.stored_labels)
    processor: Processor
    channels: int
    is_convolutional: bool
    rendering: Rendering | None  # a model of 0.2.0 has none

    # Fitting

    def check_job(self, job: Job) -> None:
        row_reading.check_roles(job)

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        for source in every_source(sources):
            adopt_usual_name(source, job.data.columns.get("image", "image"), PATH_COLUMNS)
        super().check_input(job, sources, origin)

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        for source in sources:
            adopt_usual_name(source, self.names["image"], PATH_COLUMNS)
        super().check_sources(sources, labelled)

    def check_config(self, job: Job, config: Any) -> None:
        optional("PIL")
        if getattr(config, "num_channels", 3) not in (1, 3):
            raise InputError("model.config.num_channels must be 3 for colour or 1 for grey.")

    def stamp(self, job: Job, source: Source) -> Any:
        """The files that a table names may change without it."""
        digest, listings = hashlib.sha256(), dict[str, Any]()
        names = {"image": job.data.columns.get("image", "image")}
        for chunk in Piece(source).chunks(list(names.values())):
            paths = [path_in(cells.nested("image"), source.folder) for cells in cells_of(chunk, names)]
            if not any(paths):
                break
            for path in filter(None, paths):
                with suppress(OSError, InputError):  # the encoding will name it
                    digest.update(str(None if path.startswith("http") else _stamp(place_of(path), listings)).encode())
        return [source.stamp(), digest.hexdigest()]

    def _usual_side(self, shares: Sequence[Share]) -> float:
        sides = []
        for cells in row_reading.first_rows(self, shares, 32):
            with suppress(BadValue), image_in(cells) as image:
                sides.append(max(image.size))
        return float(np.median(sides or [USUAL_SIDE]))

    @staticmethod
    def _measure(cells: Cells) -> None:
        path = path_in(cells.nested("image"), cells.chunk.piece.source.folder)
        if path and path.lower().endswith((".jpg", ".jpeg")):  # 8 bits and opaque, so not worth a second reading
            return
        with image_in(cells) as image:
            Rendering.measure(image, cells.tally)

    def _fit_rendering(self, job: Job, shares: Sequence[Share], mapper: Mapper) -> Rendering:
        """A model that scarabs trained keeps its scales, since it has learnt what each grey means."""
        fitted = Rendering.fitted(row_reading.scan(self, self._measure, shares, mapper)[0])
        earlier = self.model_source.start(job).record().get("rendering") or {}
        return Rendering(fitted.scales | earlier.get("scales", {}), fitted.background)

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        """A model that takes any size gets one to suit the images: small ones gain little beyond twice their own."""
        classifier.set_labels(self, classifier.find_labels(self, job, shares, mapper))
        findings.warnings.extend(self.head_labels.doubts())
        named, config = self.model_source.start(job), self.model_source.start_config(job)
        if {name.lower() for name in self.head_labels.names()} <= _SPLIT_NAMES:
            raise InputError(
                f"The classes would be {listed(self.head_labels.names())}. Point data.train at one of those folders."
            )
        self.channels = getattr(config, "num_channels", 3)
        self.is_convolutional = not hasattr(config, "num_attention_heads")
        has_own = (named.folder / FILE).exists() if named.folder else self.model_source.is_trained
        own = Processor.of(named, self.channels) if has_own else None
        side = job.data.image_size or job.model.config.get("image_size")
        if not side and not named.record() and (self.is_convolutional or named.model_type):
            enlargement = 2 if self.model_source.is_trained else 1
            side = math.ceil(self._usual_side(shares) * enlargement / 32) * 32
            side = side if side < (own.shape[0] if own else USUAL_SIDE) else None
        if own and (not side or side == own.shape[0]):
            self.processor = own
        else:
            side = side or getattr(config, "image_size", USUAL_SIDE)
            self.processor = Processor.square(side, self.channels, own and own.own)
        if self.channels == 3:  # so that the saved processor too lays transparent images on white
            self.processor.own.do_convert_rgb = True
        self.rendering = self._fit_rendering(job, shares, mapper)
        levels = dict.fromkeys(f"{black:g} to {white:g}" for black, white in self.rendering.scales.values())
        findings.add_columns({"Labels": self.head_labels.summary(), "Pixels": "{} x {}".format(*self.processor.shape)})
        if levels:
            findings.add_columns({"Levels": ", ".join(levels)})

    def fill_defaults(self, job: Job) -> Job:
        return job.updated(data={"augment": ["crop"]}) if job.data.augment is None else job

    # Encoding

    def class_values(self) -> dict[str, dict[str, Any]]:
        return classifier.class_values(self)

    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        examples = partial(self._examples, use=use)
        return row_reading.encode(self, chunk, examples, self.schema, use != "predict", placeholder={"pixels": b""})

    def _examples(self, cells: Cells, use: Use) -> list[Example]:
        targets = None if use == "predict" else self.head_labels.encode_row(cells)
        with image_in(cells) as image:
            if self.rendering:
                shown = self.rendering.pixels(image, self.processor.mode, cells.tally)
            else:
                shown = pixels_of_release_0_2(image, self.processor.mode)
        pixels = self.processor.resized(shown)
        cells.tally["blank"] += bool((pixels == pixels[0, 0]).all())
        return [{"pixels": pixels.tobytes(), "targets": targets}]

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        remarks = {
            "blank": "images are of one colour",
            "pages": "images have several pages or frames, and only the first is read",
            "clipped": "images have levels beyond those of the training images, which become black or white",
        }
        row_reading.report(self, tallies, remarks, findings)

    def take_options(self, options: dict[str, Any]) -> None:
        row_reading.take_options(self, options)

    def window_rows(self) -> int:
        return max(_BYTES_IN_A_WINDOW // math.prod(self.processor.shape), 1)

    # For the model

    def config_keys(self, config: Any) -> dict[str, Any]:
        return {"image_size": self.processor.shape[0]} if hasattr(config, "image_size") else {}

    def outputs(self) -> dict[str, Any]:
        return {"names": self.head_labels.names(), "problem_type": self.head_labels.problem_type}

    def new_tokens(self) -> list[int]:
        return []

    # Storing

    def describe(self, folder: Place) -> dict[str, Any]:
        self.processor.save(folder)
        return super().describe(folder) | {"rendering": self.rendering and asdict(self.rendering)}

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        super().restore(described, folder)
        self.processor = Processor.load(folder, self.channels)
        self.rendering = Rendering(**described["rendering"]) if described.get("rendering") else None

    def identity(self) -> str:
        parts = [super().identity(), self.processor.shape, np.round(self.processor.scaling, 5).tolist()]
        if self.rendering and self.rendering != Rendering():
            parts.append(asdict(self.rendering))
        return fingerprint(parts)
