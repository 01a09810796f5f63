"""Test log loss or RMSE on 15 ordinary tables: scarabs, LightGBM and CatBoost at their defaults, each on one thread.

The defaults of `tabm` were chosen on rows carved from the training files: first of the tables in `DEVELOPED_ON`, and
after one look at their test rows, also of four in `HELD_BACK`. docs/benchmarks.md gives that first look too.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import psutil
from common import arguments, data_section, report, run_peer, train
from watching import watching

import scarabs
from scarabs.core.console import console

CLASSES, NUMBER = "tabular_classification", "tabular_regression"
DEVELOPED_ON = {
    **dict.fromkeys(("amazon_access", "online_shoppers", "magic_telescope", "letter", "cardiotocography"), CLASSES),
    **dict.fromkeys(("diamonds", "protein", "bike_sharing", "wine_quality", "ames_housing"), NUMBER),
}
HELD_BACK = {
    **dict.fromkeys(("credit_default", "coupon", "satellite"), CLASSES),
    **dict.fromkeys(("california_housing", "concrete"), NUMBER),
}
TASKS = DEVELOPED_ON | HELD_BACK
TUNED = ("cardiotocography", "concrete", "ames_housing")
PEERS = ("LightGBM", "CatBoost")
Scores = dict[str, dict[str, float]]  # by library: its `error` and its CPU `seconds`


def job_for(folder: Path, seed: int) -> dict[str, Any]:
    cluster = {"workers": 0, "cpus_per_worker": 1}
    return {"task": TASKS[folder.name], "seed": seed, "data": data_section(folder), "cluster": cluster}


def error_of(result: scarabs.Result) -> float:
    test = result.metrics["test"]
    return test["rmse"] if "rmse" in test else test["log_loss"]


def run_scarabs(folder: Path, seed: int) -> Scores:
    started = time.process_time()
    result = train(job_for(folder, seed))
    return {"scarabs": {"error": error_of(result), "seconds": time.process_time() - started}}


def tune_scarabs(folder: Path, seed: int) -> Scores:
    """The seconds include Ray's processes."""
    before = time.process_time()
    with tempfile.TemporaryDirectory() as output, watching(psutil.Process()) as usage:
        job = job_for(folder, seed) | {"output_dir": output, "train": {"report": False}}
        result = scarabs.tune(job, trials=20, concurrent=1)
    return {"scarabs": {"error": error_of(result), "seconds": usage.cpu_seconds - before}}


def run_trees(python: str, folder: Path, seed: int, **tuning: float) -> Scores:
    """The trees are told that Amazon's numbers are ids, and scarabs is not."""
    job = {"task": TASKS[folder.name], "seed": seed, "all_ids": folder.name == "amazon_access"}
    done = run_peer(python, "trees.py", job | data_section(folder) | tuning)
    if not done:
        raise SystemExit(1)
    return done[1]


def kept(file: Path, run: Callable[[], Scores]) -> Scores:
    if not file.exists():
        file.write_text(json.dumps(run()))
    return json.loads(file.read_text())


def at_defaults(options: Any, name: str) -> Scores:
    """Means over the seeds."""
    folder, runs = options.data / "tables" / name, []
    for seed in options.seeds:
        own = kept(options.keep / f"scarabs-{name}-{seed}.json", partial(run_scarabs, folder, seed))
        trees = kept(options.keep / f"trees-{name}-{seed}.json", partial(run_trees, options.peers, folder, seed))
        runs.append(own | trees)
    return {who: {key: mean(run[who][key] for run in runs) for key in runs[0][who]} for who in runs[0]}


def cell(scores: dict[str, float]) -> str:
    error = scores["error"]
    return f"{error:,.0f} ({scores['seconds']:.1f})" if error >= 1000 else f"{error:#.4g} ({scores['seconds']:.1f})"


def default_rows(options: Any) -> Iterator[list[str]]:
    tables = {name: at_defaults(options, name) for name in options.only}
    for name, scores in tables.items():
        behind = scores["scarabs"]["error"] / min(scores[peer]["error"] for peer in PEERS) - 1
        cells = [cell(scores[who]) for who in ("scarabs", *PEERS)]
        yield [name, "yes" if name in HELD_BACK else "", *cells, f"{behind:+.1%}"]
    wins = [sum(one["scarabs"]["error"] < one[peer]["error"] for one in tables.values()) for peer in PEERS]
    yield ["scarabs is ahead on", "", "", *(f"{count} of {len(tables)}" for count in wins), ""]
    totals = [sum(one[who]["seconds"] for one in tables.values()) for who in ("scarabs", *PEERS)]
    yield ["CPU seconds in all", "", *(f"{total:.0f}" for total in totals), ""]


def tuned_rows(options: Any) -> Iterator[list[str]]:
    seed = options.seeds[0]
    for name in (name for name in TUNED if name in options.only):
        folder = options.data / "tables" / name
        own = kept(options.keep / f"scarabs-tuned-{name}-{seed}.json", partial(tune_scarabs, folder, seed))["scarabs"]
        tune_trees = partial(run_trees, options.peers, folder, seed, tune_seconds=own["seconds"])
        yield [name, cell(own), cell(kept(options.keep / f"trees-tuned-{name}-{seed}.json", tune_trees)["CatBoost"])]


if __name__ == "__main__":
    parser = arguments(__doc__, data=True, peers=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[2025, 2026, 2027])
    parser.add_argument("--only", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--tune", action="store_true", help="20 trials on three tables, and CatBoost for as long")
    parser.add_argument("--keep", type=Path, help="a folder for each run's figures, from which a later call goes on")
    options, console.quiet = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        options.keep.mkdir(parents=True, exist_ok=True)
        if options.tune:
            report(["Table", "scarabs, tuned", "CatBoost, tuned"], tuned_rows(options))
        else:
            report(["Table", "Held back", "scarabs", *PEERS, "Beside the better peer"], default_rows(options))
