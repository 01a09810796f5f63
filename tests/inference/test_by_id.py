"""Recommending and ranking by id, from Python and through a replica's routes."""

import json
import runpy
import shutil
import sys

import jsonschema
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import scarabs
from scarabs import InputError
from scarabs.inference.serving.openapi import described
from scarabs.inference.serving.scoring import Scorer, Work
from scarabs.simulate import shop
from tests.helpers import ROOT, invoke, job, nearly, train
from tests.processes import free_port

TABLES = {name: table.to_pandas() for name, table in shop(700, users=20, items=60).items()}
LOG = TABLES["events"].assign(time=lambda rows: rows.time.astype(str))
LATER = LOG[660:].to_dict("records")
RETRIEVERS = ["two_tower", "sasrec", "ease"]
PHONE = {"device": "phone"}


def data(**keys):
    joins = [{"table": TABLES["users"], "key": "user_id"}, {"table": TABLES["items"], "key": "item_id"}]
    splits = {"train": LOG[:600], "valid": LOG[600:660], "test": LOG[660:]}
    return splits | {"labels": ["click"], "columns": {"time": "time"}, "join": joins} | keys


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_id")
    runs = {"ranker": train(folder / "ranker", data(past=True), learning_rate=0.03)}
    for name in RETRIEVERS:
        keys = data(exclude_history=True, past={"history": 5} if name == "two_tower" else None)
        keys = job(folder / name, keys, name, task="retrieval")
        runs[name] = scarabs.train(keys | {"train": {"report": False}} if name == "ease" else keys)
    return runs


@pytest.fixture(scope="module")
def models(runs):
    return {name: scarabs.load(run.output_dir) for name, run in runs.items()}


@pytest.fixture(scope="module")
def chain(models):
    return server(models["sasrec"], models["ranker"], 15)


def server(model, ranker=None, candidates=None):
    """Gives the answer, or the status and the message. What it accepts must fit its own description."""
    scorer = Scorer(model, ranker, candidates)
    paths = described(scorer.task, scorer.by_id.recommender)["paths"]

    def post(route, **body):
        work = Work(json.dumps(body).encode(), route)
        while not work.answer:
            scorer.take_turn([work])
        status, answer = work.answer[0], json.loads(work.answer[1].encode())
        if status != 200:
            return status, answer["error"]
        operation = paths[route]["post"]
        for value, part in (body, operation["requestBody"]), (answer, operation["responses"]["200"]):
            jsonschema.Draft202012Validator(part["content"]["application/json"]["schema"]).validate(value)
        return answer

    return post


def scores_of(answer):
    return dict(zip(answer["items"], answer["scores"], strict=True))


def test_a_served_score_is_the_batch_score_of_the_same_user_item_and_moment(runs, models, tmp_path):
    post, served = server(models["ranker"]), []
    for row in LATER:
        context = {"time": row["time"], "device": row["device"]}
        answer = post("/rank", user=row["user_id"], items=[3, row["item_id"], 41], context=context)
        assert answer["scores"] == sorted(answer["scores"], reverse=True)
        served.append(scores_of(answer)[row["item_id"]])
    LOG[660:].to_csv(tmp_path / "rows.csv", index=False)
    invoke("predict", runs["ranker"].output_dir, tmp_path / "rows.csv", "--output", tmp_path / "scores.parquet")
    assert served == pytest.approx(pd.read_parquet(tmp_path / "scores.parquet").probability.tolist(), abs=1e-6)
    # The run scored its test rows from features that were made for training.
    assert log_loss(LOG.click[660:], served) == pytest.approx(runs["ranker"].metrics["test"]["log_loss"], abs=1e-6)
    assert np.std(served) > 0.01


