import io
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image, ImageCms, ImageOps
from transformers import pipeline
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import scarabs
from scarabs import InputError
from scarabs.core.job import Reading
from scarabs.core.storage import Place
from scarabs.data.formats.memory import MemoryTable
from scarabs.data.inputs import open_sources
from scarabs.data.source import Piece
from scarabs.pretrained.images.augment import augmented
from scarabs.pretrained.images.processor import Processor
from scarabs.simulate import shapes
from scarabs.training.tasks.loading import load_task
from tests.helpers import ROOT, assert_same_weights
from tests.tasks import RESNET, train, write_photos

TASK = "image_classification"


@pytest.fixture(scope="module")
def resnet(bases, tmp_path_factory):
    model = {"name": "resnet", "config": RESNET}
    return train(
        tmp_path_factory.mktemp("resnet"),
        TASK,
        bases,
        shapes(150),
        {"valid": shapes(30, 1)},
        model,
        epochs=12,
        batch_size=15,
    )


def test_a_new_resnet_learns_and_the_pipeline_agrees(resnet):
    assert resnet.metrics["valid"]["accuracy"] > 0.9
    images = [Image.open(io.BytesIO(row["image"])).resize((50, 41)) for row in shapes(6, 2)]
    ours = scarabs.load(resnet.model_dir).predict([{"image": image} for image in images])
    theirs = [found[0] for found in pipeline("image-classification", resnet.model_dir)(images)]
    assert [row["prediction"] for row in ours] == [found["label"] for found in theirs]
    assert [row["probability"] for row in ours] == pytest.approx([found["score"] for found in theirs], abs=1e-4)
    assert "torchvision" not in sys.modules


def test_folders_paths_and_bytes_give_the_same_model(bases, tmp_path, monkeypatch):
    paths = sorted(Path(write_photos(tmp_path / "photos", 12)).glob("*/*"))
    (tmp_path / "photos/.DS_Store").write_text("x")
    labels = [path.parent.name for path in paths]
    pd.DataFrame({"image": [path.relative_to(tmp_path) for path in paths], "label": labels}).to_csv(
        tmp_path / "paths.csv", index=False
    )
    pd.DataFrame({"image": [{"bytes": path.read_bytes(), "path": None} for path in paths], "label": labels}).to_parquet(
        tmp_path / "bytes.parquet"
    )
    monkeypatch.chdir("/")
    for number, name in enumerate(["photos", "photos/*/*.png", "paths.csv", "bytes.parquet"]):
        train(tmp_path / str(number), TASK, bases, str(tmp_path / name), max_steps=3)
        assert_same_weights(tmp_path / str(number), tmp_path / "0")
    Image.new("RGB", (9, 9)).save(paths[0])
    with pytest.raises(InputError, match=r"the rows of data\.train"):
        train(tmp_path / "2", TASK, bases, str(tmp_path / "paths.csv"), max_steps=4)


def test_an_image_is_the_same_however_it_was_saved(resnet):
    grey = Image.open(io.BytesIO(shapes(3)[2]["image"])).convert("L")
    (turned := Image.Exif())[274] = 6

    rows = [
        saved(grey),
        saved(grey.convert("RGBA")),
        saved(grey.convert("P"), "GIF"),
        saved(grey.convert("CMYK"), "TIFF"),
    ]
    rows += [saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), saved(grey.rotate(90), exif=turned)]
    rows += [saved(grey.convert("I"), "TIFF"), saved(Image.fromarray(np.asarray(grey, np.float32) / 255), "TIFF")]
    found = [row["probability"] for row in scarabs.load(resnet.model_dir).predict([{"image": row} for row in rows])]
    assert found == pytest.approx(found[:1] * 8, abs=1e-6)


def test_an_unreadable_image_is_named_or_skipped(bases, tmp_path):
    photos = write_photos(tmp_path / "photos", 12)
    broken = tmp_path / "photos/ring/03.png"
    broken.write_bytes(broken.read_bytes()[:300])
    with pytest.raises(InputError, match=r"ring/03\.png.*cannot decode"):
        train(tmp_path / "run", TASK, bases, photos, max_steps=1)
    result = train(tmp_path / "run", TASK, bases, photos, {"skip_bad_rows": True}, max_steps=1)
    assert result.skipped_rows == {"train": 1}
    model = scarabs.load(result.model_dir)
    assert [row["image"] for row in model.predict(photos, skip_bad_rows=True) if row["prediction"] is None] == [
        str(broken)
    ]
    for cell, words in {
        str(tmp_path / "gone.png"): "does not exist",
        "http://127.0.0.1:9/a.png": "not fetched",
        None: "not an image",
    }.items():
        with pytest.raises(InputError, match=f"row 2, column 'image': .*{words}"):
            model.predict([{"image": f"{photos}/ring/00.png"}, {"image": cell}])


