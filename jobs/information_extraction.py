"""Find entities and triples with one model: python jobs/information_extraction.py [key=value ...]

Without `data.train`, it trains on simulated text.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "information_extraction"}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import findings

    return {"train": findings(100)}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on simulated text, so its scores say nothing about real data.",
        own_data="data.train=annotated.jsonl output_dir=runs/information_extraction",
    )
