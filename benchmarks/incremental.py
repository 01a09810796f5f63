"""MovieLens 100K, replayed by month. After each month, three ways of updating the model are scored on the next.

A tenth of every month is never trained on. Those rows of earlier months, from the users who were absent in this one,
show what each update does to them.
"""

import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import arguments, report

import scarabs
from scarabs.core.console import console

WAYS = ["Incremental", "Frozen vocabulary", "From scratch"]


class Month(NamedTuple):
    rows: pa.Table
    learnt: pa.Table
    kept_back: pa.Table


class Update(NamedTuple):
    model: str
    next_auc: float
    seconds: float  # of the whole job


def update(folder: Path, rows: pa.Table, following: pa.Table, seed: int, model: str | None, grows: bool) -> Update:
    data = {"train": rows, "test": following, "labels": ["label"], "ignore": ["rating"], "grow_vocabulary": grows}
    job = {"task": "ctr", "seed": seed, "data": data, "model": {"name": model}, "cluster": {"workers": 0}}
    started = time.perf_counter()
    result = scarabs.train(job | {"output_dir": folder, "train": {"report": False}})
    return Update(result.model_dir, result.metrics["test"]["roc_auc"], time.perf_counter() - started)


def rows_of_absent_users(months: list[Month], index: int) -> pa.Table:
    earlier = pa.concat_tables([month.kept_back for month in months[:index]])
    return earlier.filter(pc.invert(pc.is_in(earlier["user_id"], pc.unique(months[index].rows["user_id"]))))


def replay(months: list[Month], seed: int, folder: Path, ways: list[str]) -> list[tuple[list[Update], list[float]]]:
    """For each month: the updates, and the absent users' AUC before the incremental one and after each."""
    first = update(folder / "first", months[0].learnt, months[1].rows, seed, None, False).model
    models, found = [first, first, None], []
    for index in range(1, len(months) - 1):
        month, absent = months[index].learnt, rows_of_absent_users(months, index)
        inputs = [month, month, pa.concat_tables([earlier.learnt for earlier in months[: index + 1]])]
        runs = [
            update(folder / f"{way}-{index}", rows, months[index + 1].rows, seed, model, way == WAYS[0])
            for way, rows, model in zip(ways, inputs, models, strict=False)
        ]
        scored = [models[0], *(run.model for run in runs)]
        found.append((runs, [scarabs.load(model).evaluate(absent)["roc_auc"] for model in scored]))
        models[:2] = [run.model for run in runs[:2]]
    return found


def divided(rows: pa.Table) -> Month:
    is_kept_back = np.random.default_rng(0).random(len(rows)) < 0.1
    return Month(rows, rows.filter(~is_kept_back), rows.filter(is_kept_back))


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--ways", type=int, choices=[1, 2, 3], default=3, help="how many of the ways to run")
    options, console.quiet = parser.parse_args(), True
    log = pq.read_table(options.data / "movielens_100k").sort_by("timestamp")
    month = pc.utf8_slice_codeunits(log["day"], 0, 7)
    names, ways = pc.unique(month).to_pylist(), WAYS[: options.ways]
    with tempfile.TemporaryDirectory() as scratch:
        months = [divided(log.filter(pc.equal(month, name))) for name in names]
        replays = [replay(months, seed, Path(scratch, str(seed)), ways) for seed in range(options.seeds)]

    def next_month(indices: range) -> list[str]:
        by_way = zip(*(found[index][0] for found in replays for index in indices), strict=True)
        return [
            f"{mean(run.next_auc for run in runs):.4f}, {mean(run.seconds for run in runs):.1f} s" for runs in by_way
        ]

    def absent_users(indices: range) -> list[str]:
        by_model = zip(*(found[index][1] for found in replays for index in indices), strict=True)
        return [f"{mean(aucs):.4f}" for aucs in by_model]

    for header, labels, cells in (
        (["Scored on", *ways], names[2:], next_month),
        (["Users absent from", "Before the update", *ways], names[1:-1], absent_users),
    ):
        rows = [[name, *cells(range(index, index + 1))] for index, name in enumerate(labels)]
        report(header, [*rows, ["Mean", *cells(range(len(rows)))]])
