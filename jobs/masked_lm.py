"""Adapt an encoder from the hub to your own texts: python jobs/masked_lm.py [key=value ...]

Without `data.train`, it trains on simulated text.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "masked_lm"}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import findings

    return {"train": [{"text": row["text"]} for row in findings(600)]}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on simulated text, so its scores say nothing about real data.",
        own_data="data.train=notes.txt output_dir=runs/masked_lm",
    )