def test_a_size_that_the_model_cannot_take_is_refused(bases, tmp_path):
    with pytest.raises(InputError, match=r"data\.image_size"):
        train(tmp_path, TASK, bases, shapes(6), {"image_size": 48})


@pytest.mark.parametrize("kind", ["crop", "flip", "colour"])
def test_augmentation_follows_the_row_and_the_epoch(kind):
    pixels, rows = (
        torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)).expand(16, -1, -1, -1) * 255,
        np.arange(16),
    )
    changed = augmented(pixels, [kind], rows, 1, 0)
    torch.testing.assert_close(augmented(pixels[:3], [kind], rows[5:8], 1, 0), changed[5:8])
    assert len(changed.unique(dim=0)) > 1
    assert not torch.equal(augmented(pixels, [kind], rows, 1, 1), changed)


def test_an_adapter_leaves_batch_statistics_alone(resnet, bases, tmp_path):
    rows, model = (
        [row | {"label": row["label"][::-1]} for row in shapes(30, side=9)],
        {"name": resnet.model_dir, "lora": {}},
    )
    result = train(tmp_path, TASK, bases, rows, {"valid": rows}, model, max_steps=10)
    assert scarabs.load(result.model_dir).evaluate(rows) == pytest.approx(result.metrics["valid"], rel=1e-3)


def test_no_image_is_passed_over_and_splits_are_no_classes(bases, tmp_path):
    photos = Path(write_photos(tmp_path / "all/train", 6))
    (photos / "ring/00.png").rename(photos / "ring/_DSC0001.PNG")
    (photos / "cross").rename(photos / "_background")
    model = scarabs.load(train(tmp_path / "run", TASK, bases, str(photos), max_steps=0).model_dir)
    assert (len(model.predict(photos)), model.model.config.id2label[0]) == (6, "_background")
    shutil.copytree(photos, tmp_path / "all/test")
    result = train(tmp_path / "other", TASK, bases, str(tmp_path / "all"), max_steps=0)
    assert scarabs.load(result.model_dir).model.config.id2label == model.model.config.id2label


@pytest.mark.parametrize("kind", ["EfficientNet", "ConvNext", "Bit", "MobileViT"])
def test_resizing_and_scaling_together_are_the_processors_own_work(kind):
    own, image = getattr(transformers, f"{kind}ImageProcessorPil")(), Image.open(io.BytesIO(shapes(1)[0]["image"]))
    (factors, offsets), expected = Processor(own, 3).scaling, own(image)["pixel_values"][0].transpose(1, 2, 0)
    np.testing.assert_allclose(Processor(own, 3).resized(image) * factors + offsets, expected, atol=1e-4)


def saved(image, format="PNG", **keys):
    image.save(file := io.BytesIO(), format, **keys)
    return file.getvalue()


def seen_by(model_dir):
    """A function from a file's bytes to the 32 x 32 pixels that the model gets."""
    task = load_task(Place.of(model_dir))

    def seen(content):
        (chunk,) = Piece(MemoryTable(pa.table({"image": [content]}), "rows")).chunks()
        pixels = task.encoder.encode(chunk, "predict")["pixels"][0].as_py()
        return np.frombuffer(pixels, np.uint8).reshape(task.encoder.processor.shape).astype(int)

    return seen


@pytest.fixture(scope="module")
def vit(bases, tmp_path_factory):
    return train(tmp_path_factory.mktemp("vit"), TASK, bases, shapes(9), max_steps=1).model_dir


RAMP = np.arange(32 * 32).reshape(32, 32) % 256
COLOURS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


def scan(levels, kind=np.uint16, format="TIFF", **keys):
    return saved(Image.fromarray(levels.astype(kind)), format, **keys)


