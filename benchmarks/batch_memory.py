"""How the memory of `predict` and `evaluate` on Ray grows with the input, for a model with a large table."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import arguments, report
from watching import DRIVER, watched

import scarabs
from scarabs.core.console import console

TABLE_ROWS, WIDTH, FILE_ROWS = 8_000_000, 16, 250_000


def peaks(*command: object) -> list[str]:
    """The most private memory that the driver and the worker had, in MB."""
    _, usage = watched("-m", "scarabs", *command, "cluster.workers=1")
    return [usage.peak_megabytes(title, private=True) for title in (DRIVER, "ray::MapWorker")]


def measure(folder: Path, file_counts: list[int]) -> None:
    random, files = np.random.default_rng(0), [folder / f"{number}.parquet" for number in range(max(file_counts))]
    for file in files:
        ids = {name: random.integers(10**9, size=FILE_ROWS) for name in ("user", "item")}
        pq.write_table(pa.table({"label": random.random(FILE_ROWS) < 0.3} | ids), file)
    features = {name: {"kind": "category", "hash_buckets": TABLE_ROWS // 2} for name in ("user", "item")}
    job = {
        "task": "ctr",
        "output_dir": str(folder / "run"),
        "data": {"train": str(files[0]), "labels": ["label"], "features": features, "valid_fraction": 0},
        "model": {"name": "dnn", "config": {"embedding_size": WIDTH, "hidden_units": [16]}},
        "train": {"max_steps": 1, "optimizer": "sgd", "report": False},
        "cluster": {"workers": 0},
    }
    model = scarabs.train(job).model_dir
    print(f"The weights take {Path(model, 'model.safetensors').stat().st_size / 1e6:,.0f} MB.")
    rows = (
        [command, f"{count * FILE_ROWS:,}", *peaks(command, model, *files[:count], *output)]
        for command, output in {"predict": ["--output", folder / "parts"], "evaluate": []}.items()
        for count in file_counts
    )
    report(["Command", "Rows", "Driver, MB", "Worker, MB"], rows)


if __name__ == "__main__":
    arguments(__doc__).parse_args()
    console.quiet = True
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), [2, 20])
