"""An image's class, its several labels, or its score."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, Self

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
from scarabs.data.loader import Examples
from scarabs.data.source import BadValue, Piece, Source, every_source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.classifier import Classifier
from scarabs.pretrained.heads import IMAGES
from scarabs.pretrained.images.decoding import image_in, path_in
from scarabs.pretrained.images.processor import FILE, Processor
from scarabs.pretrained.images.rendering import Rendering, pixels_of_release_0_2
from scarabs.pretrained.named import explained
from scarabs.pretrained.supervised import as_numbers
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Findings, Graph, Use

if TYPE_CHECKING:
    import torch

    from scarabs.training.tasks.task import Batch

USUAL_SIDE = 224
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_BYTES_IN_A_WINDOW = 256 << 20


class ImageClassificationTask(Classifier):
    name, head, default_model, reads = "image_classification", IMAGES, "microsoft/resnet-18", "images"
    inputs = ("image",)
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 64, "learning_rate": 1e-4, "epochs": 3}
    stored = ("label", "channels", "is_convolutional")
    schema = pa.schema({"pixels": pa.large_binary(), "targets": pa.large_list(pa.float32())})
    share_rows, scoring_batch_size = 1024, 64
    processor: Processor
    channels: int
    is_convolutional: bool
    rendering: Rendering | None  # a model of 0.2.0 has none

    # Preparing

    @classmethod
    def check_input(cls, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        for source in every_source(sources):
            adopt_usual_name(source, job.data.columns.get("image", "image"), PATH_COLUMNS)
        super().check_input(job, sources, origin)

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        for source in sources:
            adopt_usual_name(source, self.names["image"], PATH_COLUMNS)
        super().check_sources(sources, labelled)

    @classmethod
    def check_config(cls, job: Job, config: Any) -> None:
        optional("PIL")
        if getattr(config, "num_channels", 3) not in (1, 3):
            raise InputError("model.config.num_channels must be 3 for colour or 1 for grey.")

    @classmethod
    def stamp(cls, job: Job, source: Source) -> Any:
        """The files that a table names may change without it."""
        digest, names = hashlib.sha256(), {"image": job.data.columns.get("image", "image")}
        for chunk in Piece(source).chunks(list(names.values())):
            paths = [path_in(cells.nested("image"), source.folder) for cells in cells_of(chunk, names)]
            if not any(paths):
                break
            for path in filter(None, paths):
                with suppress(OSError, InputError):  # the encoding will name it
                    digest.update(str(None if path.startswith("http") else File.stamp_of(Place.of(path))).encode())
        return [source.stamp(), digest.hexdigest()]

    def _usual_side(self, shares: Sequence[Share]) -> float:
        sides = []
        for cells in self.first_rows(shares, 32):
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
        fitted = Rendering.fitted(self.scan(self._measure, shares, mapper)[0])
        earlier = self.start(job).record().get("rendering") or {}
        return Rendering(fitted.scales | earlier.get("scales", {}), fitted.background)

    def learn(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        """A model that takes any size gets one to suit the images: small ones gain little beyond twice their own."""
        labels, named, config = (
            self.learn_labels(job, shares, mapper, findings),
            self.start(job),
            self.start_config(job),
        )
        if {name.lower() for name in self.head_labels.names} <= _SPLIT_NAMES:
            raise InputError(
                f"The classes would be {listed(self.head_labels.names)}. Point data.train at one of those folders."
            )
        self.channels, self.is_convolutional = (
            getattr(config, "num_channels", 3),
            not hasattr(config, "num_attention_heads"),
        )
        has_own = (named.folder / FILE).exists() if named.folder else self.is_trained
        own = Processor.of(named, self.channels) if has_own else None
        side = job.data.image_size or job.model.config.get("image_size")
        if not side and not named.record() and (self.is_convolutional or named.model_type):
            side = math.ceil(self._usual_side(shares) * (1 + self.is_trained) / 32) * 32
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
        found = labels | {"Pixels": "{} x {}".format(*self.processor.shape)}
        return found | {"Levels": ", ".join(levels)} if levels else found

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        targets = None if use == "predict" else self.head_labels.encode(cells)
        with image_in(cells) as image:
            if self.rendering:
                shown = self.rendering.pixels(image, self.processor.mode, cells.tally)
            else:
                shown = pixels_of_release_0_2(image, self.processor.mode)
        pixels = self.processor.resized(shown)
        cells.tally["blank"] += bool((pixels == pixels[0, 0]).all())
        return [{"pixels": pixels.tobytes(), "targets": targets}]

    def remarks(self) -> Mapping[str, str]:
        return {
            **super().remarks(),
            "blank": "images are of one colour",
            "pages": "images have several pages or frames, and only the first is read",
            "clipped": "images have levels beyond those of the training images, which become black or white",
        }

    def stand_in(self) -> Example:
        return {"pixels": b""}

    def window_rows(self) -> int:
        return max(_BYTES_IN_A_WINDOW // math.prod(self.processor.shape), 1)

    def own_defaults(self, examples: int) -> dict[str, Any]:
        if not self.is_trained:
            return {"epochs": 10}
        return {"learning_rate": 1e-3} if self.is_convolutional else {}

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        augment = ["crop"] if job.data.augment is None else job.data.augment
        return super().settle(job, examples, origin).updated(data={"augment": augment})

    # Storing

    def describe(self, folder: Place) -> dict[str, Any]:
        self.processor.save(folder)
        return super().describe(folder) | {"rendering": self.rendering and asdict(self.rendering)}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = super().restore(described, folder)
        task.processor = Processor.load(folder, task.channels)
        task.rendering = Rendering(**described["rendering"]) if described.get("rendering") else None
        return task

    def identity(self) -> str:
        parts = [super().identity(), self.processor.shape, np.round(self.processor.scaling, 5).tolist()]
        if self.rendering and self.rendering != Rendering():
            parts.append(asdict(self.rendering))
        return fingerprint(parts)

    # Training

    def new_config_keys(self, config: Any) -> dict[str, Any]:
        return {"image_size": self.processor.shape[0]} if hasattr(config, "image_size") else {}

    def adjust(self, model: Any, job: Job) -> None:
        import torch

        super().adjust(model, job)
        height, width, channels = self.processor.shape
        with explained(f"{job.model.name} for {height} x {width} pixels", "Check data.image_size"), torch.no_grad():
            model.eval()(pixel_values=torch.zeros(1, channels, height, width))

    def _batch(self, table: pa.Table, change: Callable[[torch.Tensor], torch.Tensor] = lambda pixels: pixels) -> Batch:
        import torch

        shape, cells, targets = self.processor.shape, table["pixels"].to_pylist(), table["targets"].to_pylist()
        content = bytearray().join(cell or bytes(math.prod(shape)) for cell in cells)
        pixels = change(torch.frombuffer(content, dtype=torch.uint8).view(-1, *shape).permute(0, 3, 1, 2).float())
        factors, offsets = (torch.from_numpy(part)[:, None, None] for part in self.processor.scaling)
        # Convolutions are fastest with the channels last.
        pixels = (pixels * factors + offsets).contiguous(memory_format=torch.channels_last)
        return {"pixels": pixels, "is_read": np.array(list(map(bool, cells)))} | (
            {"targets": torch.tensor(targets)} if targets[0] else {}
        )

    def collate(self, table: pa.Table) -> Batch:
        return self._batch(table)

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        from scarabs.pretrained.images.augment import augmented

        def collate(examples: Examples, epoch: int) -> Batch:
            kinds = job.data.augment or ()
            return self._batch(examples.table, lambda pixels: augmented(pixels, kinds, examples.rows, job.seed, epoch))

        return collate

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        pixels = batch["pixels"]
        # Batch norm refuses a single value, which one small image ends as.
        logits = model(pixel_values=pixels.repeat(2, 1, 1, 1) if len(pixels) == 1 else pixels).logits
        return self.loss_of(logits[: len(pixels)], batch["targets"])

    # Scoring

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        targets = batch["targets"].cpu().numpy() if "targets" in batch else None
        logits = as_numbers(model(pixel_values=batch["pixels"]).logits)
        return self.head_labels.observe(logits, targets) | {"is_read": batch["is_read"]}

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        is_read = observed["is_read"]
        return super().predictions(observed).take(pa.array(np.arange(len(is_read)), mask=~is_read))

    def graph(self) -> Graph:
        random = np.random.default_rng(0)
        rows = [{"pixels": random.bytes(math.prod(self.processor.shape))} for _ in range(5)]
        return Graph(
            lambda table: {"pixel_values": self._batch(table)["pixels"].contiguous()},
            self.head_labels.scores,
            pa.Table.from_pylist(rows, self.schema),
        )
