import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from safetensors.torch import load_file

import scarabs
from scarabs import InputError
from scarabs.core.job_file import load_job
from scarabs.core.storage import Place
from scarabs.simulate import click_log
from scarabs.tables.features.vocabulary import Vocabulary
from tests.helpers import assert_same_weights, labelled, last_checkpoint, snapshot, train

TABLE = "embedding.table.weight"


@pytest.fixture(scope="module")
def tomorrow():
    """More users and items than the trained model has met."""
    return {"train": click_log(1500, seed=2, users=300, items=90), "labels": ["click"], "grow_vocabulary": True}


def vocabulary(model, index):
    return Vocabulary.load(Place.of(model) / f"vocabularies/{index:03d}.parquet").values.to_pylist()


def scores(model, rows):
    return [row["probability"] for row in scarabs.load(model).predict(rows)]


def test_growing_appends_values_and_changes_no_prediction(trained, tomorrow, tmp_path, capsys):
    before = snapshot(trained.output_dir)
    grown = train(tmp_path, tomorrow | {"valid_fraction": 0}, model=trained.model_dir, max_steps=0)
    assert scores(grown.model_dir, tomorrow["train"]) == scores(trained.model_dir, tomorrow["train"])
    old, new = vocabulary(trained.model_dir, 1), vocabulary(grown.model_dir, 1)
    assert new[: len(old)] == old
    assert set(new) == {*old, *map(str, tomorrow["train"]["user_id"].to_pylist())}
    assert f"Table 'user_id': {len(old)} -> {len(new)} values ({len(new) - len(old)} new)" in capsys.readouterr().err
    assert snapshot(trained.output_dir) == before


@pytest.mark.parametrize("update", ["dense", "lazy"])
def test_old_rows_keep_their_optimizer_state_from_a_checkpoint(trained, tomorrow, tmp_path, update):
    source = last_checkpoint(trained.output_dir)
    train(tmp_path, tomorrow | {"split_by": False}, model=str(source), max_steps=0, embedding_update=update)
    old, new = (load_file(folder / "optimizer.safetensors") for folder in (source, last_checkpoint(tmp_path)))
    tables = [scarabs.load(folder).model.config.tables for folder in (source, tmp_path)]
    assert new.keys() >= old.keys()
    for name in old:
        if name.startswith(f"{TABLE}/exp_avg"):
            parts = [
                state[name][1:].split([table["rows"] for table in sizes])
                for state, sizes in zip((old, new), tables, strict=True)
            ]
            for was, now in zip(*parts, strict=True):
                assert torch.equal(now[: len(was)], was)
                assert not now[len(was) :].any()
            assert len(new[name]) > len(old[name])
        else:
            assert torch.equal(new[name], old[name])


def test_a_model_continues_with_its_own_preprocessing_and_improves(trained, tomorrow, tmp_path):
    data = tomorrow | {"grow_vocabulary": False, "valid": tomorrow["train"]}
    result = train(tmp_path, data, model=trained.output_dir, config={"dropout": 0.1}, epochs=3)
    old, new = ((Place.of(run.model_dir) / "preprocessing.json").read_json() for run in (trained, result))
    assert (new["features"], new["labels"]) == (old["features"], old["labels"])
    assert vocabulary(result.model_dir, 1) == vocabulary(trained.model_dir, 1)
    assert result.metrics["valid"]["log_loss"] < scarabs.load(trained.model_dir).evaluate(data["valid"])["log_loss"]
    assert scarabs.load(result.model_dir).model.config.dropout == 0.1


def test_an_incremental_run_resumes_and_repeats_like_any_other(trained, tomorrow, files, tmp_path):
    data = tomorrow | {"train": files["valid"]}
    source = str(last_checkpoint(trained.output_dir))
    for folder, steps in [("a", 4), ("a", 9), ("b", 9)]:
        train(tmp_path / folder, data, model=source, max_steps=steps)
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    scarabs.train(load_job(tmp_path / "a/job.yaml", [f"output_dir={tmp_path}/c"]))
    assert_same_weights(tmp_path / "a", tmp_path / "c")
    with pytest.raises(InputError, match=r"the model that model\.name names has changed"):
        train(tmp_path / "a", data, model=str(tmp_path / "b"), max_steps=9)


