"""On MovieLens 100K as a raw log: what validation promises, beside what the next period gives."""

from collections.abc import Iterator
from pathlib import Path

from common import arguments, report, train

WAYS = {
    "Seeded rows": ({"split_by": False}, {}),
    "The latest rows": ({}, {"refit": False}),
    "The latest rows, then refitted (the default)": ({}, {}),
}
TASKS = {
    "retrieval": ("recall_at_k", {}),
    "ctr": ("roc_auc", {"labels": ["label"], "ignore": ["rating"]}),
}


def rows(folder: Path) -> Iterator[list[object]]:
    log = {"train": folder / "train.parquet", "test": folder / "valid.parquet"}
    for task, (metric, own) in TASKS.items():
        for title, (data, keys) in WAYS.items():
            result = train({"task": task, "data": log | own | data, "train": keys, "cluster": {"workers": 0}})
            scores = (f"{result.metrics[split][metric]:.4f}" for split in ("valid", "test"))
            yield [f"`{metric}`", title, *scores]


if __name__ == "__main__":
    data = arguments(__doc__, data=True).parse_args().data
    report(["Metric", "Held out", "Validation", "The next period"], rows(data / "movielens_100k"))
