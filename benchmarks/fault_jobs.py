"""The tiny jobs that faults.py strikes. Between them they write every kind of file that a run has."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from scarabs.simulate import click_log, stories

LLAMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@dataclass(frozen=True)
class Scenario:
    name: str
    job: dict[str, Any]
    rows: list[dict[str, Any]]  # what its model is tried on
    is_as_meant: Callable[[dict[str, Any], Path], bool]  # of the unbroken run's result and folder
    older: dict[str, Any] | None = None  # the job whose run is in the folder beforehand


def best_is_not_last(result: dict[str, Any], run: Path) -> bool:
    return 0 < result["best step"] < result["steps"]


def is_refitted(result: dict[str, Any], run: Path) -> bool:
    return "refit" in json.loads((run / "result.json").read_text())


def has_choices(result: dict[str, Any], run: Path) -> bool:
    return any(run.glob("choices*.parquet"))


def has_a_tokenizer(result: dict[str, Any], run: Path) -> bool:
    return (run / "model/tokenizer.json").exists()


def job(task: str, data: dict[str, Any], model: dict[str, Any], **train: Any) -> dict[str, Any]:
    steps = {"max_steps": 12, "eval_every": 3, "save_every": 2, "log_every": 2, "batch_size": 64}
    return {
        "task": task,
        "data": data,
        "model": model,
        "train": steps | {"precision": "fp32", "report": False} | train,
        "cluster": {"workers": 0, "device": "cpu", "cpus_per_worker": 1},
    }


def scenarios(folder: Path) -> list[Scenario]:
    """Also writes their data."""
    log, texts = click_log(400, seed=1, users=40, items=30), stories(40)
    untimed = log.drop_columns("time")
    tables = {"log": log, "train": untimed[:200], "valid": untimed[200:300], "test": untimed[300:]}
    # The better a model fits its training rows, the worse it does on these.
    tables["contrary"] = untimed[:200].drop_columns("click").append_column("click", pc.equal(untimed[:200]["click"], 0))
    paths = {name: str(folder / f"{name}.parquet") for name in tables}
    for name, table in tables.items():
        pq.write_table(table, paths[name])
    (folder / "stories.jsonl").write_text("".join(json.dumps(text) + "\n" for text in texts))

    small, rows = {"config": {"embedding_size": 4, "hidden_units": [8], "dropout": 0.1}}, log[300:].to_pylist()
    splits = {name: paths[name] for name in ("train", "valid", "test")} | {"labels": ["click"]}
    worsening = job("ctr", splits | {"valid": paths["contrary"]}, small, learning_rate=0.05)
    timed = job("ctr", {"train": paths["log"], "labels": ["click"]}, small)
    choices = {"train": paths["train"], "valid": paths["valid"], "exclude_history": True}
    retrieval = job("retrieval", choices, {"config": {"embedding_size": 4}})
    older = job("ctr", splits | {"train": paths["test"]}, small, max_steps=6)
    llama = {"config": LLAMA, "tokenizer": {"vocab_size": 300}}
    pretrain = job("pretrain", {"train": str(folder / "stories.jsonl"), "max_length": 32}, llama, batch_size=4)
    return [
        Scenario("ctr", worsening, rows, best_is_not_last),
        Scenario("timed log", timed, rows, is_refitted),
        Scenario("retrieval", retrieval, rows, has_choices),
        Scenario("overwrite", worsening | {"overwrite": True}, rows, best_is_not_last, older),
        Scenario("pretrain", pretrain, texts[:2], has_a_tokenizer),
    ]
