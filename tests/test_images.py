import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from transformers import pipeline

import scarabs
from scarabs import InputError
from scarabs.images.augment import augmented
from scarabs.images.processor import Processor
from scarabs.simulate import shapes
from tests.helpers import assert_same_weights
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

    def saved(image, format="PNG", **keys):
        image.save(file := io.BytesIO(), format, **keys)
        return {"image": file.getvalue()}

    rows = [
        saved(grey),
        saved(grey.convert("RGBA")),
        saved(grey.convert("P"), "GIF"),
        saved(grey.convert("CMYK"), "TIFF"),
    ]
    rows += [saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), saved(grey.rotate(90), exif=turned)]
    rows += [saved(grey.convert("I"), "TIFF"), saved(Image.fromarray(np.asarray(grey, np.float32) / 255), "TIFF")]
    found = [row["probability"] for row in scarabs.load(resnet.model_dir).predict(rows)]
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
    write_photos(tmp_path / "all/test", 3)
    with pytest.raises(InputError, match="The classes would be 'test', 'train'"):
        train(tmp_path / "other", TASK, bases, str(tmp_path / "all"))


@pytest.mark.parametrize("kind", ["EfficientNet", "ConvNext", "Bit", "MobileViT"])
def test_resizing_and_scaling_together_are_the_processors_own_work(kind):
    own, image = getattr(transformers, f"{kind}ImageProcessorPil")(), Image.open(io.BytesIO(shapes(1)[0]["image"]))
    (factors, offsets), expected = Processor(own, 3).scaling, own(image)["pixel_values"][0].transpose(1, 2, 0)
    np.testing.assert_allclose(Processor(own, 3).resized(image) * factors + offsets, expected, atol=1e-4)
