"""Search over a click-through model's settings: python jobs/sweep.py [key=value ...]

Without `data.train`, it searches on a simulated click log.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from ray import tune

from scarabs.script import run_script

SPACE = {
    "train.learning_rate": tune.loguniform(1e-3, 1e-2),
    "model.name": tune.choice(["deepfm", "dcnv2"]),
    "model.config.hidden_units": tune.choice([[64, 64], [128, 128, 128]]),
}
JOB = {"task": "ctr", "train": {"epochs": 4}, "tune": {"space": SPACE, "trials": 6}}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import click_log

    log = click_log(66_000, seed=2025)
    return {"train": log[:54_000], "valid": log[54_000:60_000], "test": log[60_000:], "labels": ["click"]}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on a simulated click log, so its scores say nothing about real data.",
        own_data="data.train=clicks.csv 'data.labels=[click]' output_dir=runs/sweep",
    )
