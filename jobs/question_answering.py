"""Find the answers to questions in their contexts: python jobs/question_answering.py [key=value ...]

Without `data.train`, it trains on simulated text.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "question_answering"}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import findings

    return {"train": findings(200)}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on simulated text, so its scores say nothing about real data.",
        own_data="data.train=questions.jsonl output_dir=runs/question_answering",
    )
