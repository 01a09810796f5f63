"""Text classification beside transformers' Trainer: the same model, batch, rate and steps, on `rotten_tomatoes`.

Each runs in a process of its own. The Trainer otherwise has its defaults, and pads each batch to its longest text.
"""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
from common import PRECISIONS, arguments, report, run_timed, train

from scarabs.core.machine import cores
from scarabs.pretrained.text.encoder import SMALL_ENCODER

BATCH, RATE = 32, 1e-4


def with_scarabs(rows: pd.DataFrame, held: pd.DataFrame, precision: str) -> list[float]:
    keys = {"batch_size": BATCH, "learning_rate": RATE, "epochs": 1, "precision": precision}
    result = train(
        {
            "task": "text_classification",
            "data": {"train": rows, "valid": held},
            "train": keys,
            "cluster": {"workers": 0},
        }
    )
    return [result.train_seconds, result.metrics["valid"]["accuracy"]]


def with_trainer(rows: pd.DataFrame, held: pd.DataFrame, precision: str) -> list[float]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

    set_seed(42)
    torch.set_num_threads(cores())
    tokenizer = AutoTokenizer.from_pretrained(SMALL_ENCODER)
    training, valid = (
        [{**tokenizer(row.text), "label": row.label} for row in part.itertuples()] for part in (rows, held)
    )
    keys = {"per_device_train_batch_size": BATCH, "learning_rate": RATE, "num_train_epochs": 1, "save_strategy": "no"}
    keys["bf16"] = precision == "bf16"
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, **keys, report_to=[], use_cpu=not torch.cuda.is_available())
        model = AutoModelForSequenceClassification.from_pretrained(SMALL_ENCODER)
        trainer = Trainer(model, settings, train_dataset=training, processing_class=tokenizer)
        seconds = trainer.train().metrics["train_runtime"]
        return [seconds, float((trainer.predict(valid).predictions.argmax(1) == held["label"]).mean())]


TRAINERS = {"Trainer": with_trainer, "scarabs": with_scarabs}

if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--rows", type=int, default=1600)
    parser.add_argument("--one", nargs=2, metavar=("TRAINER", "PRECISION"), help="for this script's own use")
    options = parser.parse_args()
    if options.one:
        rows, held = (
            pd.read_json(options.data / f"rotten_tomatoes/{split}.jsonl.gz", lines=True) for split in ("train", "valid")
        )
        trainer, precision = options.one
        sys.exit(print(json.dumps(TRAINERS[trainer](rows.sample(options.rows, random_state=0), held, precision))))
    this = sys.executable, Path(__file__), options.data, "--rows", options.rows, "--one"
    found = {
        (name, precision): run_timed(*this, name, precision, is_peer=name == "Trainer")[1]
        for name in TRAINERS
        for precision in PRECISIONS
    }
    best = min(found["Trainer", precision][0] for precision in PRECISIONS)
    report(
        ["Trainer", "Precision", "Rows a second", "Times Trainer's best", "Accuracy"],
        (
            [*run, f"{options.rows / seconds:.0f}", f"{best / seconds:.2f}", f"{accuracy:.4f}"]
            for run, (seconds, accuracy) in found.items()
        ),
    )
