"""Tune a small chat model from the hub to answers marked good or bad, with LoRA: python jobs/kto.py [key=value ...]

Without `data.train`, it trains on simulated text.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "kto", "model": {"lora": {"rank": 8}}}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import questions

    judged = [(row, side) for row in questions(100) for side in ("chosen", "rejected")]
    return {
        "train": [{"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} for row, side in judged]
    }


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on simulated text, so its scores say nothing about real data.",
        own_data="data.train=judged.jsonl output_dir=runs/preferred",
    )