@pytest.mark.parametrize("name", RETRIEVERS)
def test_served_items_are_the_batch_items_of_the_same_user_and_moment(runs, models, name):
    post, rows, gains = server(models[name]), [row for row in LATER if row["click"]], []
    batch = models[name].predict([{"user_id": row["user_id"], "time": row["time"]} for row in rows])
    for row, predicted in zip(rows, batch, strict=True):
        answer = post("/recommend", user=row["user_id"], context={"time": row["time"]})
        assert answer == nearly({"items": predicted["prediction"], "scores": predicted["scores"]})
        gains.append(sum(1 / np.log2(at + 2) for at, item in enumerate(answer["items"]) if item == row["item_id"]))
    assert np.mean(gains) == pytest.approx(runs[name].metrics["test"]["ndcg_at_k"])


def test_events_in_a_request_count_as_if_the_run_had_stored_them(models, tmp_path):
    shorter = scarabs.load(train(tmp_path, data(past=True, test=None), learning_rate=0.03).output_dir)
    post, items, context = server(shorter), list(range(60)), PHONE | {"time": "2025-01-29 00:30"}
    user = LATER[-1]["user_id"]
    before = post("/rank", user=user, items=items, context=context)
    expected = nearly(scores_of(models["ranker"].rank(user, items, context)))
    assert scores_of(post("/rank", user=user, items=items, context=context, events=LATER)) == expected
    rows = [{"user_id": user, "item_id": item} | context for item in items]
    predicted = post("/predict", rows=rows, events=LATER)["predictions"]
    assert dict(enumerate(row["probability"] for row in predicted)) == expected
    assert scores_of(before) != expected
    assert post("/rank", user=user, items=items, context=context) == before


@pytest.mark.parametrize("now", [LOG.time[300], LOG.time.max(), "2025-06-01 12:00:00"])
def test_events_without_a_time_come_just_before_the_requests_moment(models, chain, now):
    recent = [
        {"item_id": item, "time": str(pd.Timestamp(now) - pd.Timedelta(ms, "ms"))} for item, ms in [(4, 2), (9, 1)]
    ]
    request = {"user": "visitor", "context": PHONE | {"time": now}}
    answer = chain("/recommend", **request, events=[4, 9])
    assert scores_of(answer) == pytest.approx(scores_of(chain("/recommend", **request, events=recent)), abs=1e-4)
    assert answer != chain("/recommend", **request, exclude=[4, 9])


@pytest.mark.parametrize("name", RETRIEVERS)
def test_each_request_has_its_own_top_k_exclusions_and_allowed_items(models, name):
    post = server(models[name])
    everything = post("/recommend", user=7, top_k=10**30)
    best = everything["items"]
    chosen = LOG[:600].query("click == 1")
    assert not set(best) & set(chosen.item_id[chosen.user_id == 7])
    assert set(models[name].recommend(7, 100, exclude_history=False)["items"]) == set(chosen.item_id)
    assert post("/recommend", user="7", top_k=3) == nearly({key: own[:3] for key, own in everything.items()})
    assert post("/recommend", user=7.0, exclude=[str(best[0]), best[2], "none"])["items"] == [best[1], *best[3:12]]
    assert post("/recommend", user=7, among=[best[9], "none", str(best[4]), best[4]])["items"] == [best[4], best[9]]
    assert post("/recommend", user=7, among=best[:2], exclude=best[:1])["items"] == best[1:2]
    assert post("/recommend", user=7, among=[]) == {"items": [], "scores": []}
    assert post("/recommend", user=7, exclude=[], events=[])["items"] == best[:10]
    assert models[name].recommend(np.int64(7), exclude=np.array(best[:1]), among={*best[:3]})["items"] == best[1:3]

    ranked = post("/rank", user=7, items=["none", best[5], str(best[0]), best[0]])
    expected = [everything["scores"][0], everything["scores"][5], None]
    assert ranked == nearly({"items": [str(best[0]), best[5], "none"], "scores": expected})
    assert post("/rank", user=7, items=[]) == {"items": [], "scores": []}


