"""Kills one Frappe run again and again at random moments, and compares its end with an unbroken run's."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import arguments, report

# Saves are frequent, so that many kills fall inside one.
JOB = ["task=ctr", "data.labels=[label]", "model.config={hidden_units: [64, 64], dropout: 0.2, batch_norm: true}"]
JOB += ["train.max_steps=3000", "train.batch_size=512", "train.save_every=5", "train.log_every=7", "cluster.workers=0"]


def start(frappe: Path, folder: Path) -> subprocess.Popen[str]:
    paths = [f"data.train={frappe}/train.parquet", f"data.valid={frappe}/valid.parquet", f"output_dir={folder}"]
    return subprocess.Popen([sys.executable, "-m", "scarabs", "train", *JOB, *paths], stderr=subprocess.PIPE, text=True)


def ending(folder: Path) -> tuple[bytes, list[tuple[int, float]]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    weights = (folder / "checkpoints/step-3000/model.safetensors").read_bytes()
    return weights, [(line["step"], line["loss"]) for line in lines if "loss" in line]


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--kills", type=int, default=20)
    options, moments = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        frappe, broken, unbroken = options.data / "frappe", Path(scratch, "broken"), Path(scratch, "unbroken")
        killed = in_a_save = 0
        for _ in range(options.kills):
            with start(frappe, broken) as run:
                # Most kills wait for the first step; the others fall into preparing, loading and resuming.
                if moments.random() < 0.8:
                    next((line for line in run.stderr or () if line.startswith("Training")), None)
                time.sleep(moments.uniform(0.2, 1.5))
                killed += run.poll() is None
                run.kill()
            in_a_save += any(broken.glob("checkpoints/.*.partial"))
        for folder in (broken, unbroken):
            with start(frappe, folder) as run:
                _, messages = run.communicate()
                assert run.returncode == 0, messages
        same = [a == b for a, b in zip(ending(broken), ending(unbroken), strict=True)]
        resumed = json.loads((broken / "result.json").read_text())["resumed_from_step"]
    header = ["Kills", "With a save half done", "Last resumed at step", "Weights identical", "Losses identical"]
    report(header, [[killed, in_a_save, resumed, *same]])
