"""The model card, `README.md` in a model's folder."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import scarabs
from scarabs.core.job import is_path
from scarabs.core.task_registry import new_task
from scarabs.training.plan import Plan
from scarabs.training.run_folder import CARD_FILE, CARD_SIGNATURE, RunFolder

_SETTINGS = ("batch_size", "optimizer", "learning_rate", "schedule", "precision")
_MOST_ROWS = 200


def _inert(text: object) -> str:
    """Markdown takes any punctuation as it is, after a backslash."""
    return re.sub(r"([!-+/:-@\[-`{-~]|(?<=www)\.)", r"\\\1", " ".join(str(text).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(_inert, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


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


def write_card(plan: Plan, report: dict[str, Any], folder: RunFolder) -> None:
    """`plan` is that of the run whose model is delivered."""
    job, name, (header, *columns) = plan.job, model_of(plan), plan.prepared.findings.table
    front = {"library_name": "scarabs", "tags": ["scarabs", job.task], "pipeline_tag": new_task(job.task).pipeline_tag}
    front["base_model"] = name if "/" in name else None
    columns = [[name if is_path(cell) and cell == job.model.name else cell for cell in row] for row in columns]
    metrics = metrics_table(report)
    settings = [[key, getattr(job.train, key)] for key in _SETTINGS] + [["seed", job.seed]]
    weights = f"These are the weights of step {report['best_step']:,} of {report['steps']:,}."
    if "refit" in report and report["refit"]["steps"]:
        weights = "Its validation scores are those of a first model, which had not learnt the held-out rows."
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items() if value), "---"]),
        CARD_SIGNATURE,
        f"# {_inert(job.task)}: {_inert(name)}",
        f"Trained with scarabs {scarabs.__version__} on {len(plan.prepared.splits['train']):,} examples. {weights}",
        "## Use",
        "```python\nimport scarabs\n\nscarabs.load(FOLDER).predict(rows)  # dicts, a DataFrame or files\n```",
        *["It is an adapter, and needs the model that it was trained on."] * bool(job.model.lora),
        *["It needs the code that registered its task or model."] * bool(job.needs_code),
        *(["## Results", _table(metrics[0], metrics[1:])] if metrics[1:] else []),
        *map(_inert, report["remarks"]),
        "## Data",
        _table(header, columns[:_MOST_ROWS]),
        "## Training",
        _table(["Setting", "Value"], settings),
        "## Limits",
        "The figures hold for rows like those that were scored. The folder's vocabularies and weights may reveal "
        "values of the training data.",
    ]
    if folder.may_write_card():
        (folder.model / CARD_FILE).write_bytes("\n\n".join(parts).encode(errors="replace") + b"\n")