@pytest.mark.parametrize("name", RETRIEVERS)
def test_an_unknown_user_gets_popular_items_until_a_request_brings_events(models, name):
    post, counts = server(models[name]), LOG[:600].query("click == 1").item_id.value_counts()
    for user in None, "visitor":
        popular = post("/recommend", user=user, top_k=5)["items"]
        assert counts[popular].tolist() == counts[:5].tolist()
    events = [popular[0], {"item_id": popular[1], "click": 0}, {"item_id": popular[2], "user_id": 3}, "none"]
    answer = post("/recommend", user="visitor", top_k=100, events=events)
    assert set(counts.index) - set(answer["items"]) == {popular[0]}
    assert counts[answer["items"]].tolist() != sorted(counts[answer["items"]], reverse=True)


@pytest.mark.parametrize("user", [7, None])
def test_a_chain_gives_the_rankers_best_of_the_retrieved_items(models, chain, user):
    candidates = models["sasrec"].recommend(user, 15, exclude=[0])["items"]
    rows = models["ranker"].predict([{"user_id": user, "item_id": item} | PHONE for item in candidates])
    rows.sort(key=lambda row: -row["probability"])
    expected = {"items": [row["item_id"] for row in rows[:4]], "scores": [row["probability"] for row in rows[:4]]}
    assert chain("/recommend", user=user, top_k=4, exclude=[0], context=PHONE) == nearly(expected)
    assert chain("/rank", user=user, items=candidates, top_k=4, context=PHONE) == nearly(expected)
    keys = {"exclude": [0], "context": PHONE, "ranker": models["ranker"], "candidates": 15}
    assert models["sasrec"].recommend(user, 4, **keys) == nearly(expected)
    assert len(chain("/recommend", user=user, top_k=20, context=PHONE)["items"]) == 20
    assert chain("/recommend", user=user, among=[], context=PHONE) == {"items": [], "scores": []}


def test_an_item_may_be_new_and_bring_values_of_its_own(models, chain):
    items = [5, {"item_id": "new", "topic": "music", "price": 3.5}, {"item_id": 6, "device": "tablet"}, "café 1", 2**70]
    items.append({"item_id": 7, "price": "0.5", "age": 70})
    entries = [item if isinstance(item, dict) else {"item_id": item} for item in items]
    rows = [models["ranker"].predict({"user_id": 2} | PHONE | entry)[0] for entry in entries]
    answer = chain("/rank", user=2, items=[*items, "5"], context=PHONE)
    assert scores_of(answer) == nearly({row["item_id"]: row["probability"] for row in rows})
    frame = pd.DataFrame({"item_id": [5, 6], "device": ["phone", "tablet"]})
    assert scores_of(models["ranker"].rank(2, frame)) == nearly({5: rows[0]["probability"], 6: rows[2]["probability"]})


@pytest.mark.parametrize(
    ("route", "fields", "status", "words"),
    [
        ("/recommend", {"topk": 3}, 422, "Did you mean 'top_k'?"),
        ("/recommend", {"user": [7]}, 422, "user is [7], which is no id"),
        ("/recommend", {"user": "\ud800"}, 422, "which is no id"),
        ("/recommend", {"top_k": 0}, 422, "top_k is 0"),
        ("/recommend", {"top_k": True}, 422, "top_k is True"),
        ("/recommend", {"exclude": "1,2"}, 422, "exclude is '1,2'. Give a list"),
        ("/recommend", {"among": [1, None]}, 422, "among[1] is None"),
        ("/recommend", {"among": [1] * 100_001}, 413, "at most 100,000"),
        ("/recommend", {"context": {}}, 422, "context has no field 'device'"),
        ("/recommend", {"context": {"devise": "phone"}}, 422, "Did you mean 'device'?"),
        ("/recommend", {"context": PHONE | {"time": "soon"}}, 422, "context, field 'time': 'soon' is not a time"),
        ("/recommend", {"user": None, "events": [1]}, 422, "Events belong to a user"),
        ("/recommend", {"events": [1, {"item_id": 2, "time": "soon"}]}, 422, "events[1], field 'time'"),
        ("/recommend", {"events": [{"click": 1}]}, 422, "events[0] has no field 'item_id'"),
        ("/rank", {}, 422, "needs 'items'"),
        ("/rank", {"items": 3}, 422, "items is 3. Give a list"),
        ("/rank", {"items": [1, 1.5]}, 422, "items[1] is 1.5, which is no id"),
        ("/rank", {"items": [1] * 10_001}, 413, "at most 10,000"),
        ("/rank", {"items": ["x" * 5_000_000]}, 413, "4 MB"),
        ("/rank", {"items": [1], "context": [1]}, 422, "context is [1]"),
        ("/rank", {"items": [1], "context": {"device": ["a", "b"]}}, 422, "context, field 'device'"),
        ("/rank", {"items": [1], "context": PHONE | {"click": 1}}, 422, "unknown field 'click'"),
        ("/rank", {"items": [1, 1, {"item_id": 2, "price": "dear"}]}, 422, "items[2], field 'price': 'dear'"),
        ("/rank", {"items": [{"item_id": 1} | PHONE, 2], "context": {}}, 422, "items[1] has no field 'device'"),
    ],
)
def test_a_bad_request_gets_one_message(chain, route, fields, status, words):
    found, message = chain(route, **{"user": 7, "context": PHONE} | fields)
    assert (found, words in message) == (status, True), message


