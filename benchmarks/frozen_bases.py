"""An adapter on SmolLM2-135M-Instruct with its base in fp32, bf16 and 4 bits: the memory, and the validation loss."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from common import arguments, report, run_timed

import scarabs
from scarabs.core.console import console
from scarabs.inference.merged import export_merged
from scarabs.pretrained.libraries import import_peft

BASES = {"fp32": ("fp32", None), "bf16": ("bf16", None), "nf4": ("bf16", "nf4")}
SIZES: list[int] = []


@scarabs.register_callback("weigh")
class Weigh(scarabs.Callback):
    def on_log(self, run: Any, _: Any) -> None:
        tensors = (*run.model.parameters(), *run.model.buffers())
        SIZES.append(sum(tensor.nbytes for tensor in tensors if not tensor.requires_grad))


def trained(base: str, data: dict[str, Any], folder: Path, **train: Any) -> scarabs.Result:
    precision, quantize = BASES[base]
    job = {"task": "sft", "data": data, "output_dir": folder, "model": {"lora": {}, "quantize": quantize}}
    return scarabs.train(job | {"train": {"precision": precision, "report": False, **train}, "cluster": {"workers": 0}})


def memory(base: str, folder: Path) -> list[str]:
    """Of one step on one short row, and the proof, so that the weights are most of it."""
    import_peft()
    before = psutil.Process().memory_info().rss
    data = {"train": [{"prompt": "Hi", "completion": "Hello"}], "valid_fraction": 0}
    trained(base, data, folder, max_steps=1, log_every=1, callbacks=["weigh"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return [base, f"{SIZES[0] / 1e6:.0f}", f"{peak / 1e6:.0f}"]


def quality(base: str, data: Path, folder: Path) -> list[str]:
    splits = {split: str(data / f"instructions_sft/{split}.jsonl.gz") for split in ("train", "valid")}
    started = time.process_time()
    result = trained(base, splits, folder / "run", epochs=1)
    row = [base, f"{time.process_time() - started:.0f}", f"{result.start['loss']:.4f}"]
    row.append(f"{result.metrics['valid']['loss']:.4f}")
    if base != "nf4":
        return row
    export_merged(result.model_dir, str(folder / "merged"), False)
    export_merged(result.model_dir, str(folder / "original"), False, "f32", original_base=True)
    models = result.model_dir, folder / "merged", folder / "original"
    losses = [scarabs.load(model).evaluate(splits["valid"])["loss"] for model in models]
    return row + [f"{loss:.4f}" for loss in losses]


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--quality", action="store_true", help="train for an epoch, and give losses in place of memory")
    parser.add_argument("--weigh", choices=BASES, help="measure this one's memory, in this process")
    options, console.quiet = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        if options.weigh:
            print(json.dumps(memory(options.weigh, Path(scratch))))
        elif options.quality:
            header = ["Base", "CPU seconds", "Loss at the start", "After", "evaluate", "Merged", "On the original base"]
            report(header, (quality(base, options.data, Path(scratch, base)) for base in ("bf16", "nf4")))
        else:
            rows = (run_timed(sys.executable, __file__, options.data, "--weigh", base)[1] for base in BASES)
            report(["Base", "MB of the base", "Peak MB above the imports"], rows)
