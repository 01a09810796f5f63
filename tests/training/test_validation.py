"""The reported score is what the user will get, and stands beside something."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, root_mean_squared_error

import scarabs
from scarabs import InputError, TrainingError
from scarabs.core.checksums import write_record
from scarabs.core.job_file import load_job
from scarabs.core.signals import Interrupted
from scarabs.core.storage import Place
from scarabs.data.holdout import LatestHoldout
from scarabs.data.inputs import cut_into_pieces
from scarabs.data.labels.calibration import calibration
from scarabs.data.splits import divide, map_in_threads, open_splits
from scarabs.models import TabularModel
from scarabs.tables.tabular import TabularEncoder
from scarabs.training.loop import Loop
from tests.helpers import job, logged, train

ROWS, START = 2000, 1_735_689_600


def result_of(folder):
    return json.loads((Path(folder) / "result.json").read_text())


@pytest.fixture(scope="module")
def log():
    """Items come and go: each is shown for a fifth of the time. Even ones are liked."""
    random, moments = np.random.default_rng(0), np.arange(ROWS)
    item = moments // 40 + random.integers(10, size=ROWS)
    click = random.random(ROWS) < np.where(item % 2, 0.1, 0.8)
    columns = {"user_id": random.integers(50, size=ROWS), "item_id": item, "timestamp": START + 900 * moments}
    return pd.DataFrame(columns | {"y": click.astype(int)}).sample(frac=1, random_state=0, ignore_index=True)


def held_out_by(rows, task="ctr", **data):
    checked = load_job({"task": task, "data": {"train": rows, "labels": ["y"], **data}})
    holdout = divide(checked, open_splits(checked), map_in_threads)[0].holdout
    return holdout.column if isinstance(holdout, LatestHoldout) else None


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("task", ["ctr", "tabular_classification"])
def test_a_log_in_daily_files_is_split_as_one_file_is(task, suffix, log, tmp_path):
    rows = log.sort_values("timestamp").assign(day=np.arange(3, ROWS + 3) // 8, note="a").drop(columns="timestamp")
    for number, part in enumerate([rows[:5], rows[5:13].drop(columns="note"), rows[13:]]):
        getattr(part, f"to_{suffix}")(tmp_path / f"{number}.{suffix}", index=False)
    assert held_out_by(str(tmp_path), task) == held_out_by(rows, task) == "day"


def held_out_numbers(rows, **data):
    """The values of the column `row` that are held out."""
    checked = load_job({"task": "ctr", "data": {"train": rows, "labels": ["y"], **data}})
    sources = open_splits(checked)
    holdout = divide(checked, sources, map_in_threads)[0].holdout
    chunks = [chunk for piece in cut_into_pieces(sources["train"]) for chunk in piece.chunks(None)]
    return sorted(int(row) for chunk in chunks for row in chunk.table["row"].filter(holdout(chunk, 0)).to_pylist())


FORMS_OF_TIME = {
    "text": lambda seconds: pd.to_datetime(seconds, unit="s"),
    "seconds": lambda seconds: seconds,
    "milliseconds": lambda seconds: seconds * 1000,
    "day numbers": lambda seconds: seconds / 86_400 + 25_569,
}


@pytest.mark.parametrize(
    "forms", [("text", "day numbers"), ("milliseconds", "seconds"), ("milliseconds", "text"), ("text", "milliseconds")]
)
def test_the_latest_rows_are_held_out_though_files_write_times_differently(forms, log, tmp_path):
    rows = log.sort_values("timestamp").assign(row=range(ROWS))
    for number, (form, part) in enumerate(zip(forms, [rows[: ROWS // 2], rows[ROWS // 2 :]], strict=True)):
        part.assign(timestamp=FORMS_OF_TIME[form](part.timestamp)).to_csv(tmp_path / f"{number}.csv", index=False)
    held = held_out_numbers(str(tmp_path))
    assert held == list(range(held[0], ROWS)) and len(held) == pytest.approx(ROWS / 10, rel=0.2)


def test_the_split_reads_times_in_their_columns_own_format(log):
    rows = log.sort_values("timestamp").assign(row=range(ROWS))
    rows["timestamp"] = pd.date_range("2025-01-01", periods=ROWS, freq="3h").strftime("%y/%m/%d")
    features = {"timestamp": {"kind": "timestamp", "format": "%y/%m/%d"}}
    held = held_out_numbers(rows, day_first=True, features=features)
    assert held == list(range(held[0], ROWS))


def as_time(seconds):
    return pd.to_datetime(seconds, unit="s")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("timestamp", lambda seconds: seconds),
        ("fecha", lambda seconds: seconds),
        ("logtime", lambda seconds: seconds),
        ("ts", lambda seconds: seconds - START),
        ("eventTimeMs", lambda seconds: seconds * 1000),
        ("created_at", as_time),
        ("Zeitpunkt", lambda seconds: as_time(seconds).dt.strftime("%d.%m.%Y %H:%M")),
        ("dt", lambda seconds: as_time(seconds).dt.strftime("%Y%m%d").astype(int)),
        ("hour", lambda seconds: as_time(seconds).dt.strftime("%y%m%d%H").astype(int)),
        ("seen_at", lambda seconds: 25_569 + seconds / 86_400),
        ("time", lambda seconds: as_time(seconds).mask(seconds % 7 == 0)),
    ],
)
def test_the_time_of_each_event_is_found_in_any_usual_form(log, name, written):
    attributes = {"signup_date": as_time(START - 86_400 * log.user_id), "aired": as_time(START - 86_400 * log.item_id)}
    rows = log.drop(columns="timestamp").assign(**attributes, **{name: written(log.timestamp)})
    assert held_out_by(rows) == held_out_by(rows, ignore=[name]) == held_out_by(rows, "retrieval") == name
    assert held_out_by(rows, split_by=False) is None
    assert held_out_by(rows.drop(columns=name)) is None


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("event_date", lambda log: as_time(START - 86_400 * (log.item_id * 7 % 59))),
        ("views_per_day", lambda log: log.timestamp * 7919 % 89_000_000 + 1_000_000),
        ("watch_time_ms", lambda log: log.timestamp * 7919 % 33_013 + 26_000),
        ("play_time", lambda log: log.index),
        ("order_id", lambda log: log.timestamp),
    ],
)
def test_an_attribute_or_a_quantity_is_no_event_time(log, name, written):
    rows = log.assign(**{name: written(log)})
    assert (held_out_by(rows), held_out_by(rows.drop(columns="timestamp"))) == ("timestamp", None)


def test_rows_are_seeded_where_the_latest_could_not_validate(log):
    assert held_out_by(log.assign(timestamp=START)) is None
    assert held_out_by(log.assign(y=log.timestamp > log.timestamp.median())) is None
    assert held_out_by(log.drop(columns="timestamp").assign(time=log.user_id * 7 % 300)) is None
    assert held_out_by(log.drop(columns="user_id"), "tabular_regression") is None
    assert held_out_by(log, "tabular_regression") == "timestamp"


def train_on(folder, log, **keys):
    data = {"train": log, "labels": ["y"], "ignore": ["timestamp"], "test": log[:200]}
    # Under the default penalty, how much one epoch learns of an item with few rows varies twofold with the seed.
    return train(folder, data, **{"epochs": 4, "learning_rate": 0.03, "save_every": 5, "embedding_l2": 0.005} | keys)


@pytest.fixture(scope="module")
def refitted(log, tmp_path_factory):
    return train_on(tmp_path_factory.mktemp("refitted"), log)


def chances(folder, rows):
    return pd.DataFrame(scarabs.load(folder).predict(rows)).probability.to_numpy()


def test_the_latest_rows_validate_and_the_delivered_model_learns_them_too(refitted, log):
    latest = log.nlargest(200, "timestamp")
    validated = scarabs.load(f"{refitted.output_dir}/checkpoints/step-{refitted.best_step}")
    assert validated.evaluate(latest) == pytest.approx(refitted.metrics["valid"])
    new = latest[~latest.item_id.isin(log.drop(latest.index).item_id)]
    found, liked = chances(refitted.model_dir, new), new.item_id % 2 == 0
    assert found[liked].mean() > found[~liked].mean() + 0.3
    assert scarabs.load(refitted.model_dir).evaluate(log[:200]) == pytest.approx(refitted.metrics["test"])
    report = result_of(refitted.output_dir)
    assert (report["refit"]["rows"], report["refit"]["steps"]) == (ROWS, refitted.best_step // 15 * 16)
    assert load_job(f"{refitted.output_dir}/job.yaml").data.split_by == "timestamp"


def test_a_run_that_is_stopped_while_it_refits_continues_there(refitted, log, tmp_path, monkeypatch):
    real, steps = Loop.step, []

    def step(loop, *arguments):
        steps.append(loop.progress.step)
        if loop.plan.replay and len(steps) == refitted.steps + 8:
            raise Interrupted
        return real(loop, *arguments)

    monkeypatch.setattr(Loop, "step", step)
    with pytest.raises(Interrupted):
        train_on(tmp_path, log)
    assert not (tmp_path / "result.json").exists()
    assert train_on(tmp_path, log).metrics == refitted.metrics
    assert steps[refitted.steps + 8] == 5
    assert (chances(tmp_path, log) == chances(refitted.model_dir, log)).all()


def test_a_later_run_refits_after_its_earlier_model_is_gone(refitted, log, tmp_path):
    monday = shutil.copytree(refitted.model_dir, tmp_path / "monday")
    keys = {"model": str(monday), "learning_rate": 0.003}
    whole = train_on(tmp_path / "whole", log, epochs=2, **keys)
    train_on(tmp_path / "broken", log, epochs=1, **keys)
    shutil.rmtree(monday)
    continued = train_on(tmp_path / "broken", log, epochs=2, **keys)
    assert (chances(continued.model_dir, log) == chances(whole.model_dir, log)).all()


def test_the_starting_model_stays_if_training_only_harms_it(trained, files, clicks, tmp_path, capsys):
    corrupt = clicks[:2305].to_pandas().assign(click=lambda rows: 1 - rows.click)
    result = train(tmp_path, files | {"train": corrupt}, trained.model_dir, epochs=2, learning_rate=0.05)
    assert result.best_step == 0
    assert result.start == result.metrics["valid"] == pytest.approx(trained.metrics["valid"])
    assert logged(tmp_path, "valid_roc_auc")[0] == (0, result.start["roc_auc"])
    np.testing.assert_allclose(chances(tmp_path, files["test"]), chances(trained.model_dir, files["test"]))
    assert "did not beat the model that it started from" in capsys.readouterr().err


def test_chance_on_a_few_held_out_rows_does_not_throw_a_day_away(refitted, log, tmp_path):
    leads = []
    for day in range(4):
        result = train_on(tmp_path / str(day), log[day::4], model=refitted.model_dir, epochs=1, learning_rate=0.003)
        assert result.best_step > 0
        leads.append(result.start["roc_auc"] - result.metrics["valid"]["roc_auc"])
    assert max(leads) > 0


def test_a_refitted_model_expects_as_many_new_ids_as_validation_had(refitted, log):
    paths = [f"{refitted.output_dir}/checkpoints/step-{refitted.best_step}", refitted.model_dir]
    first, second = (json.loads(Path(path, "preprocessing.json").read_text())["seen"]["blank_shares"] for path in paths)
    assert first == second and first["item_id"] > 0.1


def test_a_runs_job_file_takes_other_validation_rows(refitted, log, tmp_path):
    log.to_parquet(file := tmp_path / "log.parquet")
    for name, override in ("given", f"data.valid={file}"), ("none", "data.valid_fraction=0"):
        changes = [f"data.train={file}", "data.test=null", f"output_dir={tmp_path / name}", "train.schedule=constant"]
        scarabs.train(load_job(f"{refitted.output_dir}/job.yaml", [*changes, "train.epochs=1", override]))
        assert result_of(tmp_path / name)["rows"]["trained_on"] == ROWS


def test_calibration_is_logistic_regression_on_the_logit():
    random = np.random.default_rng(0)
    logits = random.normal(-2, 2, 50_000)
    labels = (random.random(50_000) < 1 / (1 + np.exp(-0.6 * logits - 0.5))).astype(float)
    weights = random.integers(1, 4, 50_000).astype(float)
    peer = LogisticRegression(C=1e9).fit(logits[:, None], labels, weights)
    assert calibration(logits, labels, weights) == pytest.approx((peer.coef_[0, 0], peer.intercept_[0]), abs=0.01)
    assert calibration(logits, labels * 0, weights) == (1, 0)
    assert 1 < calibration(logits[:50], (logits[:50] > -2) * 1.0, weights[:50])[0] < 3


def test_the_latest_rows_move_the_rate_only_as_far_as_they_show_a_drift():
    def mean_chance(labels):
        scale, shift = calibration(np.zeros(len(labels)), labels, np.ones(len(labels)), None, (0.1, 9000), True)
        assert scale <= 1
        return 1 / (1 + np.exp(-shift))

    assert mean_chance(np.arange(1000) % 9 == 0) == pytest.approx(0.1, abs=0.003)  # 0.112 is within chance
    assert mean_chance(np.arange(1000) % 4 == 0) == pytest.approx(0.25, abs=0.003)
    assert mean_chance(np.arange(1000) < 250) == pytest.approx(0.1, abs=0.003)  # as many, in one burst


def test_a_day_whose_earlier_labels_are_lost_is_validated_on_its_latest_rows(refitted, log, tmp_path):
    broken = log.assign(y=log.y * (log.timestamp >= log.timestamp.quantile(0.9)))
    train_on(tmp_path, broken, model=refitted.model_dir)
    assert load_job(tmp_path / "job.yaml").data.split_by == "timestamp"
    assert log_loss(log.y, chances(tmp_path, log)) < log_loss(log.y, np.full(ROWS, log.y.mean()))


@pytest.mark.parametrize("seed", range(3))
def test_the_luck_of_a_logs_last_rows_does_not_set_the_next_days_rate(tmp_path, seed):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"time": as_time(START + 17 * np.arange(5000)), "x": random.normal(size=5000)})
    rows["y"] = random.random(5000) < 1 / (1 + np.exp(3.4 - 0.8 * rows.x))
    train(tmp_path, {"train": rows, "labels": ["y"]}, epochs=2, learning_rate=0.01)
    later = chances(tmp_path, rows.assign(time=rows.time + pd.Timedelta(days=7)))
    assert later.mean() / rows.y.mean() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("seed", range(4))
def test_a_small_unbalanced_table_is_calibrated_on_every_seed(tmp_path, seed):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"shop": random.integers(150, size=23_000).astype(str), "x": random.normal(size=23_000)})
    truth = 1 / (1 + np.exp(3.4 - 0.8 * rows.x))
    rows["y"] = random.random(23_000) < truth
    result = train(tmp_path, {"train": rows[:3000], "labels": ["y"]}, seed=seed, epochs=5, learning_rate=0.03)
    assert chances(result.model_dir, rows[3000:]).mean() / rows.y[:3000].mean() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize(
    ("task", "label", "data"),
    [
        ("ctr", "click", {"weight": "position"}),
        ("ctr", "click", {"keep_negatives": 0.5}),
        ("tabular_classification", "device", {}),
        ("tabular_regression", "position", {}),
    ],
)
def test_the_baseline_is_that_of_scikit_learn(clicks, tmp_path, task, label, data, capsys):
    known, valid = clicks[:2500].to_pandas(), clicks[2500:].to_pandas()
    section = {"train": known, "valid": valid, "labels": [label], **data}
    result = train(tmp_path, section, task=task, max_steps=1, learning_rate=0)
    weights = [rows.position if "weight" in data else None for rows in (known, valid)]
    if task == "tabular_regression":
        expected = root_mean_squared_error(valid[label], DummyRegressor().fit(known, known[label]).predict(valid))
        assert result.baseline["rmse"] == pytest.approx(expected)
        return
    found = DummyClassifier().fit(known, known[label], weights[0]).predict_proba(valid)
    expected = log_loss(valid[label], found, sample_weight=weights[1])
    assert result.baseline["log_loss"] == pytest.approx(expected, rel=5e-3 if "keep_negatives" in data else 1e-5)
    assert "baseline" in capsys.readouterr().err


def test_a_model_that_does_not_beat_its_baseline_says_so(tmp_path, capsys):
    rows = pd.DataFrame({"a": ["x"] * 200, "y": [0, 1] * 100})
    train(tmp_path, {"train": rows, "labels": ["y"]})
    (remark,) = result_of(tmp_path)["remarks"]
    assert remark == "The model does not beat its baseline: roc_auc is 0.5 against 0.5."
    assert remark in " ".join(capsys.readouterr().err.split())


def test_every_row_and_column_is_accounted_for(log, tmp_path):
    train(tmp_path / "ctr", {"train": log, "labels": ["y"], "ignore": ["user_id"], "keep_negatives": 0.5}, refit=False)
    report, earlier = result_of(tmp_path / "ctr"), log.nsmallest(1800, "timestamp")
    rows = report["rows"]
    assert (rows["read"], rows["held_out"], rows["trained_on"] + rows["skipped"]) == (ROWS, 200, 1800)
    assert rows["skipped"] == pytest.approx((earlier.y == 0).sum() / 2, rel=0.1)
    assert report["columns"] == {"used": ["item_id", "timestamp", "y"], "not_used": ["user_id"]}

    scarabs.train(job(tmp_path / "retrieval", {"train": log, "labels": ["y"]}, "two_tower", task="retrieval"))
    chosen, held = int(earlier.y.sum()), int(log.y.sum() - earlier.y.sum())
    expected = {"read": ROWS, "trained_on": chosen, "held_out": held, "skipped": ROWS - chosen - held}
    assert result_of(tmp_path / "retrieval")["rows"] == expected


def test_a_model_whose_state_is_not_all_saved_fails_its_proof(files, tmp_path, registry):
    @scarabs.register_model("forgetful")
    class Forgetful(TabularModel):
        def __init__(self, config):
            super().__init__(config)
            self.head, self.steps = torch.nn.Linear(self.flat_size, 1), 0
            self.post_init()

        def score(self, vectors):
            self.steps += self.training
            return self.head(vectors.flatten(1)) + 0.1 * self.steps

    with pytest.raises(TrainingError, match="The saved model is not the trained one"):
        train(tmp_path, files, "forgetful", max_steps=3)
    assert not (tmp_path / "model").exists()


def test_preprocessing_that_is_not_all_saved_fails_the_proof(files, tmp_path, monkeypatch):
    real = TabularEncoder.describe

    def describe(encoder, folder):
        described = json.loads(json.dumps(real(encoder, folder)))
        sequence = next(column for column in described["features"] if column["kind"] == "sequence")
        sequence["separator"] = "-"
        return described

    monkeypatch.setattr(TabularEncoder, "describe", describe)
    rows = pd.read_parquet(files["train"]).assign(item_history=lambda rows: rows.item_history.map("|".join))
    with pytest.raises((TrainingError, InputError), match="The saved model is not the trained one"):
        train(tmp_path, {"train": rows, "labels": ["click"], "split_by": False}, max_steps=9, learning_rate=0.05)


def held_out_rows(rows, **data):
    checked = load_job({"task": "ctr", "data": {"train": rows, "labels": ["y"], **data}})
    chunks = (pair for share in divide(checked, open_splits(checked), map) for pair in share.chunks(["timestamp"]))
    return [int(time) for split, chunk in chunks if split == "valid" for time in chunk.table["timestamp"].to_pylist()]


@pytest.mark.parametrize("split_by", [False, None, "timestamp"])
def test_the_default_split_has_a_limit(log, split_by, monkeypatch):
    monkeypatch.setattr("scarabs.core.settings.data.DEFAULT_MAX_VALID_ROWS", 70)
    held = held_out_rows(log, split_by=split_by)
    assert len(held) == 70
    assert (sorted(held) == sorted(log.timestamp)[-70:]) == (split_by is not False)
    cases = [({"valid_fraction": 0.2}, 400), ({"max_valid_rows": False}, 200), ({"max_valid_rows": 500}, 200)]
    for keys, expected in [*cases, ({"valid_fraction": 0.2, "max_valid_rows": 33}, 33)]:
        assert len(held_out_rows(log, split_by=split_by, **keys)) == expected


def test_the_limit_keeps_a_whole_last_day_with_its_stragglers(log, monkeypatch):
    monkeypatch.setattr("scarabs.core.settings.data.DEFAULT_MAX_VALID_ROWS", 70)
    days = START + 86_400 * ((log.index + 2) // 200)
    assert len(held_out_rows(log.assign(timestamp=days), split_by="timestamp")) == 202


def test_the_limited_split_is_the_same_however_the_file_is_cut(log, tmp_path, monkeypatch):
    monkeypatch.setattr("scarabs.core.settings.data.DEFAULT_MAX_VALID_ROWS", 70)
    monkeypatch.setattr("scarabs.data.formats.text.BLOCK_BYTES", 5000)
    log.to_csv(tmp_path / "log.csv", index=False)
    assert held_out_rows(tmp_path / "log.csv", split_by=False) == held_out_rows(log, split_by=False)


def test_a_small_file_is_not_read_just_to_count_its_rows(log, tmp_path, monkeypatch):
    monkeypatch.setattr("scarabs.core.settings.data.DEFAULT_MAX_VALID_ROWS", 2000)
    monkeypatch.delattr("scarabs.data.source.Piece.chunks")
    log.to_csv(tmp_path / "log.csv", index=False)
    assert held_out_by(tmp_path / "log.csv", split_by=False) is None


def test_a_run_from_before_the_limit_keeps_its_split(log, tmp_path, monkeypatch):
    data = {"train": log, "labels": ["y"], "split_by": False}
    train(tmp_path, data, max_steps=1)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["job"]["data.max_valid_rows"]
    write_record(Place.of(tmp_path / "run.json"), record)
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr("scarabs.core.settings.data.DEFAULT_MAX_VALID_ROWS", 70)
    for steps in 2, 3:
        result = train(tmp_path, data, max_steps=steps)
        assert (result.resumed_from_step, result.metrics["valid"]["rows"]) == (steps - 1, 200)
    assert train(tmp_path, data, max_steps=1, overwrite=True).metrics["valid"]["rows"] == 70


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("training", [None, (0.37, 400)])
def test_a_few_rows_that_a_sure_model_parts_do_not_spoil_its_probabilities(training, seed):
    random = np.random.default_rng(seed)
    logits = random.normal(np.where(random.random(5000) < 0.37, 8.0, -8.0), 4)
    labels = (random.random(5000) < torch.tensor(logits).sigmoid().numpy()).astype(float)
    scale, shift = calibration(logits[:40], labels[:40], np.ones(40), training=training)
    before, after = (log_loss(labels, torch.tensor(own).sigmoid()) for own in (logits, scale * logits + shift))
    assert after < 1.1 * before
