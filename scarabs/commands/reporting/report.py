"""`report.html`, for a run and for a sweep. It is one file that needs no other."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jinja2
import numpy as np
import pyarrow as pa
import torch
from markupsafe import Markup

from scarabs.commands.reporting import charts
from scarabs.commands.reporting.diagnosis import Sample, samples, samples_note
from scarabs.commands.reporting.importance import importances
from scarabs.core.console import console, printable
from scarabs.core.errors import listed
from scarabs.core.storage import Place
from scarabs.data.source import Source
from scarabs.inference.predictor import Predictor
from scarabs.inference.schema import briefly
from scarabs.pretrained.model_source import Transformers
from scarabs.tables.tabular import TabularObjective
from scarabs.training.card import metrics_table, model_of
from scarabs.training.model_folder import PREPROCESSING_FILE
from scarabs.training.plan import Plan
from scarabs.training.run_folder import REPORT_SIGNATURE, RunFolder
from scarabs.training.tasks.abilities import Classifies
from scarabs.training.tasks.loading import load_task
from scarabs.training.tasks.task import Task

# The driver may be a small machine beside large workers.
LARGEST_MODEL_BYTES = 2 << 30
_MOST_LABELS, _MOST_SETTINGS = 6, 12
_MOST_METRICS_ACROSS = 10


class Section(NamedTuple):
    title: str
    note: str = ""
    figures: Sequence[Markup] = ()
    table: Sequence[Sequence[object]] = ()  # header first


class Bar(NamedTuple):
    """A table's cell that shows its number as a length too."""

    share: float
    text: str


def run_page(plan: Plan, sources: Mapping[str, Sequence[Source]], trials: Sequence[dict[str, Any]] = ()) -> bytes:
    """With `trials`, the run is the winner of a sweep."""
    report, job = plan.folder.result.read_json(), plan.job
    unit = "tokens" if "tokens_per_second" in report else "examples"
    header, *metrics = metrics_table(report)
    table = [header, *metrics] if len(metrics) > _MOST_METRICS_ACROSS else list(zip(header, *metrics, strict=True))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = environment.get_template("report.html.jinja").render(
        signature=Markup(REPORT_SIGNATURE),
        title=f"{job.task}: a search of {len(trials)} trials" if trials else f"{job.task}: {model_of(plan)}",
        trials=_trials(trials, str(job.train.metric)) if trials else None,
        model=model_of(plan),
        summary=_summary(plan, report, unit),
        metrics=table if metrics else None,
        remarks=report.get("remarks", ()),
        account=_account(report),
        warnings=plan.prepared.findings.warnings,
        sections=[*_curves(plan, report["best_step"], unit), *_diagnosis(plan, report, sources)],
        job=plan.folder.job.read_bytes().decode(),
    )
    return page.encode(errors="replace")


def _summary(plan: Plan, report: dict[str, Any], unit: str) -> str:
    speed = (
        f"{len(plan.prepared.splits['train']):,} training examples. {report['steps']:,} steps in "
        f"{report['train_seconds']:,.1f} s, at {report[f'{unit}_per_second']:,.0f} {unit} a second."
    )
    if "refit" not in report:
        return f"{speed} The model is from step {report['best_step']:,}."
    return (
        f"{speed} The validation scores and the figures are those of step {report['best_step']:,}. The delivered "
        f"model also learnt the held-out rows: it was trained again on all {report['refit']['rows']:,}."
    )


def _account(report: dict[str, Any]) -> Iterator[str]:
    if rows := report.get("rows"):
        yield "Rows: " + ", ".join(f"{count:,} {use.replace('_', ' ')}" for use, count in rows.items()) + "."
    if columns := report.get("columns"):
        used, unused = columns["used"], columns["not_used"]
        named = f": {listed(unused, len(unused))}" if unused else ""
        yield f"Columns: {len(used):,} used, {len(unused):,} not used{named}."


def _curves(plan: Plan, best_step: int, unit: str) -> Iterator[Section]:
    logged = plan.folder.read_metrics()

    def points(key: str) -> list[tuple[int, float]]:
        return [(line["step"], line[key]) for line in logged if line.get(key) is not None]

    metric = plan.job.train.metric
    wanted = [
        ("Loss", {"train": points("loss"), "valid": points("valid_loss") or points("valid_log_loss")}, None),
        (f"Validation {metric}", {"valid": points(f"valid_{metric}")}, best_step),
        ("Reward of the sampled answers", {"train": points("reward")}, None),
        ("Tokens in an answer", {"train": points("answer_length"), "valid": points("valid_answer_length")}, None),
        ("Groups with no signal", {"train": points("no_signal")}, None),
        (f"{unit.title()} a second", {"train": points(f"{unit}_per_second")}, None),
    ]
    if figures := [charts.curves(title, lines, mark) for title, lines, mark in wanted if any(lines.values())]:
        yield Section("Training", figures=figures)


def _model_bytes(task: Task, plan: Plan) -> int:
    """An adapter is small, but loads its base."""
    if not (plan.job.model.lora and isinstance(task.model_source, Transformers)):
        return sum(plan.folder.model.sizes().values())
    config = task.model_source.config_of(plan.job).get_text_config()
    return 4 * 12 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0) ** 2


