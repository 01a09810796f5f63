"""Labels and targets in forms that would otherwise be lost, or give the wrong best model."""

import json
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import scarabs
from tests.helpers import assert_same_weights
from tests.tasks import train


def test_short_targets_choose_the_model_that_writes_them(bases, tmp_path):
    rows = [{"source": f"The {word} found a key", "target": word} for word in ("fox", "owl", "goat")] * 8
    result = train(tmp_path, "seq2seq", bases, rows, {"valid": rows[:3]}, max_steps=60, eval_every=15)
    assert result.metrics["valid"]["bleu"] == 0
    assert [row["prediction"] for row in scarabs.load(result.model_dir).predict(rows[:3])] == ["fox", "owl", "goat"]


@pytest.mark.parametrize("name", ["train_labels.csv", "image_labels.csv"])
def test_a_table_of_any_name_labels_the_images_beside_it(name, bases, tmp_path):
    rows = [
        {"file_name": f"batch{at % 2}/{colour}{at}.png", "label": colour}
        for colour in ("red", "blue")
        for at in range(4)
    ]
    for row in rows:
        (tmp_path / "images" / row["file_name"]).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), row["label"]).save(tmp_path / "images" / row["file_name"])
    pd.DataFrame(rows).to_csv(tmp_path / "images" / name, index=False)
    result = train(tmp_path / "run", "image_classification", bases, str(tmp_path / "images"), max_steps=1)
    assert set(json.loads(Path(result.model_dir, "config.json").read_text())["label2id"]) == {"red", "blue"}


def test_doccanos_relations_are_triples(bases, tmp_path):
    entities = [
        {"id": 7, "start_offset": 4, "end_offset": 7, "label": "animal"},
        {"id": 8, "start_offset": 16, "end_offset": 19, "label": "thing"},
    ]
    row = {"text": "The fox found a key", "entities": entities}
    forms = {
        "relations": [{"from_id": 7, "to_id": 8, "type": "found"}],
        "triples": [{"subject": "fox", "predicate": "found", "object": "key"}],
    }
    for name, cell in forms.items():
        train(tmp_path / name, "information_extraction", bases, [row | {name: cell}] * 6, max_steps=2)
    assert_same_weights(tmp_path / "relations", tmp_path / "triples")
