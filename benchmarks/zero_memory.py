"""The bytes that a worker allocates for each weight of a Llama with AdamW, at the peak of each phase of a run.

Each figure is the difference between a shallow and a deep model, so buffers of a fixed size and the libraries drop
out. The sequences are short, so activations do too. It reads glibc's allocator, and so needs Linux.
"""

import ctypes
import json
import os
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from common import arguments, report, run_workers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import scarabs
from scarabs.core.console import console
from scarabs.training.loop import Loop

DEPTHS, WIDTH, WORDS = (3, 9), 512, [f"w{number}" for number in range(64)]
# A large model dwarfs these buffers. At their defaults they would hold all of a small one.
SMALL_BUFFERS = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 1 << 20)
SMALL_BUFFERS |= dict.fromkeys(("stage3_max_live_parameters", "stage3_max_reuse_distance"), 1 << 20)
PHASES = ("Loading", "A step", "A save")


class Allocated(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("a", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("b", ctypes.c_size_t * 2))
    _fields_ += (("in_heap", ctypes.c_size_t), ("c", ctypes.c_size_t * 2))


def save_base(folder: Path, depth: int) -> int:
    """Returns the number of its weights. They are stored in bf16, as published ones are."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 1376, "num_attention_heads": 8, "num_hidden_layers": depth}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=len(WORDS), **sizes))
    model.to(torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=WORDS[2]).save_pretrained(folder)
    return model.num_parameters()


def work(jobs: list[dict[str, Any]]) -> None:
    """One worker's process. It leaves its peaks for each job beside that job's folder."""
    read, peaks, phase = ctypes.CDLL(None).mallinfo2, Counter[str](), ["Loading"]
    read.restype = Allocated

    def allocated() -> int:
        return (found := read()).mapped + found.in_heap

    def watch() -> None:
        while True:
            name = phase[0]
            peaks[name] = max(peaks[name], allocated())
            time.sleep(0.001)

    def in_phase(name: str, method: Any) -> Any:
        def run(*given: Any) -> Any:
            phase[0] = name
            result = method(*given)
            phase[0] = "other"
            return result

        return run

    Loop.step, Loop.save = in_phase("A step", Loop.step), in_phase("A save", Loop.save)
    threading.Thread(target=watch, daemon=True).start()
    for job in jobs:
        before, phase[0] = allocated(), "Loading"
        peaks.clear()
        scarabs.train(job)
        found = {name: peaks[name] - before for name in PHASES}
        Path(f"{job['output_dir']}.{os.environ['RANK']}.json").write_text(json.dumps(found))


def job_for(base: Path, output: Path, stage: int, precision: str) -> dict[str, Any]:
    train = {"zero_stage": stage, "precision": precision, "batch_size": 4, "max_steps": 2, "report": False}
    return {
        "task": "pretrain",
        "output_dir": str(output),
        "data": {"train": [{"text": " ".join(WORDS[3:])}] * 2, "valid_fraction": 0, "max_length": 4},
        "model": {"name": str(base)},
        "train": train | {"deepspeed": {"zero_optimization": SMALL_BUFFERS}},
    }


def measure(folder: Path, workers: int, precisions: list[str]) -> None:
    save_base(folder / "base-1", 1)
    shallow, deep = (save_base(folder / f"base-{depth}", depth) for depth in DEPTHS)
    settings = [(stage, precision) for stage in (2, 3) for precision in precisions]
    # The first job imports what the others need.
    runs = [(1, *settings[0]), *((depth, *setting) for setting in settings for depth in DEPTHS)]
    run_workers(__file__, workers, [job_for(folder / f"base-{run[0]}", folder / str(run), *run[1:]) for run in runs])

    def peak(phase: str, *run: object) -> int:
        return max(json.loads((folder / f"{run}.{rank}.json").read_text())[phase] for rank in range(workers))

    def per_weight(phase: str, *setting: object) -> str:
        return f"{(peak(phase, DEPTHS[1], *setting) - peak(phase, DEPTHS[0], *setting)) / (deep - shallow):.1f}"

    print(f"{shallow:,} and {deep:,} weights, on {workers} workers")
    rows = [[*setting, *(per_weight(phase, *setting) for phase in PHASES)] for setting in settings]
    report(["ZeRO stage", "Precision", *PHASES], rows)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--precisions", nargs="+", default=["bf16"])
    parser.add_argument("--work", type=json.loads, help="the jobs of a worker that this script has started")
    options, console.quiet = parser.parse_args(), True
    if options.work:
        work(options.work)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), options.workers, options.precisions)
