"""A search of 16 trials on Frappe: beside the default job, with and without ASHA, and Tune's share of the time."""

import tempfile
import time
from pathlib import Path
from typing import Any

from common import arguments, data_section, report, train

import scarabs
from scarabs.core.console import console
from scarabs.core.machine import cores


def searched(job: dict[str, Any], scheduler: str, trials: int) -> list[Any]:
    """Overhead is all the time that a core spends outside a trial: Ray's start, preparation, Tune and the last wait."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        result = scarabs.tune(job | {"output_dir": Path(folder)}, trials=trials, scheduler=scheduler)
        wall, inside = time.perf_counter() - began, sum(trial["seconds"] for trial in result.trials)
    stopped = sum(trial["status"] == "stopped" for trial in result.trials)
    overhead = f"{wall * min(cores(), trials) / inside - 1:.0%}"
    return [f"Scheduler {scheduler}", f"{result.metrics['valid']['roc_auc']:.4f}", f"{wall:.0f}", stopped, overhead]


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--units", type=int, nargs="+", help="search a DeepFM of these hidden layers, with AdamW")
    parser.add_argument("--only", nargs="+", default=["asha", "default", "none"])
    options, console.quiet = parser.parse_args(), True
    job = {"task": "ctr", "data": data_section(options.data / "frappe", test=None), "train": {"report": False}}
    narrow = {}
    if options.units:
        narrow = {"model": {"config": {"hidden_units": options.units}}, "train": job["train"] | {"optimizer": "adamw"}}

    def row(name: str) -> list[Any]:
        if name != "default":
            return searched(job | narrow, name, options.trials)
        began, result = time.perf_counter(), train(job | {"cluster": {"workers": 0}})
        return [
            "The default job",
            f"{result.metrics['valid']['roc_auc']:.4f}",
            f"{time.perf_counter() - began:.0f}",
            "",
            "",
        ]

    report(["Search", "Validation AUC", "Seconds", "Trials stopped", "Overhead"], map(row, options.only))
