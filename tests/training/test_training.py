import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import scarabs
from scarabs import InputError, TrainingError
from scarabs.core.job_file import load_job
from scarabs.data.formats import text
from scarabs.tables.model_source import LAZY_FROM_ROWS
from tests.helpers import assert_same_weights, job, labelled, logged, losses, snapshot, train, weights


def test_reported_metrics_are_the_saved_models_on_every_row(trained, files):
    model = scarabs.load(trained.model_dir)
    for split in ("valid", "test"):
        rows = pd.DataFrame(model.predict(files[split]))
        expected = {
            "roc_auc": roc_auc_score(rows.click, rows.probability),
            "log_loss": log_loss(rows.click, rows.probability),
            "pr_auc": average_precision_score(rows.click, rows.probability),
            "normalized_entropy": log_loss(rows.click, rows.probability)
            / log_loss(rows.click, [rows.click.mean()] * len(rows)),
            "calibration": rows.probability.sum() / rows.click.sum(),
        }
        assert trained.metrics[split] == pytest.approx(expected | {"rows": pq.read_metadata(files[split]).num_rows})
    assert trained.metrics["test"]["roc_auc"] > 0.65  # ten seeds give 0.655 to 0.695 on these 292 rows


def test_a_run_leaves_its_result_and_curves(trained):
    folder = Path(trained.output_dir)
    result = json.loads((folder / "result.json").read_text())
    assert (result["steps"], result["resumed_from_step"], result["valid"]) == (76, 0, trained.metrics["valid"])
    assert result["examples_per_second"] == pytest.approx(4 * 2305 / result["train_seconds"])
    assert [step for step, _ in logged(folder)] == [50, 76]
    assert [step for step, _ in logged(folder, "valid_roc_auc")] == [19, 38, 57, 76]
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses(folder))


def test_the_written_job_trains_the_same_model(trained, tmp_path):
    written = load_job(Path(trained.output_dir) / "job.yaml", [f"output_dir={tmp_path}"])
    assert written.data.features["item_history"].share == "item"
    assert (written.train.embedding_update, written.model.config["dropout"]) == ("dense", 0)
    scarabs.train(written)
    assert_same_weights(tmp_path, trained.output_dir)


@pytest.mark.parametrize("update", ["dense", "lazy"])
def test_accumulation_gives_the_gradient_of_one_batch(files, tmp_path, update):
    for size in (128, 37):
        train(tmp_path / str(size), files, max_steps=25, log_every=1, micro_batch_size=size, embedding_update=update)
    np.testing.assert_allclose(losses(tmp_path / "37"), losses(tmp_path / "128"), atol=1e-5)


@pytest.fixture(scope="module")
def linear_auc(files):
    known, held_out = (pd.read_parquet(files[split]) for split in ("train", "valid"))
    columns = ["user_id", "item", "device", "position"]
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression()).fit(known[columns], known.click)
    return roc_auc_score(held_out.click, model.predict_proba(held_out[columns])[:, 1])


@pytest.mark.parametrize(
    "keys",
    [
        *({"model": name} for name in ("dnn", "deepfm", "dcnv2")),
        *({"optimizer": name} for name in ("adagrad", "sgd", "lion")),
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"schedule": "cosine", "warmup_steps": 10},
        {"embedding_update": "lazy", "config": {"batch_norm": True, "dropout": 0.1}},
    ],
    ids=str,
)
def test_each_choice_learns(files, linear_auc, tmp_path, keys):
    assert train(tmp_path, files, epochs=8, batch_size=64, **keys).metrics["valid"]["roc_auc"] > linear_auc - 0.03


def test_large_tables_are_updated_lazily_and_the_job_says_so(files, tmp_path):
    features = {"user_id": {"kind": "category", "hash_buckets": LAZY_FROM_ROWS}}
    train(tmp_path, files | {"features": features}, max_steps=2, precision="auto")
    written = load_job(tmp_path / "job.yaml").train
    assert written.embedding_update == "lazy"
    assert written.precision in ("bf16", "fp32")


