"""MovieLens 100K, replayed by month. After each month, three ways of updating the model are scored on the next."""

import tempfile
import time
from pathlib import Path
from statistics import mean

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import arguments, report

import scarabs
from scarabs.console import console

WAYS = ["Incremental", "Frozen vocabulary", "From scratch"]


def update(
    folder: Path, rows: pa.Table, following: pa.Table, seed: int, model: str, grows: bool
) -> tuple[str, float, float]:
    """The new model, its AUC on the following month, and the seconds that the whole job took."""
    data = {"train": rows, "test": following, "labels": ["label"], "ignore": ["rating"], "grow_vocabulary": grows}
    job = {"task": "ctr", "seed": seed, "data": data, "model": {"name": model}, "cluster": {"workers": 0}}
    started = time.perf_counter()
    result = scarabs.train(job | {"output_dir": folder})
    return result.model_dir, result.metrics["test"]["roc_auc"], time.perf_counter() - started


def replay(months: list[pa.Table], seed: int, folder: Path) -> list[list[tuple[float, float]]]:
    first, *_ = update(folder / "first", months[0], months[1], seed, "deepfm", False)
    models, found = [first, first, "deepfm"], []
    for index in range(1, len(months) - 1):
        inputs = [months[index], months[index], pa.concat_tables(months[: index + 1])]
        runs = [
            update(folder / f"{way}-{index}", rows, months[index + 1], seed, model, way == WAYS[0])
            for way, rows, model in zip(WAYS, inputs, models, strict=True)
        ]
        models[:2] = [model for model, *_ in runs[:2]]
        found.append([(auc, seconds) for _, auc, seconds in runs])
    return found


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--seeds", type=int, default=2)
    options, console.quiet = parser.parse_args(), True
    log = pq.read_table(options.data / "movielens_100k").sort_by("timestamp")
    month = pc.utf8_slice_codeunits(log["day"], 0, 7)
    names = pc.unique(month).to_pylist()
    with tempfile.TemporaryDirectory() as scratch:
        months = [log.filter(pc.equal(month, name)) for name in names]
        replays = [replay(months, seed, Path(scratch, str(seed))) for seed in range(options.seeds)]

    def cells(indices: range) -> list[str]:
        by_way = ([found[index][way] for found in replays for index in indices] for way in range(len(WAYS)))
        return [f"{mean(auc for auc, _ in runs):.4f}, {mean(seconds for _, seconds in runs):.1f} s" for runs in by_way]

    rows = [[name, *cells(range(index, index + 1))] for index, name in enumerate(names[2:])]
    report(["Scored on", *WAYS], [*rows, ["Mean", *cells(range(len(rows)))]])
