"""Tokens a second, peak memory and loss of pretraining beside transformers' Trainer, and of SFT beside TRL.

Each trainer runs in a process of its own, from the same weights, over the same rows for one epoch. Its first step is
not timed. The loss is that of its saved model on held-out rows, and scarabs scores them all.
"""

import gzip
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import DEVICE, PRECISIONS, arguments, report, run_timed
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Qwen3Config

import scarabs
from scarabs.core.plugins import Run
from scarabs.pretrained.libraries import import_peft

VOCABULARY, LENGTH = 151_936, 512
SIZES = {"hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 4}
CONFIG = SIZES | {"head_dim": 32, "intermediate_size": 3072, "vocab_size": VOCABULARY, "tie_word_embeddings": True}
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, RATE = 4, {"pretrain": 1e-3, "sft": 5e-5}


def peers(task: str) -> dict[str, dict[str, Any]]:
    """The defaults and the fastest settings of each task's faster peer. TRL pretrains more slowly than Trainer."""
    if task == "pretrain":
        names = ["Trainer, defaults", "Trainer, bf16"] if "bf16" in PRECISIONS else ["Trainer, defaults"]
        return {name: {} for name in names} if find_spec("datasets") else {}
    # Without flash attention its packed examples would see each other, so grouping is its way to pad less.
    fastest = {"activation_checkpointing": False, "train_sampling_strategy": "group_by_length"}
    # TRL asks for bf16 by default. Where that is emulated, it would take ten times as long.
    found = {f"TRL, defaults, {PRECISIONS[0]}": {}, f"TRL, no checkpointing, by length, {PRECISIONS[0]}": fastest}
    return found if find_spec("trl") else {}


def write_inputs(task: str, data: Path, steps: int, folder: Path) -> None:
    if task == "pretrain":
        words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCABULARY)}, "0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        special = dict.fromkeys(("eos_token", "pad_token"), str(VOCABULARY - 1))
        PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder / "start")
        AutoModelForCausalLM.from_config(Qwen3Config(**CONFIG)).save_pretrained(folder / "start")
        tokens = (VOCABULARY - 1) ** np.random.default_rng(0).random(((steps + 1) * BATCH, LENGTH - 1))
        rows = [{"text": " ".join(map(str, row))} for row in tokens.astype(int)]
    else:
        for kind in AutoTokenizer, AutoModelForCausalLM:
            keys = {"dtype": torch.float32} if kind is AutoModelForCausalLM else {}
            kind.from_pretrained(CHAT_MODEL, **keys).save_pretrained(folder / "start")
        lines = gzip.decompress((data / "gsm8k_sft/train.jsonl.gz").read_bytes()).splitlines()
        rows = list(map(json.loads, lines[: (steps + 1) * BATCH]))
    (folder / "rows.json").write_text(json.dumps([rows[BATCH:], rows[:BATCH]]))


def job_of(task: str, start: Path, rows: list[Any], output: Path, **train: Any) -> dict[str, Any]:
    return {
        "task": task,
        "output_dir": output,
        "data": {"train": rows, "valid_fraction": 0, "max_length": LENGTH},
        "model": {"name": str(start)},
        "train": {"batch_size": BATCH, "report": False, **train},
        "cluster": {"workers": 0},
    }


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def with_scarabs(name: str, task: str, folder: Path, rows: list[Any], times: list[float]) -> Path:
    @scarabs.register_callback("clock")
    class Clock(scarabs.Callback):
        def on_step(self, run: Run) -> None:
            times.append(now())

    keys = {"epochs": 1, "learning_rate": RATE[task], "schedule": "constant", "warmup_steps": 0, "weight_decay": 0}
    keys |= {"precision": name.rpartition(" ")[2], "callbacks": ["clock"], "betas": [0.9, 0.999]}
    return Path(scarabs.train(job_of(task, folder / "start", rows, folder / name, **keys)).model_dir)


def with_a_peer(name: str, task: str, folder: Path, rows: list[Any], times: list[float]) -> Path:
    import_peft()  # before TRL does, with a download
    import datasets
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(now())

    tokenizer = AutoTokenizer.from_pretrained(folder / "start")
    if task == "pretrain":
        blocks = ([*map(int, row["text"].split()), VOCABULARY - 1] for row in rows)
        rows = [{"input_ids": block, "labels": block} for block in blocks]
    keys = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "save_strategy": "no", "report_to": []}
    keys |= {"learning_rate": RATE[task], "lr_scheduler_type": "constant", "output_dir": folder / name}
    keys |= {"bf16": "bf16" in name, "use_cpu": DEVICE.type == "cpu", **peers(task)[name]}
    shared = {"train_dataset": datasets.Dataset.from_list(rows), "callbacks": [Clock()], "processing_class": tokenizer}
    model = AutoModelForCausalLM.from_pretrained(folder / "start")
    if name.startswith("TRL"):
        import trl

        trainer = trl.SFTTrainer(model, trl.SFTConfig(**keys), **shared)
    else:
        trainer = Trainer(model, TrainingArguments(**keys), **shared)
    trainer.train()
    trainer.save_model()
    return folder / name


def measure(name: str, task: str, folder: Path) -> None:
    (rows, held), times = json.loads((folder / "rows.json").read_text()), list[float]()
    trained = (with_scarabs if name.startswith("scarabs") else with_a_peer)(name, task, folder, rows, times)
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else on_host
    job = job_of(task, trained, held[:1], folder / f"scored {name}", max_steps=0, precision="fp32")
    job["data"] = {"train": held[:1], "valid": held, "max_length": LENGTH}
    print(json.dumps([(times[-1] - times[0]) / (len(times) - 1), peak, scarabs.train(job).metrics["valid"]["loss"]]))


def tokens_a_step(task: str, folder: Path) -> float:
    if task == "pretrain":
        return BATCH * LENGTH
    tokenizer, (rows, _) = (
        AutoTokenizer.from_pretrained(folder / "start"),
        json.loads((folder / "rows.json").read_text()),
    )
    chats = tokenizer.apply_chat_template([row["prompt"] + row["completion"] for row in rows], return_dict=False)
    return BATCH * sum(map(len, chats)) / len(rows)


def compared(task: str, data: Path, steps: int) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(task, data, steps, Path(scratch))
        found = {
            name: run_timed(sys.executable, __file__, "--one", name, task, scratch, is_peer=name in peers(task))[1]
            for name in [*peers(task), *(f"scarabs, {precision}" for precision in PRECISIONS)]
        }
        tokens = tokens_a_step(task, Path(scratch))
    best = min((found[name][0] for name in peers(task)), default=float("nan"))
    for name, (seconds, peak, loss) in found.items():
        yield [task, name, f"{tokens / seconds:,.0f}", f"{best / seconds:.2f}", f"{peak / 1e9:.2f}", f"{loss:.3f}"]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        sys.exit(measure(sys.argv[2], sys.argv[3], Path(sys.argv[4])))
    parser = arguments(__doc__, data=True)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tasks", nargs="+", default=list(RATE))
    options = parser.parse_args()
    lines = (line for task in options.tasks for line in compared(task, options.data, options.steps))
    report(["Task", "Trainer", "Tokens a second", "Times the peer's best", "Peak GB", "Held-out loss"], lines)