def test_early_stopping_keeps_the_best_model(files, tmp_path):
    result = train(
        tmp_path, files, epochs=50, early_stopping=3, learning_rate=0.05, schedule="constant", embedding_l2=0
    )
    best_step, best = max(logged(tmp_path, "valid_roc_auc"), key=lambda point: point[1])
    assert (result.best_step, result.steps) == (best_step, best_step + 3 * 19)
    assert scarabs.load(result.model_dir).evaluate(files["valid"])["roc_auc"] == pytest.approx(best)
    kept = {int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()}
    assert kept == {best_step, result.steps - 19, result.steps}


def test_without_validation_the_last_model_is_kept(files, tmp_path):
    result = train(tmp_path, {"train": files["train"], "labels": ["click"], "valid_fraction": 0})
    assert result.metrics == {}
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), weights(tmp_path))


def test_validation_with_one_class_falls_back_to_log_loss(clicks, tmp_path):
    valid = clicks.filter(pc.field("click") == 1)[:20]
    result = train(tmp_path, {"train": clicks, "valid": valid, "labels": ["click"]}, epochs=3)
    assert result.metrics["valid"]["roc_auc"] is None
    assert result.metrics["valid"]["log_loss"] == min(loss for _, loss in logged(tmp_path, "valid_log_loss"))


def test_a_diverging_run_stops_and_names_the_step(files, tmp_path):
    keys = {"optimizer": "sgd", "learning_rate": 1e12, "max_grad_norm": 0}
    steps = []
    for log_every in (1, 1000):
        with pytest.raises(TrainingError, match=r"loss became \w+ at step \d+.*train\.learning_rate") as stop:
            train(tmp_path / str(log_every), files, log_every=log_every, **keys)
        steps.append(int(re.search(r"step (\d+)", str(stop.value))[1]))
    assert steps == [len(losses(tmp_path / "1")) + 1] * 2
    assert not (tmp_path / "1/model").exists()
    assert train(tmp_path / "1", files).steps == 19  # nothing was saved, so another job may take the folder


def vocabulary_of(result, column):
    return set(scarabs.load(result.model_dir)._task.encoder.features.vocabularies[column].values.to_pylist())


def test_held_out_rows_are_seeded_and_kept_out_of_the_vocabulary(tmp_path, monkeypatch):
    table, features = labelled(a=[f"r{row}" for row in range(500)]), {"a": "category"}
    table.to_pandas().to_csv(tmp_path / "rows.csv", index=False)
    monkeypatch.setattr(text, "BLOCK_BYTES", 700)
    runs = [(table, 1), (str(tmp_path / "rows.csv"), 1), (table, 2)]
    results = [
        train(tmp_path / str(number), {"train": rows, "labels": ["y"], "features": features}, seed=seed)
        for number, (rows, seed) in enumerate(runs)
    ]
    whole, cut_up, reseeded = (vocabulary_of(result, "a") for result in results)
    assert (results[0].metrics["valid"]["rows"], len(whole)) == (50, 450)
    assert whole == cut_up != reseeded


