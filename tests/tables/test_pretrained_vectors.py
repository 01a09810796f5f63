"""`data.vectors`: from a file of vectors to a model that knows ids which it never saw."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import scarabs
from scarabs import InputError
from scarabs.tables.features.vector_files import read_pretrained
from tests.helpers import fit, invoke, job, labelled, train

VECTORS = np.random.default_rng(0).normal(3, 1, size=(400, 4)).astype(np.float32)
IDS = np.arange(1000, 1400)
WIDE = pd.DataFrame(VECTORS, pd.Index(IDS, name="sku"), ["a", "b", "c", "d"])
LISTS = pd.DataFrame({"title": "x", "item": IDS, "vector": list(VECTORS)})
LINES = "".join(f"{item} {' '.join(map(str, vector))} \n" for item, vector in zip(IDS, VECTORS, strict=True))
FILES = {
    "lists.parquet": LISTS.to_parquet,
    "lists.jsonl": lambda path: LISTS.to_json(path, orient="records", lines=True, double_precision=15),
    "printed.csv": LISTS.to_csv,
    "wide.csv": WIDE.to_csv,
    "commas.csv": lambda path: WIDE.to_csv(path, sep=";", decimal=","),
    "bare.txt": lambda path: WIDE.to_csv(path, sep="\t", header=False),
    "numbered.csv": WIDE.set_axis(range(4), axis=1).to_csv,
    "unnamed.csv": WIDE.rename_axis(None).to_csv,
    "index.parquet": WIDE.rename_axis(None).set_axis(IDS.astype(str)).to_parquet,
    "word2vec.vec": lambda path: path.write_text(f"400 4\n{LINES}", newline="\r\n"),
    "glove.txt.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
}


def log(items, seed=0):
    """A click depends on the item's vector alone."""
    random = np.random.default_rng(seed)
    item = random.choice(items, 900)
    return pd.DataFrame({"item": IDS[item], "y": random.logistic(size=900) < 3 * (VECTORS[item, 0] - VECTORS[item, 2])})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It saw items 0 to 199, and its file had those up to 299. That file is gone."""
    folder = tmp_path_factory.mktemp("vectors")
    LISTS[:300].to_parquet(folder / "items.parquet")
    data = {"train": log(range(200)), "labels": ["y"], "vectors": {"item": folder / "items.parquet"}}
    result = train(folder / "run", data, epochs=4, learning_rate=0.03)
    (folder / "items.parquet").unlink()
    return shutil.move(result.model_dir, folder / "moved")


def auc(model, rows):
    return roc_auc_score(rows.y, scarabs.load(model).predict(rows).probability)


def test_predict_does_not_replace_the_vectors(tmp_path):
    LISTS.to_parquet(vectors := tmp_path / "items.parquet")
    log(range(200)).to_csv(rows := tmp_path / "rows.csv", index=False)
    result = train(tmp_path / "run", {"train": rows, "labels": ["y"], "vectors": {"item": vectors}}, max_steps=1)
    for model in result.model_dir, shutil.copytree(result.model_dir, tmp_path / "copy"):
        assert "would replace the model's own data" in invoke("predict", model, rows, "-o", vectors).stderr
    assert pd.read_parquet(vectors).columns.equals(LISTS.columns)


@pytest.mark.parametrize("name", FILES)
def test_each_form_of_file_gives_the_same_vectors(name, tmp_path):
    FILES[name](tmp_path / name)
    found = read_pretrained("item", str(tmp_path / name), True)
    assert found.values.to_pylist() == list(map(str, IDS))
    np.testing.assert_allclose(found.matrix, VECTORS, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.vec", "3 2\np 1 2\nq 3 4\n", "has 2 vectors, but its first line says 3"),
        ("a.vec", "p 1 2\nq 3\n", "line 2 is not an id and 2 numbers"),
        ("a.vec", "p 1.5 2.5\nq 3.5 4.5 5.5\n", "line 2 is not an id and 2 numbers"),
        ("a.csv", "item,a,b\np,1,2\np,1,3\n", "two different vectors for the id 'p'"),
        ("a.csv", "item,a,b\np,1,2\nq,,3\n", "row 2, column 'a': the vector lacks a number"),
        ("a.csv", "item,a,title\np,1,Heat\n", "column 'title': 'Heat' is not a number"),
        ("a.csv", "a,b\n0.5,1.5\n0.25,2.5\n", "these are fractions, and not ids"),
        ("a.csv", "item,a,b\nP,1,2\n", "No value of 'item' has a vector.* such as 'p', and the file such as 'P'"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        fit(labelled(item=["p", "q"] * 5), vectors={"item": tmp_path / name})


def test_ids_that_training_never_saw_are_ranked_by_their_vectors(trained, capsys):
    assert auc(trained, log(range(200, 300), 1)) > 0.9
    assert "unknown or empty" not in capsys.readouterr().err
    assert auc(trained, log(range(300, 400), 1)) == 0.5
    assert "unknown or empty in 100%" in capsys.readouterr().err
    few = scarabs.load(trained).predict([{"item": 1250}])[0]["probability"]
    assert few == pytest.approx(scarabs.load(trained).predict(LISTS[250:251]).probability[250])
    assert "items.parquet" not in json.dumps(json.loads((trained / "preprocessing.json").read_text()))


def test_a_history_that_shares_the_table_gets_the_mean_of_its_items_vectors(tmp_path):
    LISTS.to_parquet(tmp_path / "items.parquet")
    rows = labelled(item=[1000, 1001, 1002, 1003], past=[[1005, 7, 1006], [], [7], [1000]])
    features = {"past": {"kind": "sequence", "share": "item"}}
    _, values = fit(rows, features=features, vectors={"item": tmp_path / "items.parquet"})[0].features.encode(rows)
    centred = VECTORS - VECTORS.mean(0)
    scaled = centred / centred.std()
    expected = np.hstack([scaled[:4], [scaled[5:7].mean(0), [0] * 4, [0] * 4, scaled[0]]])
    np.testing.assert_allclose(values, expected, atol=1e-5)


def test_a_later_run_may_bring_more_ids_but_no_other_space(trained, tmp_path):
    data = {"train": log(range(200)), "labels": ["y"], "vectors": {"item": tmp_path / "items.csv"}}
    later = job(tmp_path / "run", data, str(trained), max_steps=0)
    WIDE[["b", "a", "d", "c"]].to_csv(tmp_path / "items.csv")
    with pytest.raises(InputError, match="are unlike the trained model's"):
        scarabs.train(later)
    WIDE[280:].to_csv(tmp_path / "items.csv")
    model, known = scarabs.train(later).model_dir, log(range(300), 1)
    assert auc(model, log(range(300, 400), 1)) > 0.9
    pd.testing.assert_frame_equal(scarabs.load(model).predict(known), scarabs.load(trained).predict(known))


def test_a_changed_file_is_not_taken_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = job("run", {"train": log(range(200)), "labels": ["y"], "vectors": {"item": "items.csv"}}, max_steps=1)
    WIDE.to_csv("items.csv")
    scarabs.train(keys)
    assert f"item: {tmp_path}/items.csv" in (tmp_path / "run" / "job.yaml").read_text()
    (WIDE**2).to_csv("items.csv")
    with pytest.raises(InputError, match="holds a different job"):
        scarabs.train(keys)
