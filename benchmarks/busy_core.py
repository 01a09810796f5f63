"""A run's rate on two threads and two cores: alone, and while another program keeps one of those cores busy."""

import json
import os
import subprocess
import sys

from common import BARE, arguments, report, run_timed, train

WORKS = {"DeepFM": ("ctr", "frappe/train.parquet"), "A small Llama": ("pretrain", "tiny_shakespeare/train.jsonl.gz")}


def rate(task: str, rows: str) -> float:
    data = {"train": rows, "valid_fraction": 0} | ({"labels": ["label"]} if task == "ctr" else {})
    keys = BARE | {"max_steps": 60} if task == "ctr" else {"max_steps": 12}
    return train({"task": task, "data": data, "train": keys, "cluster": {"workers": 0}}).examples_per_second


def beside_a_busy_core(task: str, rows: str) -> list[float]:
    alone = rate(task, rows)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, [min(os.sched_getaffinity(0))])
            return [alone, rate(task, rows)]
        finally:
            busy.kill()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        sys.exit(print(json.dumps(beside_a_busy_core(*sys.argv[2:]))))
    options, lines = arguments(__doc__, data=True).parse_args(), []
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for title, (task, file) in WORKS.items():
        alone, beside = run_timed(sys.executable, __file__, "--one", task, options.data / file)[1]
        lines.append([title, f"{alone:,.0f}", f"{beside:,.0f}", f"{beside / alone:.2f}"])
    report(["Model", "Examples a second, alone", "Beside a busy core", "Share"], lines)
