"""The default for ordinary tables: its ensemble, its linear start, Muon, averaged weights, and older jobs."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.linear_model import LinearRegression

import scarabs
from scarabs import Job
from scarabs.core.job import Train
from scarabs.core.job_file import load_job
from scarabs.core.signals import Interrupted
from scarabs.data.holdout import SeededHoldout
from scarabs.models.layers.table import ShardedTable, Table
from scarabs.models.losses import label_losses
from scarabs.models.tensor_files import RowShare
from scarabs.tables.id_pairs import pairs_matter
from scarabs.tables.linear_start import fit_linear
from scarabs.training.engines.ddp import DdpEngine
from scarabs.training.engines.muon import ITERATIONS, orthogonalised
from scarabs.training.loop import Loop
from scarabs.training.world import World
from tests.helpers import ROOT, assert_same_weights, weights
from tests.toy import IDS, MIXED, VALUES, build

LABELS = torch.tensor([1.0, 0.0, 1.0])
NUMBER = [{"kind": "number", "size": 1}]


def line(rows, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.uniform(-2, 2, size=(rows, 6)), columns=list("abcdef"))
    return table.assign(y=table @ np.arange(6) + random.normal(size=rows) / 2)


def job(folder, rows, task="tabular_regression", **train):
    return {
        "task": task,
        "output_dir": str(folder),
        "data": {"train": rows, "labels": ["y"]},
        "model": {"config": {"hidden_units": [16], "members": 2, "dropout": 0.1}},
        "train": {"report": False, **train},
        "cluster": {"workers": 0, "device": "cpu", "cpus_per_worker": 1},
    }


def engine_for(model, **keys):
    train = Train(learning_rate=0.01, precision="fp32", betas=(0.9, 0.95), **keys)
    return DdpEngine(model, train, World(torch.device("cpu"), distributed=False))


def take_step(engine):
    engine.backward(lambda model: model(IDS, VALUES, LABELS).loss, is_last=True)
    engine.step(0.01)


def test_each_member_learns_from_its_own_loss_and_their_probabilities_are_averaged():
    model, labels = build("tabm", targets=MIXED, dropout=0.0).train(), torch.tensor([[1, 0.5, 2]] * 3)
    members = model.run(IDS, VALUES, True)[0]
    expected = np.mean([label_losses(own, labels, MIXED).sum().item() / 3 for own in members])
    output = model(IDS, VALUES, labels)
    assert output.loss.item() == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(output.logits[:, 0].sigmoid(), members[..., 0].sigmoid().mean(0))
    torch.testing.assert_close(output.logits[:, 1], members[..., 1].mean(0))
    torch.testing.assert_close(output.logits[:, 2:].softmax(1), members[..., 2:].softmax(2).mean(0))


def test_the_penalty_is_on_a_number_s_gate_and_on_logits_that_leave_the_base_rates():
    keys = {"targets": MIXED, "initial_logit": [-2.0, 0.0, 1.0, 0.0, -1.0]}
    free, held = (build("tabm", 0.1, penalty=penalty, **keys).train() for penalty in (0.0, 0.01))
    labels = torch.tensor([[1, 0.5, 2]] * 3)
    moved = free.run(IDS, VALUES, True)[0].detach().numpy() - keys["initial_logit"]
    expected = np.mean((moved[..., 0] / 2) ** 2 + moved[..., 2:].var(2)) + free.gates()[4].item()
    assert (held(IDS, VALUES, labels).loss - free(IDS, VALUES, labels).loss).item() == pytest.approx(
        expected / 100, 1e-3
    )
    assert held.eval()(IDS, VALUES, labels).loss == free.eval()(IDS, VALUES, labels).loss


@pytest.mark.parametrize("shape", [(2, 30, 8), (2, 8, 30)])
def test_muon_keeps_a_matrix_s_directions_and_evens_out_their_sizes(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    sizes = left.mT @ orthogonalised(matrices) @ right.mT
    torch.testing.assert_close(sizes, sizes.diagonal(dim1=1, dim2=2).diag_embed(), rtol=0, atol=1e-4)
    assert sizes.diagonal(dim1=1, dim2=2).sub(1).abs().max() < 0.35


def test_muon_trains_the_hidden_layers_as_torch_s_does_and_the_rest_as_adamw():
    model = build("dnn").train()
    start, plain = copy.deepcopy(model), copy.deepcopy(model)
    hidden = [plain.deep.linear0.weight, plain.deep.linear1.weight]
    rest = [p for p in plain.parameters() if not any(p is matrix for matrix in hidden)]
    references = [
        torch.optim.Muon(hidden, 0.01, weight_decay=0, ns_steps=ITERATIONS, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.9, 0.95), weight_decay=0),
    ]
    take_step(engine_for(model, optimizer="muon"))
    plain(IDS, VALUES, LABELS).loss.backward()
    for reference in references:
        reference.step()
    for own, expected, before in zip(model.parameters(), plain.parameters(), start.parameters(), strict=True):
        assert (own - expected).norm() <= 0.2 * (expected - before).norm()  # torch's iterates in bf16


def test_the_average_follows_its_formula_and_leaves_training_as_it_is():
    averaged = engine_for(build("dnn").train(), optimizer="adamw", average_weights=0.5)
    plain, mean = engine_for(build("dnn").train(), optimizer="adamw"), 0
    for step in range(1, 6):
        take_step(averaged)
        take_step(plain)
        torch.testing.assert_close(averaged.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
        mean += (plain.model.logit.weight.detach() - mean) * min(2 / step, 1)
        averaged.update_average(step)
        averaged.use_average()
        torch.testing.assert_close(averaged.model.logit.weight, mean)


def test_the_linear_start_is_least_squares_on_a_line_and_flat_on_noise():
    rows = line(600)
    values, labels = torch.tensor(rows[list("abcdef")].to_numpy()), torch.tensor(rows[["y"]].to_numpy())
    slopes, _ = fit_linear({"values": values, "labels": labels}, NUMBER, torch.zeros(1))
    np.testing.assert_allclose(slopes[:, 0], LinearRegression().fit(values, rows.y).coef_, atol=0.02)
    noise = torch.randn(100, 81, generator=torch.Generator().manual_seed(0))
    slopes, _ = fit_linear({"values": noise[:, 1:], "labels": noise[:, :1]}, NUMBER, torch.zeros(1))
    assert (noise[:, 1:].double() @ slopes).std() < 0.3


@pytest.mark.parametrize("is_linear", [True, False])
def test_the_linear_start_follows_a_long_tail_only_where_ranks_fit_far_worse(is_linear):
    random = np.random.default_rng(0)
    numbers = random.lognormal(size=400)
    values = torch.tensor(np.stack([numbers.argsort().argsort() / 400, numbers], 1))
    labels = torch.tensor((numbers if is_linear else np.log(numbers)) + random.normal(size=400) / 2)[:, None]
    slopes, _ = fit_linear({"values": values, "labels": labels}, NUMBER, torch.zeros(1), magnitudes=[1])
    assert slopes[1, 0].item() == (pytest.approx(1, abs=0.1) if is_linear else 0)


def test_a_small_table_with_a_linear_target_is_learnt_from_all_rows_about_as_well_as_by_least_squares(tmp_path):
    rows, later = line(400), line(1000, seed=1)
    result = scarabs.train(job(tmp_path, rows, epochs=4))
    written = yaml.safe_load((tmp_path / "job.yaml").read_text())
    assert (written["model"]["name"], written["train"]["optimizer"]) == ("tabm", "muon")
    assert written["train"]["refit"]
    exact = LinearRegression().fit(rows[list("abcdef")], rows.y).predict(later[list("abcdef")])
    assert scarabs.load(result.model_dir).evaluate(later)["rmse"] < 1.1 * np.sqrt(np.mean((exact - later.y) ** 2))


@pytest.mark.parametrize("numbers", [[], ["a"]])
def test_a_target_that_is_linear_in_small_categories_starts_about_as_well_as_least_squares(numbers, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({name: random.integers(size, size=1500) for name, size in (("p", 2), ("q", 6), ("r", 11))})
    table["y"] = sum(3 * random.normal(size=11)[table[name]] for name in "pqr") + random.normal(size=1500)
    for name in numbers:
        table[name] = random.uniform(-2, 2, size=1500)
        table["y"] += 2 * table[name]
    result = scarabs.train(job(tmp_path, table[:500], max_steps=1, refit=False))
    one_hot = pd.get_dummies(table.drop(columns="y"), columns=list("pqr"))
    exact = LinearRegression().fit(one_hot[:500], table.y[:500]).predict(one_hot[500:])
    rmse = scarabs.load(result.model_dir).evaluate(table[500:])["rmse"]
    assert rmse < 1.15 * np.sqrt(np.mean((exact - table.y[500:]) ** 2))


def test_a_product_of_categories_is_learnt_although_each_alone_tells_nothing(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.integers(2, size=(1200, 8)), columns=list("abcdefgh"))
    table["y"] = table.a ^ table.b
    keys = job(tmp_path, table[:600], "tabular_classification", refit=False) | {"model": {}}
    assert scarabs.load(scarabs.train(keys).model_dir).evaluate(table[600:])["accuracy"] == 1
    written = yaml.safe_load((tmp_path / "job.yaml").read_text())["train"]
    assert (written["epochs"], written["early_stopping"]) == (40, 13)


def test_an_odd_label_among_the_held_out_rows_does_not_end_training(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.uniform(-2, 2, size=(2000, 2)), columns=["a", "b"])
    table["y"] = table.a * table.b
    rows = table[:1000].copy()
    odd = np.flatnonzero(SeededHoldout(0.1, 0).holds(np.arange(1000)))[0]
    rows.loc[odd] = [1.9, 1.9, -40.0]  # the better a model fits the others, the more it misses this
    result = scarabs.train(job(tmp_path, rows, refit=False) | {"seed": 0, "model": {}})
    assert scarabs.load(result.model_dir).evaluate(table[1000:])["rmse"] < 0.1


def test_the_shards_of_a_table_start_as_the_whole_one():
    whole, sharded = Table(11, 5), ShardedTable(11, 5)
    for table in whole, sharded:
        table.reset(0, 1.0)
        table.start_last_columns(torch.tensor([2, 3, 10]), torch.arange(6.0).view(3, 2))
    assert whole.weight[10, 3:].tolist() == [4, 5]
    for rank in range(3):
        assert torch.equal(sharded.first_weights(RowShare(rank, 3, 11)), whole.weight[rank::3])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", ["number", "binary", "class"])
@pytest.mark.parametrize(("alone", "together"), [(0, 0), (1, 0), (0, 1), (1, 2)])
def test_pairs_matter_only_beyond_what_their_ids_explain_alone(alone, together, kind, seed):
    random = np.random.default_rng(seed)
    ids = np.stack([random.integers(size, size=6000) for size in (300, 12, 200)], 1)
    first, second = ids[:, 0], ids[:, 1]
    scores = alone * (random.normal(size=300)[first] + random.normal(size=12)[second]) + random.normal(size=6000)
    scores += together * random.normal(size=(300, 12))[first, second]
    classes = np.where(scores > 1, 2, random.integers(2, size=6000))
    labels = {"number": np.exp(scores), "binary": scores > 1, "class": classes}[kind]
    head = {"kind": kind, "size": 3 if kind == "class" else 1}
    assert pairs_matter(ids, labels.astype(np.float32), head, [(0, 1), (0, 2), (1, 2)]) == bool(together)


def test_pairs_of_ids_are_crossed_where_they_decide_the_label(tmp_path):
    random = np.random.default_rng(0)
    shops, days = random.integers(220, size=(2, 5000)) % [[220], [3]]
    table = pd.DataFrame({"shop_id": shops, "day": days, "y": random.normal(size=(220, 3))[shops, days]})
    errors = {}
    for name, config in {"crossed": {}, "plain": {"crosses": []}}.items():
        keys = job(tmp_path / name, table[:4000], epochs=3, refit=False)
        keys["model"]["config"] |= config
        model = scarabs.load(scarabs.train(keys).model_dir)
        assert model.model.config.crosses == config.get("crosses", [["shop_id", "day"]])
        errors[name] = model.evaluate(table[4000:])["rmse"]
    assert errors["crossed"] < errors["plain"]


def test_a_run_with_muon_and_an_average_resumes_exactly_and_can_be_built_on(tmp_path, monkeypatch, capsys):
    rows, keys = line(120), {"max_steps": 9, "batch_size": 16, "save_every": 5, "average_weights": 0.9, "refit": False}
    whole = scarabs.train(job(tmp_path / "whole", rows, **keys))
    save = Loop.save

    def save_and_stop(loop):
        save(loop)
        raise Interrupted(saved_step=loop.progress.step)

    with monkeypatch.context() as patched, pytest.raises(Interrupted):
        patched.setattr(Loop, "save", save_and_stop)
        scarabs.train(job(tmp_path / "broken", rows, **keys))
    assert scarabs.train(job(tmp_path / "broken", rows, **keys)).resumed_from_step == 5
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")

    later = job(tmp_path / "later", line(120, seed=2), max_steps=2) | {"model": {"name": whole.model_dir}}
    scarabs.train(later)
    assert "another optimizer" not in capsys.readouterr().err
    assert not torch.equal(*(weights(tmp_path / name)["head.weight"] for name in ("whole", "later")))


def test_a_job_with_settings_that_only_deepfm_has_keeps_that_model():
    keys = {"task": "tabular_regression", "data": {"train": "rows.csv", "labels": ["y"]}}
    assert Job(**keys, model={"config": {"hidden_units": [8], "dropout": 0.1, "embedding_size": 4}}).zoo_model == "tabm"
    assert Job(**keys, model={"config": {"batch_norm": True}}).zoo_model == "deepfm"


def test_a_run_of_0_2_0_goes_on_with_deepfm_and_can_be_built_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/0.2.0-regression", tmp_path / "stored"))
    recorded = json.loads(Path("expected.json").read_text())
    longer = scarabs.train(load_job(recorded["job"], ["train.epochs=2"]))
    assert longer.resumed_from_step == recorded["steps"]
    assert longer.metrics["valid"]["rmse"] == pytest.approx(recorded["rmse_after_two_epochs"], rel=1e-4)
    later = scarabs.train(recorded["job"] | {"output_dir": "later", "model": {"name": longer.model_dir}})
    assert scarabs.load(later.model_dir).model.config.model_type == "scarabs_deepfm"
    assert yaml.safe_load(Path("later/job.yaml").read_text())["train"]["optimizer"] == "adamw"
