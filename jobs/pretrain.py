"""Train a tokenizer and a small Llama from scratch: python jobs/pretrain.py [key=value ...]

Without `data.train`, it trains on simulated text.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "pretrain", "model": {"tokenizer": {"vocab_size": 512}}}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import stories

    return {"train": stories(3000)}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on simulated text, so its scores say nothing about real data.",
        own_data="data.train=books/ model.tokenizer.vocab_size=4096 output_dir=runs/books",
    )
