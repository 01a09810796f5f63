"""The program in 0.1.2's README on Frappe, from start to finish, under 0.1.2 and under this package.

The program and its arguments are read from the installed 0.1.2, which needs an environment of its own:

    python -m venv .venv-old
    .venv-old/bin/pip install scarabs==0.1.2 torch==2.13.0 transformers==4.53.3 datasets==3.6.0 trl==0.19.1
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from common import arguments, report
from pyarrow import csv


def documented_job(old_python: str) -> tuple[str, str]:
    """The README's first main.py and arguments.yaml."""
    ask = "from importlib.metadata import metadata; print(metadata('scarabs').get_payload())"
    readme = subprocess.run(
        [old_python, "-I", "-X", "utf8", "-c", ask], capture_output=True, check=True
    ).stdout.decode()
    program, settings = (re.findall(rf"```{kind}\n(.*?)```", readme, re.DOTALL)[0] for kind in ("python", "yaml"))
    return program, settings


def write_data(frappe: Path, folder: Path, copies: int) -> list[str]:
    """As the CSV files that the arguments name. Returns the features."""
    for split in ("train", "valid"):
        table = pq.read_table(frappe / f"{split}.parquet")
        (folder / "data/movielens" / split).mkdir(parents=True)
        csv.write_csv(pa.concat_tables([table] * copies), folder / "data/movielens" / split / f"{split}.csv")
    return [name for name in table.column_names if name != "label"]


def run(python: list[str], folder: Path, program: str, settings: str, columns: list[str]) -> tuple[float, float]:
    """The seconds that the process took, and its validation AUC."""
    features = {name: {"target": "Hash2Feature", "name": name, "length": 1, "default": ""} for name in columns}
    folder.mkdir()
    for name, text in {"main.py": program, "arguments.yaml": settings}.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "config.json").write_text(json.dumps({"features": features}))
    started = time.perf_counter()
    done = subprocess.run([*python, "main.py"], cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, json.loads((folder / "encode/model/eval_results.json").read_text())["eval_roc_auc"]


def rows(frappe: Path, old_python: str, sizes: list[int]) -> Iterator[list[str]]:
    program, settings = documented_job(old_python)
    for copies in sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            columns = write_data(frappe, folder, copies)
            # torch no longer takes the key `verbose`, on which 0.1.2 fails. -I keeps this package off its path.
            old = run([old_python, "-I"], folder / "old", program, settings.replace("  verbose: true\n", ""), columns)
            new = run([sys.executable], folder / "new", program, settings, columns)
        times = [f"{old[0]:.1f} s", f"{new[0]:.1f} s", f"{old[0] / new[0]:.1f}"]
        yield [f"{copies} x Frappe", *times, f"{old[1]:.4f}", f"{new[1]:.4f}"]


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--old", default=".venv-old/bin/python", help="a Python that has scarabs 0.1.2")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 5], help="how many times the rows are repeated")
    given = parser.parse_args()
    header = ["Rows", "0.1.2", "Now", "Times as fast", "AUC in 0.1.2", "AUC now"]
    report(header, rows(given.data / "frappe", os.path.abspath(given.old), given.copies))
