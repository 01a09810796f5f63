"""Classify images with a ResNet from the hub: python jobs/image_classification.py [key=value ...]

Without `data.train`, it trains on simulated images.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a checkout that is not installed

from scarabs.script import run_script

JOB = {"task": "image_classification"}


def demo_data() -> dict[str, object]:
    from scarabs.simulate import shapes

    return {"train": shapes(600)}


if __name__ == "__main__":
    run_script(
        JOB,
        demo_data,
        about_demo="This demo trains on simulated images, so its scores say nothing about real data.",
        own_data="data.train=photos output_dir=runs/image_classification",
    )
