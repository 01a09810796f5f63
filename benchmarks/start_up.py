"""Seconds until `--help`, and until a misspelt key is refused."""

import subprocess
import sys
import time
from statistics import median

from common import report

JOB = ["train", "task=ctr", "data.train=clicks.csv", "data.labels=[click]"]


def seconds(arguments: list[str], status: int) -> float:
    started = time.perf_counter()
    assert subprocess.run([sys.executable, "-m", "scarabs", *arguments], capture_output=True).returncode == status
    return time.perf_counter() - started


if __name__ == "__main__":
    cases = {"--help": (["--help"], 0), "A misspelt key": ([*JOB, "model.config.dropuot=0.1"], 2)}
    report(
        ["Command", "Seconds"],
        [[name, f"{median(seconds(*case) for _ in range(5)):.2f}"] for name, case in cases.items()],
    )
