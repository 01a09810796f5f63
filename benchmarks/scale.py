"""How time and peak memory grow with ten times the data, and what each worker reads and sends. Needs Ray.

The larger input is the smaller one ten times over, so that the vocabulary stays the same.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq
from common import arguments, report
from made_up import criteo_shaped, repeated_text
from safetensors import safe_open
from watching import DRIVER, watched

import scarabs
from scarabs.core.console import console
from scarabs.core.plugins import Run

SMALL_LLAMA = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
GROWTH = ["Input", "Seconds", "Driver, MB", "A Ray Data worker", "The training worker"]
# The smallest input would be prepared by the driver, and so not be comparable.
ON_RAY_DATA = "from scarabs import cli; from scarabs.commands import planning; planning.WORTH_RAY_DATA = 0; cli.main()"
TITLES = [[DRIVER], ["ray::Map", "ray::Read"], ["ray::RayTrainWorker"]]


def measured(job: dict[str, Any], folder: Path) -> list[str]:
    """Seconds, and the most private memory that the driver and any worker of each kind had."""
    with tempfile.TemporaryDirectory(dir=folder) as output:
        Path(folder, "job.yaml").write_text(json.dumps(job | {"output_dir": output}, default=str))
        _, usage = watched("-c", ON_RAY_DATA, "train", folder / "job.yaml")
    return [f"{usage.seconds:.0f}", *(usage.peak_megabytes(*titles, private=True) for titles in TITLES)]


def rows_growth(data: Path, folder: Path) -> None:
    rows = []
    for copies in 1, 10:
        for copy in range(1, copies):
            shutil.copy(folder / "log/0.parquet", folder / f"log/{copy}.parquet")
        job = {
            "task": "ctr",
            "data": {"train": folder / "log", "labels": ["label"]},
            "model": {"name": "lr"},  # so that the data's own costs show
            "train": {"epochs": 1, "report": False},
        }
        rows.append([f"{2 * copies} million rows, one epoch", *measured(job, folder)])
    report(GROWTH, rows)


def text_growth(data: Path, folder: Path) -> None:
    rows = []
    for megabytes in 20, 200:
        text = repeated_text(data, megabytes, folder / "text.jsonl")
        job = {
            "task": "pretrain",
            "data": {"train": text, "valid_fraction": 0, "max_length": 256},
            "model": {"tokenizer": TOKENIZER, "config": SMALL_LLAMA},
            "train": {"max_steps": 3, "report": False},
        }
        rows.append([f"{megabytes} MB of text, three steps", *measured(job, folder)])
    report(GROWTH, rows)


@scarabs.register_callback("traffic")
class Traffic(scarabs.Callback):
    """The first worker's reads from files, and all that crosses the loopback interface after the first step."""

    def on_start(self, run: Run) -> None:
        self.read = psutil.Process().io_counters().read_chars

    def on_step(self, run: Run) -> None:
        if run.is_first:
            sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            run.state.setdefault("sent", sent)
            read = psutil.Process().io_counters().read_chars - self.read
            each_step = (sent - run.state["sent"]) / max(run.step - 1, 1)
            Path(run.output_dir).with_suffix(".json").write_text(json.dumps([read, each_step]))


def traffic(data: Path, folder: Path) -> None:
    # The loader is a window of a million rows ahead, so after a few steps it has read its share of the epoch.
    table = {"task": "ctr", "data": {"train": folder / "log/0.parquet", "labels": ["label"], "valid_fraction": 0}}
    text = {"train": repeated_text(data, 20, folder / "text.jsonl"), "valid_fraction": 0, "max_length": 32}
    language = {"task": "pretrain", "data": text, "model": {"tokenizer": TOKENIZER, "config": SMALL_LLAMA}}
    works = {"DeepFM": (table, {"max_steps": 40})}
    for stage in 2, 3:  # in bf16 on every machine, as cost_model.py has it
        works[f"Llama, ZeRO-{stage}, bf16"] = language, {"max_steps": 6, "zero_stage": stage, "precision": "bf16"}
    rows, output = [], folder / "run"
    for name, (job, keys) in works.items():
        for workers in 2, 4:
            shared = {"output_dir": output, "overwrite": True, "cluster": {"workers": workers}}
            data_keys = job["data"] | {"cache_dir": folder / name}
            scarabs.train(
                job | shared | {"data": data_keys, "train": keys | {"callbacks": ["traffic"], "report": False}}
            )
            read, sent = json.loads(output.with_suffix(".json").read_text())
            cache = sum(file.stat().st_size for file in (folder / name).rglob("*.rows"))
            with safe_open(output / "model/model.safetensors", "pt") as file:
                weights = sum(tensor.numel() for tensor in map(file.get_tensor, file.keys()))
            figures = weights / 1e6, cache / 1e6, read / 1e6, sent / workers / 1e6
            rows.append([name, workers, *(f"{figure:,.1f}" for figure in figures)])
    report(["Model", "Workers", "Million weights", "Cache, MB", "Read by a worker", "Sent by it in a step"], rows)


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parts = {"traffic": traffic, "rows": rows_growth, "text": text_growth}
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    console.quiet = True
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "log").mkdir()
        pq.write_table(criteo_shaped(2_000_000, 1_000_000), Path(scratch, "log/0.parquet"))
        for part in options.parts:
            parts[part](options.data, Path(scratch))
