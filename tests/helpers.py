import json
import os
import subprocess
import sys
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import scarabs
from scarabs.cli import app
from scarabs.core.job import Reading
from scarabs.core.job_file import load_job
from scarabs.core.zoo import ZOO
from scarabs.data.inputs import cut_into_pieces, open_sources
from scarabs.data.splits import divide, map_in_threads, open_splits
from scarabs.tables.tabular import ctr

ROOT = Path(__file__).parents[1]
SMALL = {"embedding_size": 4, "hidden_units": [16, 8]}


def small(model):
    keys = SMALL | {"second_units": [4], "heads": 2}
    return {key: keys[key] for key in ZOO[model].settings.model_fields if key in keys} if model in ZOO else SMALL


def job(folder, data, model="deepfm", config=None, workers=0, seed=3, overwrite=False, task="ctr", **train):
    train = {
        "batch_size": 128,
        "precision": "fp32",
        "report": False,
        **({} if "max_steps" in train else {"epochs": 1}),
        **train,
    }
    return {
        "task": task,
        "output_dir": str(folder),
        "seed": seed,
        "overwrite": overwrite,
        "data": data,
        "model": {"name": model, "config": small(model) | (config or {})},
        "train": train,
        "cluster": {"workers": workers, "device": "cpu"} | ({"cpus_per_worker": 1} if workers == 0 else {}),
    }


def train(*arguments, **keys):
    return scarabs.train(job(*arguments, **keys))


def write_job(path, keys):
    path.write_text(json.dumps(keys))
    return str(path)


def fit(rows, mapper=map_in_threads, **data):
    """The encoder that a job fits, and its findings."""
    checked = load_job({"task": "ctr", "data": {"train": rows, "labels": ["y"], "valid_fraction": 0, **data}})
    sources = open_splits(checked)
    ctr().check_input(checked, sources, None)
    task, findings = ctr().fit(checked, divide(checked, sources, mapper), mapper)
    return task.encoder, findings


def labelled(**columns):
    rows = len(next(iter(columns.values())))
    return pa.table({**columns, "y": [row % 2 for row in range(rows)]})


def read(path, **options):
    pieces = cut_into_pieces(open_sources(path, "data.train", Reading(**options)))
    return [row for piece in pieces for chunk in piece.chunks(skip_blank_rows=True) for row in chunk.table.to_pylist()]


def log_lines(folder):
    return list(map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines()))


def logged(folder, key="loss"):
    return [(line["step"], line[key]) for line in log_lines(folder) if key in line]


def losses(folder):
    return [loss for _, loss in logged(folder)]


def last_checkpoint(folder):
    return max((Path(folder) / "checkpoints").glob("step-*"), key=lambda path: int(path.name[5:]))


def tensors_in(checkpoint, kind):
    """Those of the `model` or the `optimizer`. Where several files have a tensor, they have taken its rows in turn."""
    parts = defaultdict(list)
    for file in sorted(Path(checkpoint).glob(f"*{kind}*.safetensors")):
        for name, tensor in load_file(file).items():
            parts[name].append(tensor)
    whole = {}
    for name, (first, *others) in parts.items():
        rows = (row for turn in zip_longest(first, *others) for row in turn if row is not None) if others else None
        whole[name] = torch.stack(list(rows)) if others else first
    return whole


def weights(folder):
    return tensors_in(last_checkpoint(folder), "model")


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def nearly(value):
    """`pytest.approx` at any depth."""
    if isinstance(value, dict):
        return {key: nearly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(nearly, value))
    return pytest.approx(value, rel=1e-4, abs=1e-6) if isinstance(value, float) else value


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in sorted(Path(folder).rglob("*"))}


def clean_environment(**extra):
    """Without what the tests' own Ray has set."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "GLOO_", "NCCL_"))}
    return kept | extra


def command(*arguments):
    return [sys.executable, "-m", "scarabs", *map(str, arguments)]


def run(*arguments, **options):
    options = {"env": clean_environment(), "timeout": 300, **options}
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def invoke(*arguments):
    """A command in this process, for speed."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def selected(request, parameter):
    """Its values among the selected tests that use the requesting fixture, so that `-k` spares the others' work."""
    tests = [test for test in request.session.items if test.path == request.path]
    return [test.callspec.params[parameter] for test in tests if request.fixturename in test.fixturenames]
