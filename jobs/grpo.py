"""Teach a small chat model from the hub to answer as a reward asks, with GRPO: python jobs/grpo.py [key=value ...]

Without `data.train`, it trains on simulated questions. A row has a `prompt` and its right `answer`.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "grpo", "train": {"rewards": ["number_match"], "max_new_tokens": 24}}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import sums

    return {"train": sums(320)}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on simulated questions, so its scores say nothing about real data.",
        own_data="data.train=problems.jsonl train.max_new_tokens=256 output_dir=runs/solver",
    )
