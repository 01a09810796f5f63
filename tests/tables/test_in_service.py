"""Inspecting a job, and putting its model to use: at scale, behind HTTP and as ONNX."""

import base64
import json
import os
import shutil
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import onnxruntime
import pandas as pd
import pyarrow.parquet as pq
import pytest

import scarabs
from scarabs.data.formats import text
from scarabs.inference import batch
from scarabs.inference.opening import ModelRequest
from scarabs.inference.predictor import Predictor
from scarabs.inference.serving import parsing, scoring
from scarabs.inference.serving.access import checked_key
from scarabs.inference.serving.openapi import described
from scarabs.inference.serving.options import ServerOptions
from scarabs.inference.serving.scoring import Scorer, Work
from scarabs.inference.serving.server import serving
from scarabs.inference.snapshot import snapshot_of
from tests import language, tasks
from tests.helpers import ROOT, invoke, job, nearly, snapshot, train, write_job

STORED = sorted(ROOT.glob("tests/fixtures/tasks-*/*"))


def as_sent(rows):
    return json.loads(
        json.dumps(rows, default=lambda x: base64.b64encode(x).decode() if isinstance(x, bytes) else str(x))
    )


def test_inspect_shows_what_pandas_counts_and_writes_nothing(files, tmp_path):
    path = write_job(
        tmp_path / "job.yaml",
        job(tmp_path / "run", files | {"features": {"user_id": {"kind": "category", "min_count": 9}}}),
    )
    lines = [line.split() for line in invoke("inspect", path).stdout.splitlines()]
    frames = [pd.read_parquet(files[split]) for split in ("train", "valid", "test")]
    known = frames[0].user_id.value_counts().loc[lambda counts: counts >= 9].index
    assert " ".join(lines[0]) == "Rows: 2,305 train, 403 valid, 292 test."
    assert ["user_id", "category", str(len(known)), "values", "job"] in lines
    assert ["user_id", *"000", *(f"{1 - rows.user_id.isin(known).mean():.1%}" for rows in frames)] in [
        line[:7] for line in lines
    ]
    assert ["Column", "Missing", "in", "train"] in [line[:4] for line in lines]
    assert ["price", *(f"{rows.price.isna().mean():.1%}" for rows in frames)] in lines
    assert [
        "1",
        *(part for rows in frames for part in (f"{rows.click.sum():,}", f"({rows.click.mean():.1%})")),
    ] in lines
    assert list(snapshot(tmp_path)) == [tmp_path / "job.yaml"]


def test_inspect_marks_the_tokens_that_are_learnt(llama, tmp_path):
    chat = [{"role": "user", "content": "Who sang?"}, {"role": "assistant", "content": "The owl."}]
    path = language.write_rows(tmp_path / "chats.jsonl", [{"messages": chat}])
    done = invoke("inspect", "task=sft", f"data.train={path}", "data.valid_fraction=0", f"model.name={llama}")
    before, _, learnt = done.stdout.rpartition("⟦")
    assert ("Who sang?" in before, learnt.strip().startswith("The owl."), "⟧" in learnt) == (True, True, True)


def test_a_large_input_goes_through_ray_data_to_the_same_output(trained, files, tmp_path, monkeypatch, ray_instance):
    rows = pd.read_parquet(files["train"])
    rows.assign(item_history=rows["item_history"].map(list)).to_csv(tmp_path / "in.csv", index=False)
    monkeypatch.setattr(text, "BLOCK_BYTES", 50_000)
    predict = "predict", trained.model_dir, tmp_path / "in.csv", "cluster.cpus_per_worker=2", "-o"
    assert "Ray" not in invoke(*predict, tmp_path / "here.parquet").stderr
    monkeypatch.setitem(batch.LARGE_BYTES, "tables", 100_000)
    assert "on Ray Data" in invoke(*predict, tmp_path / "there.parquet").stderr
    here, there = (pq.read_table(tmp_path / f"{name}.parquet").to_pylist() for name in ("here", "there"))
    assert (len(there), there) == (len(rows), nearly(here))
    rows.assign(price=[*rows.price[:-1], "dear"], item_history="[]").to_csv(tmp_path / "in.csv", index=False)
    before, done = snapshot(tmp_path), invoke(*predict, tmp_path / "there.parquet")
    assert (done.exit_code, f"row {len(rows)}, column 'price'" in done.stderr, snapshot(tmp_path)) == (2, True, before)


