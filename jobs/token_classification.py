"""Tag words, and find the entities in raw text: python jobs/token_classification.py [key=value ...]

Without `data.train`, it trains on simulated text.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "token_classification"}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import findings

    return {"train": findings(300)}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on simulated text, so its scores say nothing about real data.",
        own_data="data.train=tagged.jsonl output_dir=runs/token_classification",
    )