def test_idle_ids_retire_and_the_rest_keep_their_rows(tmp_path):
    def day(name, users, model, **keys):
        data = {"train": labelled(user=list(users) * 2), "labels": ["y"], "valid_fraction": 0}
        if model != "deepfm":
            data |= {"grow_vocabulary": True, "retire_after": 2}
        return train(tmp_path / name, data, model=model, **keys).model_dir

    monday = day("monday", "abc", "deepfm", epochs=5)
    tuesday = day("tuesday", "cde", monday, epochs=5)
    wednesday = day("wednesday", "bef", tuesday, max_steps=0)
    assert (vocabulary(tuesday, 0), vocabulary(wednesday, 0)) == (list("abcde"), list("bcdef"))
    assert scores(wednesday, pa.table({"user": list("bcdea")})) == scores(tuesday, pa.table({"user": list("bcde?")}))


def test_growth_keeps_to_the_limits(trained, tomorrow, tmp_path):
    known = len(vocabulary(trained.model_dir, 1))
    features = {
        "user_id": {"kind": "category", "max_size": known + 5},
        "item": {"kind": "category", "min_count": 10**6},
    }
    grown = train(tmp_path, tomorrow | {"features": features}, model=trained.model_dir, max_steps=0).model_dir
    assert (len(vocabulary(grown, 1)), vocabulary(grown, 2)) == (known + 5, vocabulary(trained.model_dir, 2))


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ({}, {"config": {"embedding_size": 8}}, r"model\.config\.embedding_size is 8, but .* 4"),
        ({}, {"config": {"embeding_size": 4}}, r"model\.config\.embedding_size"),
        ({"features": {"price": "category"}}, {}, r"data\.features\.price\.kind is 'category', but .* 'number'"),
        ({"features": {"prize": "number"}}, {}, "Did you mean 'price'"),
        ({"ignore": ["price"]}, {}, "must stay one"),
        ({"train": click_log(50).drop_columns("price")}, {}, "no column 'price'"),
        ({}, {"model": "no/such/folder"}, "does not exist"),
    ],
)
def test_what_a_trained_model_cannot_take_is_refused(trained, tomorrow, tmp_path, data, keys, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, tomorrow | data, **{"model": trained.model_dir, **keys})


def test_a_run_cannot_replace_the_model_it_starts_from(trained, tomorrow):
    with pytest.raises(InputError, match="the earlier run must stay as it is"):
        train(trained.output_dir, tomorrow, model=trained.model_dir, overwrite=True)


def test_a_new_column_and_another_optimizer_are_mentioned(trained, tomorrow, tmp_path, capsys):
    data = tomorrow | {"train": tomorrow["train"].append_column("extra", pc.negate(tomorrow["train"]["position"]))}
    train(tmp_path, data, model=str(last_checkpoint(trained.output_dir)), optimizer="lion")
    messages = capsys.readouterr().err
    assert ("no field for 'extra'" in messages, "another optimizer" in messages) == (True, True)


def test_a_daily_job_continues_after_the_earlier_model_is_gone(trained, tomorrow, tmp_path):
    source = str(shutil.copytree(trained.model_dir, tmp_path / "yesterday"))
    data = tomorrow | {"retire_after": 1, "features": {"user_id": {"kind": "category", "min_count": 2}}}
    for folder, steps in [("a", 4), ("b", 9)]:
        train(tmp_path / folder, data, model=source, max_steps=steps)
    shutil.rmtree(source)
    assert train(tmp_path / "a", data, model=source, max_steps=9).resumed_from_step == 4
    assert_same_weights(tmp_path / "a", tmp_path / "b")


def test_a_daily_job_that_names_only_a_kind_continues(tmp_path):
    data = {"train": labelled(tags=[[1], [2]] * 20), "labels": ["y"]}
    first = train(tmp_path / "a", data | {"features": {"tags": {"kind": "sequence", "pooling": "sum"}}})
    for steps in (1, 2):
        result = train(
            tmp_path / "b", data | {"features": {"tags": "sequence"}}, model=first.model_dir, max_steps=steps
        )
    assert result.resumed_from_step == 1


