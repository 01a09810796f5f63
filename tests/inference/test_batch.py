"""`predict` and `evaluate` on workers, against the same commands in one process."""

import gzip
import json
import pickle
import shutil
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

import scarabs
from scarabs.cluster import driver_files
from scarabs.core.job import Cluster
from scarabs.core.storage import Place
from scarabs.data.formats import text
from scarabs.data.splits import map_in_threads
from scarabs.inference import batch
from scarabs.inference.actors import pool_size
from scarabs.inference.opening import ModelRequest
from scarabs.inference.predictor import Predictor
from scarabs.inference.serving.server import gpu_share
from scarabs.inference.snapshot import snapshot_of
from tests import language
from tests.helpers import ROOT, invoke, nearly, snapshot

STORED = sorted(ROOT.glob("tests/fixtures/tasks-*/*"))


def sent(value):
    return pickle.loads(pickle.dumps(value))


class Distant:
    """Stands in for Ray's actors: it opens the model by itself, and shares no object with the driver."""

    mapper = staticmethod(map_in_threads)
    sees_output = True

    def __init__(self, opening):
        self.predictor = Predictor(opening.folder, sent(opening).task(), "cpu")

    def score(self, work, pieces):
        work, pieces = sent((work, pieces))
        if not self.sees_output:
            writer, *others = work.args
            work = type(work)(work.func, replace(writer, inbox=writer.inbox.parent / "not-mounted"), *others)
        return closing(sent(result) for piece in pieces for result in work(self.predictor, piece))


@pytest.fixture
def distant(monkeypatch):
    monkeypatch.setattr(batch, "scorers_for", contextmanager(lambda opening, *_, **__: iter([Distant(opening)])))


@pytest.fixture
def rows(files, tmp_path, monkeypatch):
    """A file of several pieces."""
    frame = pd.read_parquet(files["train"])
    frame.assign(item_history=frame["item_history"].map(list)).to_csv(tmp_path / "in.csv", index=False)
    monkeypatch.setattr(text, "BLOCK_BYTES", 50_000)
    return tmp_path / "in.csv"


def probabilities(model, rows):
    return [row["probability"] for row in scarabs.load(model).predict(rows)]


@pytest.mark.parametrize("folder", STORED, ids=lambda path: path.name)
def test_the_driver_needs_no_model_for_any_tasks_metrics(folder, distant, tmp_path):
    recorded = json.loads((folder / "expected.json").read_text())
    done = invoke("evaluate", folder, language.write_rows(tmp_path / "rows.jsonl", recorded["rows"]))
    scores = json.loads(done.stdout)  # a later release may give more metrics
    assert {name: scores[name] for name in recorded["metrics"]} == nearly(recorded["metrics"])


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.jsonl.gz", "out.parquet", "parts", "unmounted"])
def test_pieces_join_to_one_output_in_order(name, trained, rows, distant, tmp_path, monkeypatch):
    monkeypatch.setattr(Distant, "sees_output", name != "unmounted")
    output = tmp_path / name
    assert invoke("predict", trained.model_dir, rows, "-o", output).exit_code == 0
    if "jsonl" in name:
        found = pd.DataFrame(map(json.loads, gzip.decompress(output.read_bytes()).splitlines()))
    else:
        found = pd.read_csv(output, sep="\t" if "tsv" in name else ",") if "sv" in name else pd.read_parquet(output)
    assert list(found.user_id) == list(pd.read_csv(rows).user_id)
    assert list(found.probability) == nearly(probabilities(trained.model_dir, rows))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", name]
    if output.is_dir():
        success, *parts = sorted(path.name for path in output.iterdir())
        assert (success, parts[:3]) == ("_SUCCESS", [f"part-0000{number}.parquet" for number in range(3)])


@pytest.mark.parametrize("task", ["sft", "retrieval"])
def test_json_rows_come_back_as_they_were_written(task, distant, tmp_path):
    folder = ROOT / "tests/fixtures/tasks-1" / task
    known = json.loads((folder / "expected.json").read_text())["rows"][0]
    rows = [
        known | {"tags": ["a", "b"], "about": {"source": {"page": 1}}, "odd": '["text"]'},
        known | {"tags": [], "about": {"other": [1, "\ud800"]}, "odd": [1.5, 2]},
    ]
    file, output = language.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "scored.jsonl"
    assert invoke("predict", folder, file, "--output", output).exit_code == 0
    for found in map(json.loads, output.read_text().splitlines()), scarabs.load(folder).predict(file):
        assert [{name: row[name] for name in rows[0]} for row in found] == rows