@pytest.mark.parametrize(
    ("kind", "factor", "shift", "scale"),
    [
        (np.uint16, 1, 1, [0, 511]),
        (np.uint16, 16, 0, [0, 4095]),
        (np.uint16, 1, 30_000, [30_000, 30_255]),
        (np.int32, 8, -1000, [-1000, 1040]),
        (np.float32, 1 / 256, 0, [0, 1]),
        (np.float32, 4, 0, [0, 1023]),
    ],
)
def test_scans_share_one_scale_which_the_model_keeps(kind, factor, shift, scale, bases, tmp_path):
    bright, dark = RAMP * factor + shift, RAMP // 2 * factor + shift
    rows = [{"image": scan(bright, kind), "label": "bright"}, {"image": scan(dark, kind), "label": "dark"}] * 2
    seen = seen_by(train(tmp_path, TASK, bases, rows, {"valid": rows}, max_steps=0).model_dir)
    for levels in bright, dark, RAMP * factor, bright * 2:
        np.testing.assert_allclose(seen(scan(levels, kind))[..., 0], np.interp(levels, scale, [0, 255]), atol=0.51)


def test_a_scan_of_a_kind_that_training_lacked_has_its_types_scale_or_is_refused(vit):
    seen = seen_by(vit)
    assert seen(scan(RAMP, format="PNG")).max() == seen(scan(RAMP + 1, format="PNG")).max() == 1
    with pytest.raises(InputError, match="levels run from 0 to 2550"):
        seen(scan(RAMP * 10, np.float32))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_every_orientation_is_turned_as_pillow_turns_it(format, vit):
    seen = seen_by(vit)
    for orientation in range(1, 9):
        (tags := Image.Exif())[274] = orientation
        content = saved(Image.fromarray(COLOURS), format, exif=tags)
        np.testing.assert_array_equal(seen(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("resolution", [b"72\0\0", b"1\0\0\0", b"\0\0\0\0"])
def test_a_rotated_jpeg_whose_resolution_is_text_is_read(resolution, vit):
    entries = [(274, 3, 1, b"\6\0\0\0"), (282, 2, resolution.index(0) + 1, resolution), (296, 3, 1, b"\2\0\0\0")]
    tags = b"Exif\0\0II*\0\x08\0\0\0\3\0" + b"".join(struct.pack("<HHI4s", *entry) for entry in entries) + bytes(4)
    seen, image = seen_by(vit), Image.fromarray(COLOURS)
    np.testing.assert_array_equal(seen(saved(image, "JPEG", exif=tags)), np.rot90(seen(saved(image, "JPEG")), -1))
    if resolution.startswith(b"72"):  # Pillow itself opens no other
        content = saved(image, "JPEG", exif=tags)
        rows = scarabs.load(vit).predict([{"image": Image.open(io.BytesIO(content))}])
        assert rows[0]["probability"] == scarabs.load(vit).predict([{"image": content}])[0]["probability"]


def test_transparency_is_laid_on_white_as_by_the_saved_processor(vit):
    seen, processor = seen_by(vit), AutoImageProcessor.from_pretrained(vit, backend="pil")
    image = Image.fromarray(np.dstack([COLOURS, RAMP.astype(np.uint8)]))
    palette = Image.fromarray(COLOURS).quantize(4)
    contents = [saved(image), saved(image.convert("LA")), saved(image, "TIFF"), saved(image, "WEBP", lossless=True)]
    contents += [saved(palette, "GIF", transparency=1), saved(palette, transparency=bytes([0, 90, 200, 255]))]
    contents += [saved(image.convert("L"), transparency=100), saved(image.convert("RGB"), transparency=(0, 0, 0))]
    for content in contents:
        theirs = processor(Image.open(io.BytesIO(content)), do_rescale=False, do_normalize=False)["pixel_values"][0]
        np.testing.assert_array_equal(seen(content), np.moveaxis(theirs, 0, -1))
    assert seen(contents[0])[0, 0].tolist() == [255] * 3


def test_white_drawings_get_a_black_background(bases, tmp_path):
    drawing = saved(Image.fromarray(np.dstack([np.full_like(COLOURS, 255), RAMP.astype(np.uint8)])))
    rows = [{"image": drawing, "label": label} for label in "abab"]
    seen = seen_by(train(tmp_path, TASK, bases, rows, {"valid": rows}, max_steps=0).model_dir)
    np.testing.assert_array_equal(seen(drawing)[..., 0], RAMP)


def test_a_colour_profile_is_followed(vit):
    seen, image = seen_by(vit), Image.fromarray(COLOURS)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    for profile in srgb, b"damaged":
        np.testing.assert_array_equal(seen(saved(image, icc_profile=profile)), COLOURS)
    for stored in image, image.convert("RGBA"), image.quantize(9):
        expected = np.asarray(stored.convert("RGB"))[..., ::-1]
        np.testing.assert_allclose(seen(saved(stored, icc_profile=swapped)), expected, atol=1)


def test_pages_frames_and_inverted_tiffs_show_what_a_viewer_shows(vit):
    seen, grey, other = seen_by(vit), Image.fromarray(RAMP.astype(np.uint8)), Image.new("L", (32, 32), 9)
    contents = [saved(grey, format, save_all=True, append_images=[other]) for format in ("GIF", "TIFF", "PNG")]
    contents += [saved(other, save_all=True, append_images=[grey, other], default_image=True)]
    contents += [saved(grey, "TIFF", tiffinfo={262: 0}), scan(65535 - RAMP * 257, tiffinfo={262: 0})]
    contents += [scan(1 - RAMP / 255, np.float32, tiffinfo={262: 0}), scan(RAMP * 257, format="PPM")]
    for content in contents:
        np.testing.assert_array_equal(seen(content)[..., 0], RAMP)


def test_a_model_of_the_last_release_sees_the_pixels_that_it_learnt_from():
    seen = seen_by(ROOT / "tests/fixtures/tasks-1/image_classification")
    assert seen(saved(Image.new("RGBA", (32, 32), (7, 7, 7, 0)))).max() == 7
    assert [seen(scan(np.full((32, 32), level))).max() for level in (255, 256)] == [255, 1]


def write_batches(folder, count=8):
    rows = []
    for number, row in enumerate(shapes(count)):
        (path := folder / f"batch_{number % 2}/{number}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(row["image"])
        rows.append({"file_name": str(path.relative_to(folder)), "label": row["label"]})
    return pd.DataFrame(rows)


@pytest.mark.parametrize("layout", ["csv", "jsonl", "parquet", "bare names", "backslashes", "one for each batch"])
def test_a_metadata_file_gives_the_labels(layout, tmp_path):
    frame = write_batches(tmp_path)
    expected = {str(tmp_path / name): label for name, label in frame.to_numpy()}
    bare = frame.assign(file_name=frame.file_name.str[8:])
    if layout == "jsonl":
        frame.to_json(tmp_path / "metadata.jsonl", orient="records", lines=True)
    elif layout == "parquet":
        frame.to_parquet(tmp_path / "metadata.parquet")
    elif layout == "one for each batch":
        for batch in 0, 1:
            bare[batch::2].to_csv(tmp_path / f"batch_{batch}/metadata.csv", index=False)
    else:
        windows = frame.assign(file_name=frame.file_name.str.replace("/", "\\"))
        {"csv": frame, "bare names": bare, "backslashes": windows}[layout].to_csv(tmp_path / "metadata.csv")
    for path, count in (tmp_path, 8), (tmp_path / "*/*.png", 8), (tmp_path / "batch_1", 4):
        (source,) = open_sources(path, "data.train", Reading(), "images")
        found = {row["image"]: row["label"] for row in source.table.to_pylist()}
        assert len(found) == count
        assert found.items() <= expected.items()


def test_metadata_trains_and_its_gaps_are_named(bases, tmp_path):
    frame, metadata = write_batches(tmp_path / "photos"), tmp_path / "photos/metadata.csv"
    frame.to_csv(metadata, index=False)
    for number, path in enumerate([metadata.parent, metadata]):
        model = scarabs.load(train(tmp_path / str(number), TASK, bases, str(path), max_steps=0).model_dir)
        assert set(model.model.config.id2label.values()) == set(frame.label)
    gone = pd.DataFrame([{"file_name": "batch_0/gone.png", "label": "ring"}])
    for rows, words in [
        (frame[1:], r"batch_0/0\.png.*label"),
        (pd.concat([frame, gone]), r"gone\.png: it does not exist"),
        (pd.concat([frame, frame[:1].assign(label="other")]), r"metadata\.csv, row 9 lists 'batch_0/0\.png' again"),
        (frame.rename(columns={"label": "kind"}), "no column 'label'.*'kind'"),
    ]:
        rows.to_csv(metadata, index=False)
        with pytest.raises(InputError, match=words):
            train(tmp_path / "run", TASK, bases, str(metadata.parent), max_steps=0)
