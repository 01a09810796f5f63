"""Make a reward model of a small chat model from the hub, with LoRA: python jobs/reward.py [key=value ...]

Without `data.train`, it trains on simulated text.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "reward", "model": {"lora": {"rank": 8}}}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import questions

    return {"train": questions(200)}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on simulated text, so its scores say nothing about real data.",
        own_data="data.train=pairs.jsonl output_dir=runs/judge",
    )