def _validated_model(plan: Plan, report: dict[str, Any]) -> Place:
    """After a refit, model/ has learnt the validation rows, and numbers their values in another way."""
    if "refit" not in report:
        return plan.folder.model
    run = RunFolder(plan.folder.place / f"trials/{report['best_trial']:03d}") if "best_trial" in report else plan.folder
    return run.best(report["best_step"])


def _diagnosis(plan: Plan, report: dict[str, Any], sources: Mapping[str, Sequence[Source]]) -> Iterator[Section]:
    columns: Sequence[Sequence[Any]] = plan.prepared.findings.table
    folder, splits = _validated_model(plan, report), plan.prepared.splits
    split = next((name for name in ("valid", "test") if name in splits), None)
    if not (folder / PREPROCESSING_FILE).exists():
        yield Section("Data", "The validated checkpoint is gone, so it was not tried.", table=columns)
        return
    task = load_task(folder)
    if _model_bytes(task, plan) > LARGEST_MODEL_BYTES:
        yield Section("Data", "The model is too large to try for this report.", table=columns)
        return
    task = task.with_options({"trust_remote_code": plan.job.model.trust_remote_code})
    with torch.random.fork_rng([]), patch.object(console, "quiet", True):
        predictor, note = Predictor(folder, task), ""
        if not isinstance(task.objective, Classifies):
            given = next(name for name in ("valid", "test", "train") if name in sources)
            yield Section("Samples", samples_note(task, given), table=samples(task, predictor, sources[given][0]))
        elif split:
            sample = Sample.of(task, predictor.model, splits[split])
            about = f"On {len(sample.rows):,} of the {len(splits[split]):,} {split} rows."
            if (labels := len(task.objective.truths(sample.observed))) > _MOST_LABELS:
                about += f" For the first {_MOST_LABELS} of the {labels} labels."
            if figures := list(_quality(task, sample)):
                yield Section("Predictions", about, figures)
            if isinstance(task.objective, TabularObjective):
                metric = str(plan.job.train.metric)
                metric = metric if metric in task.objective.metric_signs else next(iter(task.objective.metric_signs))
                found = importances(task.objective, predictor.model, sample, metric)
                if found.worth:
                    columns = _with_importance(columns, found.worth)
                note = found.note
    yield Section("Features" if task.encoder.reads == "tables" else "Data", note, table=columns)


def _with_importance(columns: Sequence[Sequence[Any]], worth: dict[str, float]) -> list[list[Any]]:
    """The table of columns, with the most important first. `worth` lists equals in their order."""
    header, *rows = columns
    most, order = max(*worth.values(), 1e-9), sorted(worth, key=lambda name: -worth[name])
    places = {name: place for place, name in enumerate(order)}
    rows.sort(key=lambda row: places.get(row[0], len(places)))
    bars = {name: Bar(max(value, 0) / most, f"{value:.4f}") for name, value in worth.items()}
    return [[*header, "Importance"], *([*row, bars.get(row[0], "")] for row in rows)]


def _quality(task: Task, sample: Sample) -> Iterator[Markup]:
    assert isinstance(task.objective, Classifies)
    predicted, positives = task.objective.predictions(sample.observed), task.objective.positives()
    for key, labels in list(task.objective.truths(sample.observed).items())[:_MOST_LABELS]:
        prefix = key.removesuffix("label")
        column = f"{prefix}prediction"
        if column not in predicted.column_names or pa.types.is_nested(predicted[column].type):
            continue
        of = f" of {prefix[:-1]}" if prefix else ""
        rows = np.flatnonzero([label is not None and label == label for label in labels])  # NaN is missing too
        truth, chosen = np.asarray(labels)[rows], predicted[column].to_numpy()[rows]
        is_positive = truth == positives[prefix] if prefix in positives else np.zeros(len(rows), bool)
        if is_positive.any() and not is_positive.all():
            scores = predicted[f"{prefix}probability"].to_numpy()[rows]
            yield charts.roc(f"ROC{of}", scores, is_positive)
            yield charts.calibration(f"Calibration{of}", scores, is_positive)
        elif len(rows) and f"{prefix}probability" in predicted.column_names:
            truth = truth.astype(chosen.dtype) if truth.dtype.kind == "f" else truth  # NaN made them floats
            yield charts.confusion(f"Confusion matrix{of}", chosen.tolist(), truth.tolist())
        elif len(rows) and chosen.dtype.kind == "f":
            yield charts.agreement(f"Predictions{of}", chosen, truth)


def _trials(trials: Sequence[dict[str, Any]], metric: str) -> Section:
    header, scored = list(trials[0]), [trial for trial in trials if trial[metric] is not None and not trial["error"]]
    scores, has_ended = [trial[metric] for trial in scored], [trial["status"] == "finished" for trial in scored]
    varied = [key for key in header[3:-3] if len({str(trial[key]) for trial in scored}) > 1]
    figures = [
        charts.trials(key, [trial[key] for trial in scored], scores, has_ended, metric)
        for key in varied[:_MOST_SETTINGS]
    ]
    note = f"The first {len(figures)} of the {len(varied)} settings are drawn." if len(varied) > len(figures) else ""
    rows = ([briefly(trial[key]) for key in header] for trial in trials)
    return Section("Trials", note, figures, [header, *rows])
