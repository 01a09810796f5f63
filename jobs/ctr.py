"""Train a click-through model: python jobs/ctr.py [key=value ...]

Without `data.train`, it trains on a simulated click log.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "ctr"}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import click_log

    log = click_log(66_000, seed=2025)
    return {"train": log[:54_000], "valid": log[54_000:60_000], "test": log[60_000:], "labels": ["click"]}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on a simulated click log, so its scores say nothing about real data.",
        own_data="data.train=clicks.csv 'data.labels=[click]' output_dir=runs/clicks",
    )