TASTES = np.random.default_rng(0).normal(scale=2, size=(400, 4))


def visits(users, rows, seed, tastes=TASTES):
    random = np.random.default_rng(seed)
    user, genre = random.choice(users, rows), random.integers(4, size=rows)
    liked = random.random(rows) < 1 / (1 + np.exp(-tastes[user].mean(1) - tastes[user, genre] / 2))
    return pa.table({"user": [f"u{number}" for number in user], "genre": genre, "y": liked})


def user_rows(folder, users):
    names = vocabulary(folder, 0)
    return load_file(f"{folder}/model.safetensors")[TABLE][[2 + names.index(f"u{user}") for user in users]]


@pytest.fixture(scope="module")
def monday(tmp_path_factory):
    data = {"train": visits(range(400), 12_000, 1), "labels": ["y"], "valid_fraction": 0}
    keys = {"config": {"batch_norm": True}, "epochs": 4, "batch_size": 512, "learning_rate": 0.003}
    return train(tmp_path_factory.mktemp("monday"), data, **keys)


def test_users_who_were_away_keep_their_auc_under_mondays_own_job(monday, tmp_path):
    job = load_job(f"{monday.output_dir}/job.yaml")
    assert (job.train.embedding_update, job.train.embedding_l2) == ("dense", 0.025)
    changes = {"model": {"name": monday.model_dir}, "data": {"train": visits(range(100), 4000, 2)}}
    tuesday = scarabs.train(job.updated(output_dir=str(tmp_path), train={"epochs": 10}, **changes))
    away = visits(range(100, 400), 3000, 3)
    before, after = (scarabs.load(run.model_dir).evaluate(away)["roc_auc"] for run in (monday, tuesday))
    assert before > 0.75
    assert after > before - 0.01


@pytest.mark.parametrize(
    "keys", [{}, {"embedding_update": "lazy"}, {"optimizer": "lion"}, {"optimizer": "sgd", "momentum": 0.9}]
)
def test_a_run_from_a_checkpoint_moves_only_the_rows_that_it_sees(monday, tmp_path, keys):
    source = last_checkpoint(monday.output_dir)
    data = {"train": visits(range(10), 300, 2), "labels": ["y"], "valid_fraction": 0}
    tuesday = train(tmp_path, data, model=str(source), weight_decay=0.1, **keys).model_dir
    assert torch.equal(user_rows(tuesday, range(10, 400)), user_rows(source, range(10, 400)))
    assert (user_rows(tuesday, range(10)) != user_rows(source, range(10))).any(1).all()
    old, new = (load_file(f"{folder}/model.safetensors") for folder in (source, tuesday))
    assert torch.equal(old["deep.norm0.running_mean"], new["deep.norm0.running_mean"])


def test_one_visit_does_not_undo_a_user_but_many_show_a_change(monday, tmp_path):
    changed = TASTES * np.where(np.arange(400) < 20, -1, 1)[:, None]
    rows = pa.concat_tables([visits(range(20), 2000, 2, changed), visits(range(20, 400), 380, 3)])
    data = {"train": rows, "labels": ["y"], "valid_fraction": 0}
    tuesday = train(tmp_path, data, model=monday.model_dir, epochs=10, batch_size=64)
    before, after = scarabs.load(monday.model_dir), scarabs.load(tuesday.model_dir)
    rare, frequent = visits(range(20, 400), 3000, 4), visits(range(20), 1000, 5, changed)
    assert after.evaluate(rare)["roc_auc"] > before.evaluate(rare)["roc_auc"] - 0.01
    assert before.evaluate(frequent)["roc_auc"] < 0.3 < 0.7 < after.evaluate(frequent)["roc_auc"]


def test_retrieval_keeps_the_vectors_of_users_who_were_away(tmp_path):
    def day(name, users, model):
        data = {"train": visits(users, 600, 1).rename_columns({"genre": "item"}), "valid_fraction": 0}
        return train(tmp_path / name, data, model=model, task="retrieval", weight_decay=0.1).model_dir

    first = day("monday", range(40), "two_tower")
    assert torch.equal(user_rows(day("tuesday", range(10), first), range(10, 40)), user_rows(first, range(10, 40)))