def test_a_model_says_what_it_cannot_do(runs, models, trained):
    without_ids = scarabs.load(trained.model_dir)
    assert server(without_ids)("/rank", user=1, items=[1])[0] == 404
    assert server(models["ranker"])("/recommend", user=1)[0] == 404
    for call, words in [
        (lambda: without_ids.rank(1, [1]), "data.columns.user"),
        (lambda: models["ranker"].recommend(1), "Only a model for retrieval"),
        (lambda: models["ease"].recommend(1, ranker=models["sasrec"]), "A ranker is a model for ctr"),
        (lambda: models["ease"].recommend(1, ranker="runs/ranker"), "scarabs.load"),
        (lambda: models["ease"].recommend(1, candidates=5), "Name a ranker"),
    ]:
        with pytest.raises(InputError, match=words):
            call()
    result = invoke("serve", runs["ranker"].output_dir, "--ranker", runs["ease"].output_dir, "--port", free_port())
    assert (result.exit_code, "model for retrieval" in result.output) == (2, True)


def test_a_retrieval_model_without_a_store_recommends_by_id(tmp_path):
    rows = LOG[["user_id", "item_id", "device"]].assign(item_id=lambda rows: "film-" + rows.item_id.astype(str))
    keys = {"train": rows, "user_features": ["device"], "exclude_history": True}
    model = scarabs.load(train(tmp_path, keys, "two_tower", task="retrieval").output_dir)
    best = model.predict({"user_id": 7} | PHONE)[0]["prediction"]
    post = server(model)
    assert post("/recommend", user=7, context=PHONE)["items"] == best
    assert post("/recommend", user=7, context=PHONE, top_k=9, events=best[:1])["items"] == best[1:]
    assert "context has no field 'device'" in post("/recommend", user=7)[1]
    with pytest.raises(InputError, match="reads nothing from past events"):
        model.recommend(7, context=PHONE, events=best[:1], exclude_history=False)


def test_a_server_does_not_start_without_its_store(runs, tmp_path):
    shutil.copytree(runs["ranker"].model_dir, tmp_path / "model")
    with pytest.raises(InputError, match=r"Copy the files events-\*\.arrow"):
        server(scarabs.load(tmp_path / "model"))


def test_the_demo_trains_a_model_that_needs_only_an_id(tmp_path, monkeypatch):
    keys = ["cluster.workers=0", "train.max_steps=1", "train.refit=false", "train.report=false"]
    monkeypatch.setattr(sys, "argv", ["demo", *keys, f"output_dir={tmp_path}"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("scarabs.simulate.shop", lambda events, seed: shop(500, seed, users=20, items=60))
    runpy.run_path(str(ROOT / "jobs/recommend.py"), run_name="__main__")
    assert len(scarabs.load(tmp_path).recommend(7)["items"]) == 10