@pytest.mark.parametrize("written", [lambda day: f"2025-01-{day:02d}", lambda day: day * 10**10])
def test_split_by_holds_out_the_latest_rows(tmp_path, written):
    days = np.random.default_rng(0).permutation(np.arange(400) // 20 + 1)
    table = labelled(day=[written(day) for day in days], a=[f"d{day}" for day in days])
    result = train(tmp_path, {"train": table, "labels": ["y"], "split_by": "day", "ignore": ["day"]})
    validated = SimpleNamespace(model_dir=f"{result.output_dir}/checkpoints/step-{result.best_step}")
    assert vocabulary_of(validated, "a") == {f"d{day}" for day in range(1, 19)}
    assert vocabulary_of(result, "a") == {f"d{day}" for day in range(1, 21)}
    assert result.metrics["valid"]["rows"] == 40


def test_unnamed_integers_work_as_ids_and_as_quantities(tmp_path):
    random = np.random.default_rng(0)
    ids, amounts = random.integers(300, size=12_000), random.lognormal(6, 2, 12_000).astype(int)
    for name, column, truth in [
        ("ids", ids, random.normal(0, 2, 300)[ids]),
        ("amounts", amounts, np.log1p(amounts) - 6),
    ]:
        y = random.random(12_000) < 1 / (1 + np.exp(-truth))
        table = pa.table({"x": column, "y": y})
        result = train(tmp_path / name, {"train": table[:10_000], "valid": table[10_000:], "labels": ["y"]}, epochs=6)
        assert result.metrics["valid"]["roc_auc"] > roc_auc_score(y[10_000:], truth[10_000:]) - 0.02


def test_the_unknown_row_learns_the_typical_user(tmp_path):
    random = np.random.default_rng(0)
    users = random.integers(100, size=20_000)
    # Two kinds of user, so that an untrained row between them would score far from the mean.
    table = pa.table({"user": users, "y": random.random(20_000) < np.where(users < 75, 0.01, 0.9)})
    data = {"train": table, "labels": ["y"], "valid_fraction": 0}
    result = train(tmp_path, data, epochs=6, learning_rate=0.01, schedule="linear", id_dropout=0.1, embedding_l2=0)
    (new,) = scarabs.load(result.model_dir).predict([{"user": "new"}])
    assert new["probability"] == pytest.approx(pc.mean(table["y"]).as_py(), abs=0.04)


def test_the_cache_is_reused_only_while_nothing_has_changed(clicks, tmp_path, capsys):
    file = tmp_path / "rows.csv"
    clicks.drop_columns("item_history").to_pandas().to_csv(file, index=False)

    def is_reused(**data):
        train(tmp_path / "run", {"train": str(file), "labels": ["click"], **data}, max_steps=1, overwrite=True)
        assert len(list((tmp_path / "run/cache").iterdir())) == 1
        return "from the cache" in capsys.readouterr().err

    assert [is_reused(), is_reused(), is_reused(min_count=2), is_reused(), is_reused()] == [
        False,
        True,
        False,
        False,
        True,
    ]
    before = file.stat()
    file.write_text(file.read_text().replace("phone", "phony"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_reused()
    first, second = sorted(tmp_path.glob("run/cache/*/preprocessing/vocabularies/*"))[:2]
    shutil.copy(first, second)
    assert not is_reused()
    os.truncate(next(tmp_path.glob("run/cache/*/train-*")), 100)
    assert not is_reused()


def test_jobs_without_an_output_dir_get_a_folder_each(clicks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folder(rows):
        keys = job("", {"train": rows.to_pandas(), "labels": ["click"]}, max_steps=1)
        return scarabs.train(keys | {"output_dir": None}).output_dir

    assert folder(clicks) == folder(clicks) != folder(clicks[1:])


def test_a_run_in_this_process_leaves_torch_as_it_was(files, tmp_path):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    scarabs.train(job(tmp_path, files, max_steps=1) | {"cluster": {"workers": 0, "cpus_per_worker": threads + 1}})
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["job.yaml", "run.json", "metrics.jsonl"])
def test_a_folder_with_the_users_own_files_is_not_written_over(files, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"'{name}', which is not from a scarabs run"):
        train(tmp_path, files, overwrite=True)
    assert snapshot(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize(
    ("name", "ignore", "least"),
    [
        ("bank_marketing", [], 0.772),
        ("movielens_100k", ["rating"], 0.708),
        ("criteo_sample", [], 0.725),
        ("avazu_sample", [], 0.7),
    ],
)
def test_default_settings_hold_their_own_against_logistic_regression(real_data, tmp_path, name, ignore, least):
    data = {path.stem: path for path in (real_data / name).glob("*.parquet")} | {"labels": ["label"], "ignore": ignore}
    metrics = scarabs.train({"task": "ctr", "output_dir": tmp_path, "data": data, "cluster": {"workers": 0}}).metrics
    assert metrics.get("test", metrics["valid"])["roc_auc"] > least


def test_raw_files_train_as_they_are(real_data, tmp_path):
    bank = train(tmp_path / "bank", {"train": real_data / "bank_marketing/raw_bank.csv", "labels": ["y"]}, epochs=5)
    assert bank.metrics["valid"]["roc_auc"] > 0.8
    names = ["label", *(f"I{n}" for n in range(13)), *(f"C{n}" for n in range(26))]
    data = {"train": real_data / "criteo_sample/raw_head.tsv", "labels": ["label"], "column_names": names}
    assert train(tmp_path / "criteo", data).metrics["valid"]["rows"] == 100
