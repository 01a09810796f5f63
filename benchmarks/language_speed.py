"""Tokens a second and peak memory for a small Qwen3 with a large vocabulary, beside transformers' Trainer and TRL.

Each trainer runs in a process of its own, on the same random tokens, in batches of 4 x 512.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import arguments, report, run_timed, train
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

VOCABULARY, BATCH, LENGTH = 151_936, 4, 512
SIZES = {"hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 4}
CONFIG = SIZES | {"head_dim": 32, "intermediate_size": 3072, "vocab_size": VOCABULARY, "tie_word_embeddings": True}
TRAINERS = ["Trainer", "Trainer, bf16", "TRL, bf16", "scarabs, fp32", "scarabs"]


def save_start(folder: str) -> None:
    words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=str(VOCABULARY - 1)).save_pretrained(folder)
    AutoModelForCausalLM.from_config(Qwen3Config(**CONFIG)).save_pretrained(folder)


def with_scarabs(name: str, folder: str, tokens: np.ndarray) -> float:
    rows = [{"text": " ".join(map(str, row[:-1]))} for row in tokens]
    keys = {"batch_size": BATCH, "epochs": 1, "precision": "fp32" if "fp32" in name else "auto"}
    data = {"train": rows, "valid_fraction": 0, "max_length": LENGTH}
    job = {"task": "pretrain", "data": data, "model": {"name": folder}, "train": keys, "cluster": {"workers": 0}}
    return train(job).examples_per_second * LENGTH


def with_a_peer(name: str, folder: str, tokens: np.ndarray) -> float:
    import datasets
    import trl
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    times, rows = list[float](), datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    keys = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "save_strategy": "no", "report_to": []}
    keys |= {"output_dir": f"{folder}/peer", "bf16": "bf16" in name, "use_cpu": not torch.cuda.is_available()}
    shared = {"model": AutoModelForCausalLM.from_pretrained(folder), "train_dataset": rows, "callbacks": [Clock()]}
    if name.startswith("TRL"):
        trl.SFTTrainer(args=trl.SFTConfig(**keys, activation_checkpointing=False), **shared).train()
    else:
        Trainer(args=TrainingArguments(**keys), **shared).train()
    return tokens.size / (times[-1] - times[0])


def measure(name: str, folder: str, steps: int) -> None:
    tokens = np.random.default_rng(0).integers(VOCABULARY // 2, size=(steps * BATCH, LENGTH))
    rate = (with_scarabs if name.startswith("scarabs") else with_a_peer)(name, folder, tokens)
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([rate, torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host]))


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--one", nargs=2, help="a trainer and the model's folder, for this script's own use")
    options = parser.parse_args()
    if options.one:
        sys.exit(measure(*options.one, options.steps))
    with tempfile.TemporaryDirectory() as start:
        save_start(start)
        this = sys.executable, Path(__file__), "--steps", options.steps, "--one"
        found = {name: run_timed(*this, name, start)[1] for name in TRAINERS}
    rate, peak = found["Trainer"]
    rows = (
        [name, f"{own:,.0f}", f"{own / rate:.2f}", f"{size / 1e9:.2f}", f"{size / peak:.2f}"]
        for name, (own, size) in found.items()
    )
    report(["Trainer", "Tokens a second", "Times Trainer", "Peak GB", "Share of Trainer's"], rows)
