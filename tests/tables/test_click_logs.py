"""The defaults of `ctr` on many rows. Here a few hundred count as many."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score

import scarabs
from scarabs.commands.sweep.space import default_space
from scarabs.core.job_file import load_job
from scarabs.simulate import click_log
from scarabs.tables import click_logs
from tests.helpers import assert_same_weights, last_checkpoint, tensors_in, weights

ROWS = click_log(900, users=20, items=30).drop_columns(["time"])
TABLE = "embedding.table.weight"


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr(click_logs, "FROM_ROWS", 500)


def job(folder, rows=600, model=None, **train):
    data = {"train": ROWS.slice(0, rows), "valid": ROWS.slice(600), "labels": ["click"]}
    train, cluster = {"report": False, "precision": "fp32", **train}, {"workers": 0, "cpus_per_worker": 1}
    return {
        "task": "ctr",
        "output_dir": str(folder),
        "data": data,
        "model": model or {},
        "train": train,
        "cluster": cluster,
    }


def settled(folder, *arguments, **keys):
    scarabs.train(job(folder, *arguments, max_steps=1, **keys))
    return load_job(folder / "job.yaml")


@pytest.mark.parametrize(
    "keys",
    [
        {"rows": 400},
        {"learning_rate": 1e-3},
        {"model": {"name": "deepfm"}},
        {"model": {"config": {"batch_norm": True}}},
    ],
    ids=str,
)
def test_a_small_log_and_a_tuned_job_keep_adamw(keys, tmp_path):
    found = settled(tmp_path, **keys)
    assert (found.train.optimizer, found.train.average_weights, found.model.config["input_norm"]) == (
        "adamw",
        None,
        False,
    )


def test_other_keys_change_only_themselves(tmp_path):
    keys = {"batch_size": 50, "embedding_l2": 0.001, "embedding_update": "lazy", "schedule": "cosine"}
    found = settled(tmp_path, model={"config": {"dropout": 0.1, "embedding_size": 4}}, **keys)
    assert found.train.optimizer == "muon" and {key: getattr(found.train, key) for key in keys} == keys
    assert [found.model.config[key] for key in ("dropout", "embedding_size", "input_norm")] == [0.1, 4, True]


@pytest.mark.parametrize(
    ("rows", "batch_size", "epochs"), [(8000, 64, 8), (8000, 128, 8), (8000, 640, 32), (2_000_000, 8192, 4)]
)
def test_a_large_batch_leaves_enough_steps(rows, batch_size, epochs, tmp_path):
    assert click_logs.loop_defaults(load_job(job(tmp_path, batch_size=batch_size)), rows)["epochs"] == epochs


@pytest.mark.parametrize(("rows", "batch_size"), [(100, 32), (8000, 128), (80_000, 1024), (10**8, 2048)])
def test_the_batch_size_follows_the_rows(rows, batch_size, tmp_path):
    assert click_logs.step_defaults(load_job(job(tmp_path)), rows)["batch_size"] == batch_size


def test_what_only_pairs_of_ids_tell_is_learnt(tmp_path):
    random = np.random.default_rng(0)
    user, item = random.integers(300, size=(2, 8000))
    chance = np.where(user % 2 == item % 2, 0.8, 0.2)  # so every user and item has the same rate
    rows = pa.table({"user_id": user, "item_id": item, "click": random.random(len(user)) < chance})
    keys = job(tmp_path, model={"config": {"hidden_units": [32]}})
    keys["data"] |= {"train": rows.slice(0, 6000), "valid": rows.slice(6000)}
    best = roc_auc_score(rows["click"][6000:], chance[6000:])
    assert scarabs.train(keys).metrics["valid"]["roc_auc"] > best - 0.03


def test_rare_positives_are_learnt_from_ids(tmp_path):
    random = np.random.default_rng(0)
    item = random.integers(300, size=12_000)
    rows = pa.table({"item_id": item, "click": random.random(len(item)) < np.where(item % 10 == 0, 0.1, 0.001)})
    keys = job(tmp_path, model={"name": "deepfm", "config": {"hidden_units": [16]}}, metric="log_loss")
    keys["data"] |= {"train": rows.slice(0, 8000), "valid": rows.slice(8000)}
    result = scarabs.train(keys)
    rate = rows["click"].to_numpy()[:8000].mean()
    assert load_job(tmp_path / "job.yaml").train.embedding_l2 == pytest.approx(0.25 * rate * (1 - rate), rel=0.05)
    assert result.metrics["valid"]["normalized_entropy"] < 0.85


def test_the_default_search_stays_with_the_optimizer_that_its_rates_are_for(tmp_path):
    space = default_space(load_job(job(tmp_path)), settled(tmp_path))
    assert space["train.optimizer"].categories == ["muon"]


def test_it_learns_resumes_exactly_and_can_be_updated(tmp_path):
    class Stop(scarabs.Callback):
        def on_step(self, run):
            if run.step == 14 and not stops:
                stops.append(run.step)
                raise KeyboardInterrupt

    result, stops = scarabs.train(job(tmp_path / "whole", batch_size=100)), []
    found = scarabs.load(result.model_dir).predict(ROWS.slice(600))
    auc = roc_auc_score([row["click"] for row in found], [row["probability"] for row in found])
    assert result.metrics["valid"]["roc_auc"] == pytest.approx(auc) and auc > 0.65 and result.steps <= 8 * 6
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(scarabs.core.plugins.CALLBACKS, "stop", Stop)
        scarabs.train(job(tmp_path / "broken", batch_size=100, callbacks=["stop"]))
    assert scarabs.train(job(tmp_path / "broken", batch_size=100)).resumed_from_step == 12
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    updated = scarabs.train(job(tmp_path / "next", model={"name": result.model_dir}, max_steps=2))
    assert updated.start["roc_auc"] == pytest.approx(auc, abs=1e-3)


@pytest.mark.parametrize("sharding", ["replicated", "rows"])
def test_the_saved_table_is_the_average_of_the_trained_ones(sharding, tmp_path):
    trained, keys = (
        [],
        {"optimizer": "muon", "schedule": "constant", "average_weights": 0.9, "embedding_sharding": sharding},
    )
    for steps in (1, 2, 3):
        keys_of_job = job(tmp_path, max_steps=steps, **keys)
        keys_of_job["data"] |= {"valid": None, "valid_fraction": 0}
        scarabs.train(keys_of_job)
        trained.append(tensors_in(last_checkpoint(tmp_path), "optimizer")[f"{TABLE}/unaveraged"])
    expected = trained[0].lerp(trained[1], 1 / 1.8).lerp(trained[2], 1 / 2.7)
    torch.testing.assert_close(weights(tmp_path)[TABLE], expected)