def answers_of(scorer, bodies):
    works = list(map(scoring.Work, bodies))
    while waiting := [work for work in works if not work.answer]:
        scorer.take_turn(waiting)
    return [work.answer for work in works]


@pytest.mark.parametrize("folder", STORED, ids=lambda path: path.name)
def test_every_task_answers_requests_as_predict_does(folder):
    rows = json.loads((folder / "expected.json").read_text())["rows"][:3]
    opening = ModelRequest.of(str(folder), ["max_new_tokens=3"] if folder.name in ("pretrain", "sft") else [])
    scorer = Scorer(Predictor(opening.folder, opening.task()))
    bodies = [{"rows": rows[:1]}, {"rows": [rows[0], {}]}, {"rows": rows[1:]}]
    (ok, first), (bad, error), (_, rest) = answers_of(scorer, [json.dumps(body).encode() for body in bodies])
    assert (ok, bad) == (200, 422)
    assert "row 2" in error and "field" in error
    found = json.loads(first)["predictions"] + json.loads(rest)["predictions"]
    expected = scarabs.load(folder).predict(rows, **opening.options)
    assert found == nearly([{key: row[key] for key in own} for row, own in zip(expected, found, strict=True)])
    request = described(scorer.task)["paths"]["/predict"]["post"]["requestBody"]
    jsonschema.validate(bodies[0], request["content"]["application/json"]["schema"])


def test_a_request_cannot_name_a_file_of_the_server(tmp_path):
    tasks.write_photos(tmp_path, 1)
    (photo,) = tmp_path.rglob("*.png")
    opening = ModelRequest.of(str(ROOT / "tests/fixtures/tasks-1/image_classification"), [])
    scorer = Scorer(Predictor(opening.folder, opening.task()))
    images = str(photo), {"path": str(photo)}, photo.read_bytes()
    answers = answers_of(scorer, [json.dumps({"rows": as_sent([{"image": image}])}).encode() for image in images])
    assert [status for status, _ in answers] == [422, 422, 200]


def scorer_of(folder, *settings):
    opening = ModelRequest.of(str(folder), settings)
    return Scorer(Predictor(opening.folder, opening.task()))


def as_body(rows):
    return json.dumps({"rows": rows}).encode()


def test_a_refusal_costs_no_more_cells_than_an_answer(trained, files, monkeypatch):
    scorer, cells, build = scorer_of(trained.model_dir), [], scoring.table_from_rows

    def counting(rows, name):
        cells.append(len(rows) * len({key for row in rows for key in row}))
        return build(rows, name)

    monkeypatch.setattr(scoring, "table_from_rows", counting)

    def cost(rows):
        cells.clear()
        return *answers_of(scorer, [as_body(rows)])[0], sum(cells)

    rows = as_sent(pq.read_table(files["valid"])[:400].to_pylist()) * 25
    status, answer, scoring_cost = cost(rows)
    expected = [row["probability"] for row in scarabs.load(trained.model_dir).predict(rows[:400])] * 25
    assert [row["probability"] for row in json.loads(answer)["predictions"]] == pytest.approx(expected, abs=1e-6)
    for bad, refusal, words in [
        ([{f"key {at}": 1} for at in range(10_000)], 422, "10,000 different keys"),
        ([row | {f"key {at}": 1} for at, row in enumerate(rows)], 422, "different keys"),
        ([*rows[:-1], rows[-1] | {"price": "dear"}], 422, "row 10000, column 'price'"),
        ([*rows[:-2], {}, rows[-1]], 422, "row 9999 has no field"),
        ([rows[0], rows[1] | {"item_history": [1] * parsing.MOST_ROW_LETTERS}], 413, "row 2 has over"),
    ]:
        status, answer, spent = cost(bad)
        assert (status, words in answer, spent <= 1.3 * scoring_cost) == (refusal, True, True), answer


