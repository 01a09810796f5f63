"""DeepFM on Frappe in use: the same scores by every route, one row beside 0.1.2, a whole file, and the server.

0.1.2 is left out unless it has the environment that old_program.py describes.
"""

import asyncio
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import pandas as pd
import psutil
from common import HERE, arguments, cpu_seconds, data_section, report, run_timed, server
from sklearn.metrics import roc_auc_score

import scarabs
from scarabs.core.console import console
from scarabs.inference.batch import write_predictions
from scarabs.inference.opening import ModelRequest

CLIENTS, ROWS_TIMED = 32, 2000


def one_row_milliseconds(model: Any, rows: list[dict[str, Any]]) -> float:
    times = []
    for row in rows:
        began = time.perf_counter()
        model.predict([row])
        times.append(time.perf_counter() - began)
    return 1000 * float(np.median(times))


def megabytes(process: psutil.Process) -> float:
    total = 0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total / 2**20


async def loaded(
    url: str, process: psutil.Process, rows: list[dict[str, Any]], scores: np.ndarray, seconds: float
) -> list[list[Any]]:
    """Each client sends one row, waits for its answer, and sends the next."""
    times, gaps, errors, memory, end = [], [], [], [], time.monotonic() + seconds

    async def client(session: aiohttp.ClientSession, first: int) -> None:
        at = first
        while time.monotonic() < end:
            at, began = (at + CLIENTS) % len(rows), time.perf_counter()
            try:
                async with session.post(url, json={"rows": [rows[at]]}, raise_for_status=True) as answer:
                    gaps.append(abs((await answer.json())["predictions"][0]["probability"] - scores[at]))
                times.append(time.perf_counter() - began)
            except aiohttp.ClientError as error:
                errors.append(error)

    async def watch() -> None:
        for _ in range(4):
            await asyncio.sleep(seconds / 4 - 0.3)
            memory.append(await asyncio.to_thread(megabytes, process))

    server_before, own_before = cpu_seconds(process), time.process_time()
    async with aiohttp.ClientSession() as session:
        await asyncio.gather(watch(), *(client(session, first) for first in range(CLIENTS)))
    in_server, in_clients = cpu_seconds(process) - server_before, time.process_time() - own_before
    median, slowest = 1000 * np.percentile(times, [50, 99])
    return [
        ["`serve` against `predict`, largest gap in probability", f"{max(gaps):.1e}"],
        [
            f"{CLIENTS} clients for {seconds:.0f} s: requests a second; errors",
            f"{len(times) / seconds:,.0f}; {len(errors)}",
        ],
        [
            "CPU ms a request: server; clients",
            f"{1000 * in_server / len(times):.2f}; {1000 * in_clients / len(times):.2f}",
        ],
        ["Latency: median; 99th percentile", f"{median:.0f} ms; {slowest:.0f} ms"],
        ["Memory of all its processes after each quarter, MB", ", ".join(f"{size:,.0f}" for size in memory)],
    ]


def measured(frappe: Path, folder: Path, old_python: str, seconds: float) -> Iterator[list[Any]]:
    job = {"task": "ctr", "data": data_section(frappe, test=None), "train": {"epochs": 2}, "cluster": {"workers": 0}}
    result = scarabs.train(job | {"output_dir": folder / "run"})
    for split in ("valid", "train"):
        began, paths = time.perf_counter(), [str(frappe / f"{split}.parquet")]
        count = write_predictions(ModelRequest.of(result.model_dir, paths), str(folder / f"{split}.parquet"))
    rate, found = count / (time.perf_counter() - began), pd.read_parquet(folder / "valid.parquet")
    aucs = result.metrics["valid"]["roc_auc"], roc_auc_score(found.label, found.probability)
    yield ["AUC: the run's validation; `predict`, by scikit-learn", "{:.7f}; {:.7f}".format(*aucs)]
    yield [
        "A file, with loading and writing: rows a second; times training",
        f"{rate:,.0f}; {rate / result.examples_per_second:.2f}",
    ]

    rows = found.drop(columns=["label", "prediction", "probability"]).to_dict("records")
    yield ["One row", f"{one_row_milliseconds(scarabs.load(result.model_dir), rows[:ROWS_TIMED]):.2f} ms"]
    if Path(old_python).exists():
        (folder / "rows.json").write_text(json.dumps(rows[:ROWS_TIMED]))
        _, old = run_timed(old_python, "-I", HERE / "peers/old_inference.py", folder, is_peer=True)
        yield ["One row in 0.1.2", f"{old:.2f} ms"]
    if seconds:
        with server(result.model_dir) as (url, process):
            yield from asyncio.run(loaded(f"{url}/predict", process, rows, found.probability.to_numpy(), seconds))


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--old", default=".venv-old/bin/python", help="a Python that has scarabs 0.1.2")
    parser.add_argument("--seconds", type=float, default=20, help="of load on the server")
    options, console.quiet = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        report(["What", "Measured"], measured(options.data / "frappe", Path(scratch), options.old, options.seconds))