def test_a_bad_last_row_leaves_the_earlier_parts(trained, rows, tmp_path):
    predict = "predict", trained.model_dir, rows, "-o", tmp_path / "parts"
    invoke(*predict)
    frame = pd.read_csv(rows)
    frame.assign(price=[*frame.price[:-1], "dear"]).to_csv(rows, index=False)
    before, done = snapshot(tmp_path), invoke(*predict)
    assert (done.exit_code, "column 'price'" in done.stderr, snapshot(tmp_path)) == (2, True, before)


def test_actors_write_their_own_parts_and_evaluate(trained, rows, tmp_path, monkeypatch, ray_instance):
    written_here, write = [], Place.write_bytes
    monkeypatch.setattr(Place, "write_bytes", lambda *given: written_here.append(given[0].name) or write(*given))
    assert "2 workers" in invoke("predict", trained.model_dir, rows, "cluster.workers=2", "-o", tmp_path / "out").stderr
    assert written_here == ["open", "_SUCCESS"]
    assert pq.read_table(tmp_path / "out")["probability"].to_pylist() == nearly(probabilities(trained.model_dir, rows))
    (packed := tmp_path / "in.csv.gz").write_bytes(gzip.compress(rows.read_bytes()))
    done = invoke("evaluate", trained.model_dir, packed, "cluster.workers=1", f"data.cache_dir={tmp_path}/cache")
    assert ("pieces of input on Ray Data" in done.stderr, list((tmp_path / "cache").iterdir())) == (True, [])
    assert json.loads(done.stdout) == nearly(scarabs.load(trained.model_dir).evaluate(rows))


def test_another_node_gets_one_copy_with_dpos_reference(llama, tmp_path, monkeypatch, ray_instance):
    base, pairs = shutil.copytree(llama, tmp_path / "all/base"), language.pairs(6)
    run = language.train(tmp_path / "all/run", "dpo", str(base), pairs, max_steps=1)
    expected, opening = scarabs.load(run.model_dir).evaluate(pairs), ModelRequest.of(run.model_dir, [])
    (tmp_path / "node").mkdir()
    monkeypatch.setattr(driver_files, "BLOCK_BYTES", 30_000)
    with snapshot_of(opening, opening.task(), with_reference=True) as kept, monkeypatch.context() as elsewhere:
        shutil.rmtree(tmp_path / "all")
        elsewhere.setattr(tempfile, "tempdir", str(tmp_path / "node"))
        predictors = [kept.load() for _ in range(2)]
        assert [predictor.evaluate(pairs) for predictor in predictors] == [expected] * 2
        assert len(list(tmp_path.glob("node/*/*/files/model/model.safetensors"))) == 1
        del predictors
    assert list(tmp_path.glob("node/*/*")) == []


def test_a_stated_device_is_followed(trained, files, tmp_path, monkeypatch):
    arguments = trained.model_dir, files["test"]
    assert "torch finds none" in invoke("predict", *arguments, "cluster.device=gpu", "-o", tmp_path / "a.csv").stderr
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert invoke("predict", *arguments, "cluster.device=cpu", "-o", tmp_path / "a.csv").exit_code == 0
    assert invoke("evaluate", *arguments, "cluster.device=cpu").exit_code == 0


HEAD, GPU_NODES, CPU_NODES = ({"CPU": 0}, 1), ({"CPU": 16, "GPU": 2}, 3), ({"CPU": 8}, 2)


@pytest.mark.parametrize(
    ("cluster", "nodes", "pieces", "on_gpus", "expected"),
    [
        ({}, [HEAD, GPU_NODES, CPU_NODES], 100, True, (6, 100, 8)),
        ({}, [GPU_NODES], 4, True, (4, 4, 8)),
        ({}, [({"CPU": 1, "GPU": 2}, 1)], 9, True, (2, 9, 0.5)),
        ({}, [HEAD], 9, True, (1, 9, 1)),
        ({}, [HEAD, CPU_NODES], 100, False, (16, 100, 1)),
        ({}, [HEAD, CPU_NODES], 4, False, (4, 4, 4)),
        ({"workers": 3, "cpus_per_worker": 8}, [CPU_NODES], 100, False, (2, 3, 8)),
    ],
)
def test_a_pool_fills_the_cluster(cluster, nodes, pieces, on_gpus, expected):
    assert pool_size(Cluster(**cluster), nodes, pieces, on_gpus) == expected


@pytest.mark.parametrize("gpus", [1, 2, 3, 8])
def test_every_replica_finds_room_on_a_gpu(gpus):
    for replicas in range(1, 300):
        share = round(gpu_share(gpus, replicas) * 10_000)
        on_each = 10_000 // share
        assert on_each * gpus >= replicas
    assert (gpu_share(2, 3), gpu_share(2, 1), gpu_share(0, 2)) == (0.5, 1, 1)
