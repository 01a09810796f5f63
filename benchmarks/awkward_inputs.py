"""CPU seconds for inputs of an awkward shape, beside the same data in a plain one. In one thread, without Ray."""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

import scarabs
from scarabs.commands.planning import open_inputs
from scarabs.core.console import console
from scarabs.core.job_file import load_job
from scarabs.core.storage import Place
from scarabs.training.preparation.prepare import cache_key, prepare

FILES, ROWS_IN_A_FILE, ROWS_OF_WIDE_TABLES, MEGABYTES = 500, 100, 300, 20


def job_on(path: Path, **keys: Any) -> dict[str, Any]:
    data = {"train": str(path), "cache_dir": f"{path}-cache"} | keys.pop("data", {"labels": ["label"]})
    return {"task": "ctr", "data": data, "cluster": {"workers": 0}, "output_dir": f"{path}-run"} | keys


def seconds_to_prepare(keys: dict[str, Any]) -> float:
    started = time.process_time()
    inputs = open_inputs(load_job(keys))
    job, sources = inputs.job, inputs.sources
    prepare(job, sources, None, Place.of(job.data.cache_dir), cache_key(job, sources, None), map)
    return time.process_time() - started


def mixed_table(rows: int, columns: int) -> pa.Table:
    """Measurements, and a category after every four."""
    random, names = np.random.default_rng(0), pa.array([f"v{number}" for number in range(20)])
    table = {"label": random.integers(2, size=rows)}
    for at in range(columns):
        table[f"x{at}"] = random.normal(size=rows).round(3) if at % 5 else names.take(random.integers(20, size=rows))
    return pa.table(table)


def write(table: pa.Table, file: Path) -> Path:
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".csv":
        csv.write_csv(table, file, csv.WriteOptions(quoting_style="none", quoting_header="none"))
    elif file.suffix == ".parquet":
        pq.write_table(table, file)
    else:
        file.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    return file


def many_files(folder: Path) -> Iterator[list[str]]:
    table = mixed_table(FILES * ROWS_IN_A_FILE, 10)
    for suffix in "csv", "jsonl", "parquet":
        for number in range(FILES):
            write(table.slice(number * ROWS_IN_A_FILE, ROWS_IN_A_FILE), folder / suffix / f"{number:03d}.{suffix}")
        seconds_to_prepare(job_on(folder / suffix / f"000.{suffix}", output_dir=str(folder / "run")))  # imports
        one, many = (
            seconds_to_prepare(job_on(path)) for path in (write(table, folder / f"a.{suffix}"), folder / suffix)
        )
        yield [
            f"{FILES} {suffix} files",
            f"{many:.1f}",
            "One",
            f"{one:.1f}",
            f"{(many - one) / FILES * 1e3:.1f} ms a file",
        ]


def many_columns(folder: Path) -> Iterator[list[str]]:
    seconds = {}
    for columns in 200, 2000:
        file = write(mixed_table(ROWS_OF_WIDE_TABLES, columns), folder / f"{columns}.csv")
        job = job_on(file, train={"max_steps": 1, "batch_size": 8, "report": False})
        seconds["Preparing", columns] = seconds_to_prepare(job)
        scarabs.train(job)
        model = scarabs.load(job["output_dir"])
        model.predict(str(file))
        started = time.process_time()
        model.predict(str(file))
        seconds["Predicting", columns] = time.process_time() - started
    for work in "Preparing", "Predicting":
        narrow, wide = seconds[work, 200], seconds[work, 2000]
        yield [f"{work} 2,000 columns", f"{wide:.2f}", "200", f"{narrow:.2f}", f"{wide / narrow:.1f} times"]


def long_document(data: Path, folder: Path) -> Iterator[list[str]]:
    """Each in a process of its own, for its peak memory."""
    from common import own_tokenizer, run_timed
    from made_up import repeated_text

    rows = repeated_text(data, MEGABYTES, folder / "rows.jsonl").read_bytes().splitlines()
    text, tokenizer = "\n\n".join(json.loads(row)["text"] for row in rows), own_tokenizer(data, folder / "tokenizer")
    (folder / "book.txt").write_text(text)
    (folder / "book.jsonl").write_text(json.dumps({"text": text}) + "\n")
    keys = {"task": "pretrain", "data": {"valid_fraction": 0}, "model": {"name": "llama", "tokenizer": tokenizer}}
    jobs = (json.dumps(job_on(folder / name, **keys)) for name in ("book.jsonl", "book.txt"))
    (seconds, peak), (plain, plain_peak) = (run_timed(sys.executable, __file__, "--one", job)[1] for job in jobs)
    memory = f"{peak / 1e9:.2f} GB, and {plain_peak / 1e9:.2f}"
    yield [f"A JSON document of {MEGABYTES} MB", f"{seconds:.1f}", "A text file", f"{plain:.1f}", memory]


def peak_bytes() -> int:
    """On Linux, `getrusage` would count the parent's memory too."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    console.quiet = True
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    if sys.argv[1:2] == ["--one"]:
        seconds_to_prepare(json.loads(sys.argv[2]))
        sys.exit(print(json.dumps([time.process_time(), peak_bytes()])))
    from common import arguments, report

    options = arguments(__doc__, data=True).parse_args()
    with tempfile.TemporaryDirectory() as name:
        rows = [*long_document(options.data, Path(name)), *many_files(Path(name)), *many_columns(Path(name))]
    report(["Input", "CPU seconds", "Beside", "CPU seconds", "Result"], rows)
