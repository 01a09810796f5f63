"""The model card, `README.md` in a model's folder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import scarabs
from scarabs.core.job import Job, is_path
from scarabs.core.task_registry import new_task
from scarabs.training.plan import Plan
from scarabs.training.run_folder import CARD_FILE, CARD_SIGNATURE, RunFolder

_SETTINGS = ("batch_size", "optimizer", "learning_rate", "schedule", "precision", "loss", "beta")
_MOST_ROWS = 200
_TEMPLATE = Path(__file__).with_name("card.md.jinja")


def _escaped(text: object) -> str:
    """Markdown takes any punctuation as it is, after a backslash."""
    return re.sub(r"([!-+/:-@\[-`{-~]|(?<=www)\.)", r"\\\1", " ".join(str(text).split()))


def _table(rows: Sequence[Sequence[object]]) -> str:
    """Header first."""
    lines = ["| " + " | ".join(map(_escaped, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def metrics_table(report: dict[str, Any]) -> list[list[str]]:
    """Header first."""

    def shown(value: Any) -> str:
        return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"

    columns = {key: report[key] for key in ("valid", "test", "baseline", "start") if key in report}
    names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    rows = (
        [name, *(shown(metrics[name]) if name in metrics else "" for metrics in columns.values())] for name in names
    )
    return [["Metric", *columns], *rows]


def model_of(plan: Plan) -> str:
    """Without a path, since a card travels."""
    return "an earlier model" if is_path(name := plan.job.model.name or plan.job.task) else name


def _settings(job: Job) -> dict[str, object]:
    train = job.train
    settings = {key: value for key in _SETTINGS if (value := getattr(train, key)) is not None}
    if train.rewards:
        settings["rewards"] = ", ".join("a reward model" if is_path(name) else name for name in train.rewards)
    if train.reward_weights:
        settings["reward_weights"] = ", ".join(f"{weight:g}" for weight in train.reward_weights)
    return settings | {"seed": job.seed}


def write_card(plan: Plan, report: dict[str, Any], folder: RunFolder) -> None:
    """`plan` is that of the run whose model is delivered."""
    from huggingface_hub import ModelCard, ModelCardData  # slow to import, and a bad job must fail at once

    job, name, (header, *columns) = plan.job, model_of(plan), plan.prepared.findings.table
    columns = [[name if is_path(cell) and cell == job.model.name else cell for cell in row] for row in columns]
    metadata = ModelCardData(
        library_name="scarabs",
        tags=["scarabs", job.task],
        pipeline_tag=new_task(job.task).pipeline_tag,
        base_model=name if "/" in name else None,
    )
    card = ModelCard.from_template(
        metadata,
        str(_TEMPLATE),
        escape=_escaped,
        table=_table,
        signature=CARD_SIGNATURE,
        version=scarabs.__version__,
        job=job,
        name=name,
        report=report,
        examples=len(plan.prepared.splits["train"]),
        metrics=metrics_table(report),
        columns=[header, *columns[:_MOST_ROWS]],
        settings=[["Setting", "Value"], *_settings(job).items()],
    )
    if folder.may_write_card():
        (folder.model / CARD_FILE).write_bytes(card.content.encode(errors="replace"))
