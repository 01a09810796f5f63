"""The CPU time of one request by id, in this process and on one thread, with models that have their default sizes."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.csv
import torch
from common import arguments, report

import scarabs
from scarabs.core.console import console
from scarabs.inference.serving.scoring import Scorer, Work
from scarabs.simulate import shop

CANDIDATES, USERS, ITEMS = 200, 5000, 5000


def trained(folder: Path, events: int) -> dict[str, Any]:
    """A few steps do, since the time does not depend on the weights."""
    tables = shop(events, users=USERS, items=ITEMS)
    for name in "users", "items":  # as text, which takes longer to encode than typed columns do
        pyarrow.csv.write_csv(tables[name], folder / f"{name}.csv")
    data = {
        "train": tables["events"],
        "labels": ["click"],
        "columns": {"user": "user_id", "item": "item_id", "time": "time"},
        "join": [{"table": str(folder / f"{side}s.csv"), "key": f"{side}_id"} for side in ("user", "item")],
    }
    jobs = {
        "ranker": {"task": "ctr", "data": data | {"past": True}},
        "two_tower": {"task": "retrieval", "data": data, "model": {"name": "two_tower"}},
        "sasrec": {"task": "retrieval", "data": data, "model": {"name": "sasrec"}},
    }
    briefly = {"train": {"max_steps": 2, "refit": False, "report": False}, "cluster": {"workers": 0}}
    for name, job in jobs.items():
        scarabs.train(job | briefly | {"output_dir": folder / name})
    return {name: scarabs.load(folder / name) for name in jobs}


def milliseconds(ask: Callable[[int, list[int]], object], requests: int) -> list[str]:
    """The median and the 99th percentile. Each request has another user and other items."""
    random, times = np.random.default_rng(0), []
    for _ in range(requests + 1):
        user, items = int(random.integers(USERS)), random.choice(ITEMS, CANDIDATES, replace=False).tolist()
        started = time.process_time()
        ask(user, items)
        times.append(1000 * (time.process_time() - started))
    return [f"{value:.1f}" for value in np.percentile(times[1:], [50, 99])]


def measured(models: dict[str, Any], requests: int) -> Iterator[list[str]]:
    torch.set_num_threads(1)
    ranker, context = models["ranker"], {"device": "phone", "time": "2025-01-29 09:00:00"}
    events, scorer = [{"item_id": item, "click": 1} for item in (3, 9, 15)], Scorer(ranker)

    def as_served(user: int, items: list[int]) -> None:
        work = Work(json.dumps({"user": user, "items": items, "context": context}).encode(), "/rank")
        scorer.take_turn([work])
        assert work.answer and work.answer[0] == 200, work.answer

    calls: dict[str, Callable[[int, list[int]], object]] = {
        f"`rank`, {CANDIDATES} items": lambda user, items: ranker.rank(user, items, context),
        "The same from JSON to JSON, as in a replica": as_served,
        "`rank`, with 3 new events": lambda user, items: ranker.rank(user, items, context, events=events),
        f"`predict`, {CANDIDATES} rows of ids": lambda user, items: ranker.predict(
            [{"user_id": user, "item_id": item, **context} for item in items]
        ),
        "`recommend`, `two_tower`": lambda user, _: models["two_tower"].recommend(user),
        "`recommend`, `sasrec`": lambda user, _: models["sasrec"].recommend(user),
        f"`recommend`, `sasrec` with {CANDIDATES} candidates for the ranker": lambda user, _: models[
            "sasrec"
        ].recommend(user, context=context, ranker=ranker),
    }
    for name, ask in calls.items():
        yield [name, *milliseconds(ask, requests)]


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--requests", type=int, default=200)
    given, console.quiet = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        models = trained(Path(scratch), given.events)
        report(["Request", "Median, ms", "99th percentile, ms"], measured(models, given.requests))
