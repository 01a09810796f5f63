"""Rows a second of DeepFM (embedding 10, 400x3, batch 4096), beside FuxiCTR and deepctr-torch."""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd
import pyarrow.parquet as pq
import torch
from common import BARE, BARS_REGULARISERS, DEVICE, PRECISIONS, arguments, report, run_peer, train
from made_up import id_counts, numbered_clicks

from scarabs.core.machine import cores, keeping_all_freed_memory
from scarabs.models.layers.linear import linear
from scarabs.training.hardware import DTYPES, fast_products

PEERS = {
    "FuxiCTR, defaults": ("fuxictr_train.py", {"data_format": "parquet"}),
    "FuxiCTR, best": ("fuxictr_train.py", {"data_format": "npz", "num_workers": 0}),
    "deepctr-torch": ("deepctr_train.py", {}),
}


def multiplication_limit(precision: str, fields: int) -> float:
    """Rows a second if a step were nothing but three matrix products for each hidden layer, by the fastest kernel."""
    torch.set_num_threads(cores())
    keys, times = {"dtype": DTYPES.get(precision, torch.float32), "device": DEVICE}, []
    shapes = [[(4096, size), (400, size), (4096, 400)] * 2 for size in (10 * fields, 400, 400)]
    layers = [[torch.randn(shape, **keys) for shape in layer] for layer in shapes]
    with fast_products(precision, DEVICE), keeping_all_freed_memory():
        for _ in range(40):
            started = time.perf_counter()
            for inputs, weight, gradient, input_gradient, weight_gradient, outputs in layers:
                if precision == "fp32":  # oneDNN's, on a processor where they beat torch's own
                    linear(inputs, weight), linear(gradient, weight.T), linear(gradient.T, inputs.T)
                    continue
                torch.mm(inputs, weight.T, out=outputs)
                torch.mm(gradient, weight, out=input_gradient)
                torch.mm(gradient.T, inputs, out=weight_gradient)
            weight_gradient[0, 0].item()  # waits for a GPU
            times.append(time.perf_counter() - started)
    return 4096 / median(times)


def frappe(data: Path, folder: Path) -> dict[str, Any]:
    """With ids from 1, as the peers need them, and 0 for those that training lacks."""
    rows = {split: pd.read_parquet(data / f"frappe/{split}.parquet") for split in ("train", "valid")}
    known = {name: pd.Index(column.unique()) for name, column in rows["train"].items() if name != "label"}
    for split, frame in rows.items():
        ids = {name: values.get_indexer(frame[name]) + 1 for name, values in known.items()}
        frame.assign(**ids).to_parquet(folder / f"{split}.parquet")
    return {"sizes": {name: len(values) for name, values in known.items()}, "epochs": 3}


def criteo(folder: Path) -> dict[str, Any]:
    sizes = {f"C{number}": size for number, size in enumerate([50] * 13 + id_counts(10_000_000))}
    rows = numbered_clicks(4096 * 35, sizes)
    pq.write_table(rows[: 4096 * 30], folder / "train.parquet")
    pq.write_table(rows[4096 * 30 :], folder / "valid.parquet")
    return {"sizes": sizes, "epochs": 1, "hashed": True}


def ours(work: dict[str, Any], precision: str) -> list[float]:
    features = {
        name: {"kind": "category"} | ({"hash_buckets": size} if "hashed" in work and size > 10_000 else {})
        for name, size in work["sizes"].items()
    }
    keys = {key: work[key] for key in (*BARE, "epochs")} | {"precision": precision, "eval_every": 10**6}
    result = train(
        {
            "data": {"train": work["train"], "valid": work["valid"], "labels": ["label"], "features": features},
            "model": {"config": {key: work[key] for key in ("dropout", "batch_norm") if key in work}},
            "train": keys,
        }
    )
    return [result.examples_per_second, result.metrics["valid"]["roc_auc"]]


def one_round(work: dict[str, Any], python: str, peers: list[str]) -> dict[str, list[float]]:
    runs = {name: run_peer(python, PEERS[name][0], work | {"loader": PEERS[name][1]}) for name in peers}
    found = {name: run[1] for name, run in runs.items() if run}
    for precision in PRECISIONS:
        found[f"scarabs, {precision}"] = ours(work, precision)
        found[f"Matrix products alone, {precision}"] = [multiplication_limit(precision, len(work["sizes"]))]
    return found


if __name__ == "__main__":
    parser = arguments(__doc__, data=True, peers=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--works", nargs="+", default=["plain", "regularised", "criteo"])
    options, lines = parser.parse_args(), []
    for title in options.works:
        with tempfile.TemporaryDirectory() as scratch:
            work = BARE | {split: f"{scratch}/{split}.parquet" for split in ("train", "valid")}
            work |= criteo(Path(scratch)) if title == "criteo" else frappe(options.data, Path(scratch))
            work |= BARS_REGULARISERS if title == "regularised" else {}
            # Interleaved, so that a busy minute slows everyone. The slower peers run once.
            rounds = [one_round(work, options.peers, list(PEERS))]
            repeats = 0 if title == "criteo" else options.rounds - 1
            rounds += [one_round(work, options.peers, ["FuxiCTR, best"]) for _ in range(repeats)]
        rates = {name: median(found[name][0] for found in rounds if name in found) for name in rounds[0]}
        best = max((rate for name, rate in rates.items() if name.startswith("FuxiCTR")), default=float("nan"))
        lines += [
            [title, name, f"{rate:,.0f}", f"{rate / best:.2f}", "".join(f"{auc:.4f}" for auc in rounds[0][name][1:])]
            for name, rate in rates.items()
        ]
    report(["Work", "Trainer", "Rows a second", "Times FuxiCTR's best", "Validation AUC"], lines)
