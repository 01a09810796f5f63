"""Seconds for the default small Llama and its tokenizer on `fairy_tales`, and its bits a byte on the test split.

Beside it run AdamW and a linear schedule, which were the defaults of 0.2.0, for the two epochs that they need.
"""

import time
from pathlib import Path
from typing import Any

from common import PRECISIONS, arguments, report, train

RUNS: dict[str, dict[str, Any]] = {f"The defaults, {precision}": {"precision": precision} for precision in PRECISIONS}
RUNS[f"AdamW, two epochs, {PRECISIONS[0]}"] = {"optimizer": "adamw", "schedule": "linear", "epochs": 2}


def measured(folder: Path, keys: dict[str, Any]) -> list[object]:
    splits, started = {split: folder / f"{split}.jsonl.gz" for split in ("train", "valid", "test")}, time.perf_counter()
    result = train({"task": "pretrain", "data": splits, "train": keys, "cluster": {"workers": 0}})
    seconds = f"{result.train_seconds:.0f}", f"{time.perf_counter() - started:.0f}"
    return [result.steps, *seconds, f"{result.metrics['test']['bits_per_byte']:.3f}"]


if __name__ == "__main__":
    folder = arguments(__doc__, data=True).parse_args().data / "fairy_tales"
    rows = ([name, *measured(folder, keys)] for name, keys in RUNS.items())
    report(["Settings", "Steps", "Seconds of steps", "Seconds in all", "Test bits a byte"], rows)
