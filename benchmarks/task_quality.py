"""The text and image tasks on public data, with default settings but for those in `JOBS`."""

import json
import tempfile
from pathlib import Path
from typing import Any

from common import arguments, report

import scarabs
from scarabs.core.console import console
from scarabs.core.job_file import load_job

# For each: the task, the data set, and what is laid over the job.
ONCE, BRIEF = "train.epochs=1", ("train.max_steps=80", "train.warmup_steps=10", "train.batch_size=8")
JOBS = {
    "banking77": ("text_classification", "banking77", "data.columns.label=label_text"),
    "rotten_tomatoes": ("text_classification", "rotten_tomatoes", ONCE),
    "thucnews": ("text_classification", "thucnews_titles", "data.columns.label=label_text", "data.test=null"),
    "stsb": ("text_matching", "stsb", "train.epochs=2"),
    "stsb_towers": ("text_matching", "stsb", "model.two_towers=true", ONCE),
    "mrpc": ("text_matching", "mrpc", ONCE),
    "snips": ("token_classification", "snips", ONCE),
    "wnut17": ("token_classification", "wnut17", ONCE),
    "conll04": ("information_extraction", "conll04"),
    "xquad": ("question_answering", "xquad_en", "train.max_steps=0"),
    "cmrc2018": (
        "question_answering",
        "cmrc2018",
        *BRIEF,
        "train.learning_rate=1e-4",
        "data.valid=null",
        "data.valid_fraction=0.05",
    ),
    "t5": (
        "seq2seq",
        "multi30k_de_en",
        *BRIEF,
        "train.learning_rate=5e-4",
        "data.prefix=translate German to English: ",
        "data.beams=1",
        "data.test=null",
    ),
    "multi30k": ("seq2seq", "multi30k_de_en", "model.name=transformer", "train.epochs=4", "train.eval_every=10000"),
    "fashion_mnist": ("image_classification", "fashion_mnist"),
}


def measured(name: str, data: Path, output: Path, more: list[str]) -> list[Any]:
    task, folder, *keys = JOBS[name]
    splits = {path.name.partition(".")[0]: path for path in (data / folder).iterdir()}
    job = {"task": task, "data": {split: splits.get(split) for split in ("train", "valid", "test")}}
    result = scarabs.train(load_job(job | {"output_dir": output / name}, ["cluster.workers=0", *keys, *more]))
    shown = (
        json.dumps({key: value and round(value, 4) for key, value in result.metrics.get(split, {}).items()})
        for split in ("valid", "test")
    )
    return [name, f"{result.train_seconds:.0f}", *shown]


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="laid over every job")
    options, console.quiet = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        rows = (measured(name, options.data, options.keep or Path(scratch), options.set) for name in options.only)
        report(["Job", "Seconds of steps", "Validation", "Test"], rows)
