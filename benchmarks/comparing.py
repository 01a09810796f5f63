"""`scarabs compare`: how often its intervals hold the true difference, and its time on a million rows."""

import argparse
import tempfile
import time

import numpy as np
import pyarrow as pa

import scarabs
from scarabs.core.console import console
from scarabs.inference.comparison import bootstrap

CASES = {"50 rows": (50, bootstrap.Plan(1000, False)), "3,000 rows, halves": (3000, bootstrap.Plan(100, True))}


def simulated(count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    a, b = random.normal(size=(2, count))
    return {"a": a, "b": b, "site": random.integers(5, size=count), "y": random.logistic(size=count) < a + b / 2 - 1}


def differences(rows: dict[str, np.ndarray], drawn: np.ndarray) -> np.ndarray:
    """Of a model that sees both columns from one that sees the first, in AUC and log loss."""
    from scarabs.core.metrics import log_loss, roc_auc

    a, b, y = (rows[name][drawn] for name in "aby")
    first, second = (np.array([roc_auc(x, 1.0 * y, 1.0 - y), log_loss(x, y)], float) for x in (a - 1, a + b / 2 - 1))
    return second - first


def coverage(trials: int) -> None:
    random = np.random.default_rng(0)
    truth = differences(simulated(2_000_000, random), np.arange(2_000_000))
    for name, (count, plan) in CASES.items():
        covered = []
        for _ in range(trials):
            rows = simulated(count, random)
            found = differences(rows, np.arange(count))
            replicates = plan.replicates(lambda drawn, rows=rows: differences(rows, drawn), count, random)
            bounds = [bootstrap.interval(found[at], replicates[:, at], count, 0.95) for at in range(2)]
            covered.append(
                [own[0] <= true <= own[1] if own else np.nan for own, true in zip(bounds, truth, strict=True)]
            )
        auc, loss = np.nanmean(covered, 0)
        print(f"{name}: of {trials} intervals at 95%, {auc:.1%} hold the difference in AUC, {loss:.1%} in log loss")


def speed(count: int) -> None:
    random, console.quiet = np.random.default_rng(0), True
    with tempfile.TemporaryDirectory() as folder:
        models = []
        for ignored in ("b", "site"):
            data = {"train": pa.table(simulated(2000, random)), "labels": ["y"], "ignore": [ignored]}
            job = {"task": "ctr", "data": data, "model": {"name": "lr"}, "train": {"epochs": 1, "report": False}}
            result = scarabs.train(job | {"output_dir": f"{folder}/{ignored}", "cluster": {"workers": 0}})
            models.append(scarabs.load(result.model_dir))
    rows, start = pa.table(simulated(count, random)), time.process_time()
    scarabs.compare(models, rows)
    print(f"Two models on {count:,} rows: {time.process_time() - start:.0f} CPU seconds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coverage", type=int, metavar="TRIALS", help="check so many intervals, and time nothing")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.coverage:
        coverage(options.coverage)
    else:
        speed(options.rows)
