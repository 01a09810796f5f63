"""What a worker holds, sends and updates when a table is sharded, and how long a save holds up the steps.

The workers are processes of `torchrun` on this machine, and their traffic is what crosses its loopback interface.
"""

import json
import math
import os
import resource
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from common import arguments, report, run_workers

import scarabs
from scarabs.core.console import console
from scarabs.training import saving
from scarabs.training.loop import Loop

FIELDS, BATCH = 26, 4096


def clicks(file: Path, steps: int) -> Path:
    """Ids have long tails, as a log's do."""
    random, rows = np.random.default_rng(0), steps * BATCH
    ids = {f"C{number}": (1e9 ** random.random(rows)).astype(np.int64) for number in range(FIELDS)}
    pq.write_table(pa.table({"label": random.random(rows) < 0.3} | ids), file)
    return file


def job_for(file: Path, rows: int, output: Path, **train: Any) -> dict[str, Any]:
    features = {f"C{number}": {"kind": "category", "hash_buckets": rows // FIELDS} for number in range(FIELDS)}
    return {
        "task": "ctr",
        "output_dir": str(output),
        "overwrite": True,
        "data": {"train": str(file), "labels": ["label"], "features": features, "valid_fraction": 0},
        "model": {"name": "dnn", "config": {"embedding_size": 16, "hidden_units": [64]}},
        "train": {"batch_size": BATCH, "epochs": 1, "precision": "fp32", "log_every": 1, "report": False} | train,
    }


def work(jobs: list[dict[str, Any]]) -> None:
    """One worker's process. It leaves its figures for each job beside that job's folder."""
    real_step, updated, sent = Loop.step, [], []

    def step(loop: Any, *arguments: Any) -> Any:
        result = real_step(loop, *arguments)
        updated.append(sum(len(table.parameter) for table in loop.engine.tables.values()))
        loop.world.add_counts([0])  # so that every worker has ended the step
        sent.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
        return result

    Loop.step = step
    for job in jobs:
        updated.clear(), sent.clear()
        scarabs.train(job)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        figures = {"peak": peak, "updated": mean(updated), "sent": float(median(np.diff(sent)))}
        Path(f"{job['output_dir']}.{os.environ['RANK']}.json").write_text(json.dumps(figures))


def launch(workers: int, jobs: list[dict[str, Any]]) -> list[list[dict[str, float]]]:
    """For each job, each worker's figures."""
    run_workers(__file__, workers, jobs)
    files = ([Path(f"{job['output_dir']}.{rank}.json") for rank in range(workers)] for job in jobs)
    return [[json.loads(file.read_text()) for file in own] for own in files]


def memory(folder: Path) -> None:
    file, rows, alone = clicks(folder / "clicks.parquet", 10), [], None
    for workers in 1, 4:
        (figures,) = launch(workers, [job_for(file, 20_000_000, folder / "run")])
        lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        peak, losses = max(own["peak"] for own in figures), np.array([line["loss"] for line in lines])
        alone = alone or (peak, losses)
        rows.append([workers, f"{peak / 1e9:.2f}", f"{peak / alone[0]:.2f}", f"{abs(losses - alone[1]).max():.1g}"])
    report(["Workers", "Largest process, GB", "Of one worker's", "Largest difference in the first ten losses"], rows)


def traffic(folder: Path) -> None:
    file, rows, kinds = clicks(folder / "clicks.parquet", 10), [], ("replicated", "rows")
    for workers in 2, 4, 8:
        jobs = [job_for(file, 1_000_000, folder / kind, embedding_sharding=kind) for kind in kinds]
        for kind, figures in zip(kinds, launch(workers, jobs), strict=True):
            most = max(own["updated"] for own in figures)
            rows.append([kind, workers, f"{figures[0]['sent'] / workers / 1e6:.2f}", f"{most:,.0f}"])
    report(["Table", "Workers", "Sent by a worker in a step, MB", "Rows that it updates"], sorted(rows))


def saves(folder: Path) -> None:
    """Each save has ended before the next begins, as it has when they are a minute apart."""
    file, rows, real_save, seconds = clicks(folder / "clicks.parquet", 4), [], Loop.save, []

    def save(loop: Loop) -> None:
        started = time.perf_counter()
        real_save(loop)
        seconds.append(time.perf_counter() - started)
        loop.saver.wait()

    Loop.save = save
    for name, threshold in ("In the foreground", math.inf), ("In the background", saving.BACKGROUND_FROM_BYTES):
        saving.BACKGROUND_FROM_BYTES = threshold
        seconds.clear()
        scarabs.train(job_for(file, 15_625_000, folder / "run", save_every=1) | {"cluster": {"workers": 0}})
        rows.append([name, f"{seconds[0]:.2f}", f"{median(seconds[1:]):.2f}"])
    report(["A model of 1 GB, and AdamW's 2 GB", "The first save holds up the steps for, s", "Later ones"], rows)


if __name__ == "__main__":
    parser, parts = arguments(__doc__), {"memory": memory, "traffic": traffic, "saves": saves}
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--work", type=json.loads, help="the jobs of a worker that this script has started")
    options, console.quiet = parser.parse_args(), True
    if options.work:
        work(options.work)
    for part in () if options.work else options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