def test_a_small_request_passes_a_large_one_and_an_abandoned_one_stops():
    scorer, passes = scorer_of(ROOT / "tests/fixtures/tasks-1/pretrain", "max_new_tokens=20"), []
    large, small = Work(as_body([{"text": "The owl"}] * 80)), Work(as_body([{"text": "The fox"}]))
    scorer.take_turn([large, small])
    assert (large.answer, small.answer[0], len(large.unscored)) == (None, 200, 9)

    def leave(*_):
        passes.append(1)
        large.is_abandoned = True

    scorer.predictor.model.get_input_embeddings().register_forward_hook(leave)
    scorer.take_turn([large])
    scorer.take_turn([large])
    assert (len(passes), large.answer) == (1, None)


@pytest.mark.parametrize("kind", ["retrieval", "adapter"])
def test_a_replica_that_starts_late_gets_the_model_of_the_start(kind, files, llama, tmp_path, ray_instance):
    run, settings = tmp_path / "all/run", {}
    if kind == "adapter":
        base, rows, settings = shutil.copytree(llama, tmp_path / "all/base"), language.chats(6), {"max_new_tokens": 4}
        language.train(run, "sft", str(base), rows, model={"lora": {}}, max_steps=2, learning_rate=0.05)
    else:
        rows = [{"user": f"u{at % 9}", "item": f"i{at % 23}"} for at in range(90)]
        data = {"train": rows, "columns": {"user": "user", "item": "item"}, "exclude_history": True}
        train(run, data, "two_tower", task="retrieval", max_steps=1)
    expected = scarabs.load(run).predict(rows, **settings)
    opening = ModelRequest.of(str(run), [])
    with snapshot_of(opening, opening.task()) as kept:
        for file in (tmp_path / "all").rglob("*.safetensors"):
            file.write_bytes(b"overwritten in place")
        shutil.rmtree(tmp_path / "all")
        assert kept.load().predict(rows, **settings) == expected


def test_predict_replaces_neither_its_models_data_nor_a_run(files, tmp_path):
    (tmp_path / "days").mkdir()
    data = {"train": "days/1.parquet", "valid": "valid-1.parquet", "test": "test.parquet"}
    data = {split: shutil.copy(files[split], tmp_path / name) for split, name in data.items()}
    named = {"train": str(tmp_path / "days"), "valid": str(tmp_path / "valid-*.parquet"), "test": str(data["test"])}
    run = train(tmp_path / "run", files | named, max_steps=1)
    new = shutil.copy(files["test"], tmp_path / "new.parquet")
    os.symlink(data["train"], tmp_path / "soft.parquet")
    os.link(data["valid"], tmp_path / "hard.parquet")
    os.link(new, tmp_path / "new-again.parquet")
    own = [*tmp_path.glob("*.parquet"), data["train"], tmp_path / "days", tmp_path / "run/metrics.jsonl"]
    own += [next((tmp_path / "run/checkpoints").rglob("*.parquet")), next((tmp_path / "run/cache").iterdir())]
    before = snapshot(tmp_path)
    for output in own:
        done = invoke("predict", run.model_dir, new, "-o", output)
        assert (done.exit_code, "would replace" in done.stderr) == (2, True), output
    assert snapshot(tmp_path) == before
    copied = shutil.copytree(run.model_dir, tmp_path / "elsewhere/model")
    assert "model's own data" in invoke("predict", copied, new, "-o", tmp_path / "soft.parquet").stderr
    assert [invoke("predict", run.model_dir, new, "-o", tmp_path / "run/out.csv").exit_code for _ in "12"] == [0, 0]


@pytest.mark.parametrize(("name", "mode"), [("scores.csv", 0o600), ("parts", 0o750)])
def test_an_output_keeps_its_mode_and_its_link(name, mode, trained, files, tmp_path):
    real, link = tmp_path / name, tmp_path / f"latest-{name}"
    invoke("predict", trained.model_dir, files["valid"], "-o", real)
    real.chmod(mode)
    link.symlink_to(real)
    assert invoke("predict", trained.model_dir, files["test"], "-o", link).exit_code == 0
    rows = pd.read_csv(real) if real.suffix else pd.read_parquet(real)
    assert (link.is_symlink(), real.stat().st_mode & 0o777, len(rows)) == (True, mode, 292)


@pytest.mark.parametrize("replicas", [1, 2], ids=["in this process", "on Ray Serve"])
def test_the_server_batches_good_requests_with_bad_ones(replicas, trained, files, ray_instance):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Cannot listen" in invoke("serve", trained.model_dir, "--port", port).stderr

    def ask(route, body=None, key="sesame", **headers):
        headers["Authorization"] = f"Bearer {key}"
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            answer = urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}{route}", body, headers))
        except urllib.error.HTTPError as refusal:
            answer = refusal
        return answer.status, json.load(answer)

    rows = as_sent(pq.read_table(files["valid"])[:60].to_pylist())
    expected = [row["probability"] for row in scarabs.load(trained.model_dir).predict(files["valid"])]
    bodies = [
        {"rows": [rows[0], row | ([{}, {"price": "dear"}, {"price": [1]}][at % 3])]} for at, row in enumerate(rows)
    ]
    options = ServerOptions(port=port, replicas=replicas, key=checked_key("sesame", "127.0.0.1", False))
    with serving(ModelRequest.of(trained.model_dir, []), options), ThreadPoolExecutor(16) as pool:
        assert [ask("/predict", bodies[0], "sesam")[0], ask("/openapi.json", key="")[0]] == [401, 401]
        assert ask("/health", key="") == (200, {"status": "ok"})
        for at, (status, answer) in enumerate(pool.map(lambda body: ask("/predict", body), bodies)):
            if at % 3:
                assert (status, "row 2, column 'price'" in answer["error"]) == (422, True)
            else:
                assert answer["predictions"][1]["probability"] == pytest.approx(expected[at], abs=1e-6)
        status, health = ask("/health")
        assert (status, health["status"], health["model"]) == (200, "ok", trained.model_dir)
        assert "user_id" in json.dumps(ask("/openapi.json")[1]["paths"]["/predict"])
        odd = [b"{", b"[" * 9999, b"\xff", {"rows": "/etc/hosts"}, {"rows": [1]}, {"rows": [{}] * 10_001}, {"rows": []}]
        assert [ask("/predict", body)[0] for body in odd] == [400, 400, 400, 422, 422, 413, 200]
        assert [ask("/predict")[0], ask("/other")[0], ask("/predict", b"{}", **{"Content-Length": "99999999"})[0]] == [
            405,
            404,
            413,
        ]


def exported(model, rows, output):
    done = invoke("export", model, "--format", "onnx", "--output", output)
    assert done.exit_code == 0, done.stderr
    file = output if output.suffix else output / "model.onnx"
    session = onnxruntime.InferenceSession(file)
    found = session.run(None, scarabs.encoder(file.parent)(rows))
    return {output.name: values for output, values in zip(session.get_outputs()[1:], found[1:], strict=True)}


@pytest.mark.parametrize("name", ["ctr", "labels", "text_classification", "image_classification"])
def test_onnxruntime_gives_what_predict_gives(name, trained, files, tmp_path):
    folder = ROOT / "tests/fixtures/tasks-1" / name
    model, rows = (
        (trained.model_dir, files["test"])
        if name == "ctr"
        else (folder, json.loads((folder / "expected.json").read_text())["rows"])
    )
    found, expected = (
        exported(model, rows, tmp_path / ("own.onnx" if name == "ctr" else "out")),
        scarabs.load(model).predict(rows),
    )
    assert found
    for column, values in found.items():
        np.testing.assert_allclose(values, [row[column] for row in expected], rtol=0, atol=1e-4)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_an_export_that_cannot_be_made_leaves_nothing(trained, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for model, output, words in [
        (ROOT / "tests/fixtures/tasks-1/sft", "out", "is neither"),
        (trained.model_dir, "", "holds files"),
        (trained.model_dir, "model.onnx", "would replace"),
    ]:
        done = invoke("export", model, "--format", "onnx", "--output", tmp_path / output)
        assert (done.exit_code, words in done.stderr) == (2, True)
    assert snapshot(tmp_path) == {tmp_path / "config.json": b"mine"}
