"""`report.html`, for a run and for a sweep."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch

from scarabs.commands.reporting import charts
from scarabs.commands.reporting.diagnosis import Sample, samples, samples_note
from scarabs.commands.reporting.importance import importances
from scarabs.commands.reporting.page import Html, bar, page, section, table, tag
from scarabs.core.console import console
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
from scarabs.training.run_folder import RunFolder
from scarabs.training.tasks.abilities import Classifies
from scarabs.training.tasks.loading import load_task
from scarabs.training.tasks.task import Task

# The driver may be a small machine beside large workers.
LARGEST_MODEL_BYTES = 2 << 30
_MOST_LABELS, _MOST_SETTINGS = 6, 12


def run_page(plan: Plan, sources: Mapping[str, Sequence[Source]], trials: Sequence[dict[str, Any]] = ()) -> bytes:
    """With `trials`, the run is the winner of a sweep."""
    report, job = plan.folder.result.read_json(), plan.job
    unit = "tokens" if "tokens_per_second" in report else "examples"
    summary = (
        f"{len(plan.prepared.splits['train']):,} training examples. {report['steps']:,} steps in "
        f"{report['train_seconds']:,.1f} s, at {report[f'{unit}_per_second']:,.0f} {unit} a second. "
    )
    if refit := report.get("refit"):
        summary += (
            f"The validation scores and the figures are those of step {report['best_step']:,}. The delivered model "
            f"also learnt the latest rows: it was trained again on all {refit['rows']:,}."
        )
    else:
        summary += f"The model is from step {report['best_step']:,}."
    header, *metrics = metrics_table(report)
    turned = list(zip(header, *metrics, strict=True))
    return page(
        f"{job.task}: {f'a search of {len(trials)} trials' if trials else model_of(plan)}",
        *([_trials(trials, str(job.train.metric)), tag("h2", f"The winner: {model_of(plan)}")] if trials else []),
        tag("p", summary),
        *[table(turned[0], turned[1:]) if len(metrics) <= 10 else table(header, metrics)] * bool(metrics),
        *(tag("p", remark, kind="warning") for remark in report.get("remarks", ())),
        *_account(report),
        *(tag("p", f"Warning: {message}", kind="warning") for message in plan.prepared.findings.warnings),
        *_curves(plan, report["best_step"], unit),
        *_diagnosis(plan, report, sources),
        tag("details", tag("summary", "The job"), tag("pre", plan.folder.job.read_bytes().decode())),
    )


def _account(report: dict[str, Any]) -> Iterator[Html]:
    if rows := report.get("rows"):
        yield tag("p", "Rows: ", ", ".join(f"{count:,} {use.replace('_', ' ')}" for use, count in rows.items()), ".")
    if columns := report.get("columns"):
        used, unused = columns["used"], columns["not_used"]
        named = f": {listed(unused, len(unused))}" if unused else ""
        yield tag("p", f"Columns: {len(used):,} used, {len(unused):,} not used{named}.")


def _row(figures: Sequence[Html]) -> Html:
    return tag("div", *figures, kind="row")


def _curves(plan: Plan, best_step: int, unit: str) -> Iterator[Html]:
    points: dict[str, list[tuple[int, float]]] = {}
    for text in plan.folder.metrics.read_bytes().splitlines():
        with suppress(ValueError):
            for key, value in (line := json.loads(text)).items():
                points.setdefault(key, []).extend([] if value is None else [(line["step"], value)])

    def lines(**keys: str) -> dict[str, list[tuple[int, float]]]:
        return {name: points[key] for name, key in keys.items() if points.get(key)}

    metric, valid_loss = plan.job.train.metric, "valid_loss" if "valid_loss" in points else "valid_log_loss"
    wanted = [
        ("Loss", lines(train="loss", valid=valid_loss), None),
        (f"Validation {metric}", lines(valid=f"valid_{metric}"), best_step),
        (f"{unit.title()} a second", lines(train=f"{unit}_per_second"), None),
    ]
    if figures := [charts.curves(title, found, mark) for title, found, mark in wanted if found]:
        yield section("Training", _row(figures))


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


def _diagnosis(plan: Plan, report: dict[str, Any], sources: Mapping[str, Sequence[Source]]) -> Iterator[Html]:
    (header, *columns), splits = plan.prepared.findings.table, plan.prepared.splits
    folder, split = _validated_model(plan, report), next((name for name in ("valid", "test") if name in splits), None)
    if not (folder / PREPROCESSING_FILE).exists():
        yield section(
            "Data", table(header, columns), tag("p", "The validated checkpoint is gone, so it was not tried.")
        )
        return
    task = load_task(folder)
    if _model_bytes(task, plan) > LARGEST_MODEL_BYTES:
        yield section("Data", table(header, columns), tag("p", "The model is too large to try for this report."))
        return
    task = task.with_options({"trust_remote_code": plan.job.model.trust_remote_code})
    with torch.random.fork_rng([]), patch.object(console, "quiet", True):
        predictor, note = Predictor(folder, task), ""
        if not isinstance(task.objective, Classifies):
            given = next(name for name in ("valid", "test", "train") if name in sources)
            first, *rows = samples(task, predictor, sources[given][0])
            yield section("Samples", tag("p", samples_note(task, given)), table(first, rows))
        elif split:
            sample = Sample.of(task, predictor.model, splits[split])
            about = f"On {len(sample.rows):,} of the {len(splits[split]):,} {split} rows."
            if (labels := len(task.objective.truths(sample.observed))) > _MOST_LABELS:
                about += f" For the first {_MOST_LABELS} of the {labels} labels."
            if figures := list(_quality(task, sample)):
                yield section("Predictions", tag("p", about), _row(figures))
            if isinstance(task.objective, TabularObjective):
                metric = str(plan.job.train.metric)
                metric = metric if metric in task.objective.metric_signs else next(iter(task.objective.metric_signs))
                found = importances(task.objective, predictor.model, sample, metric)
                if found.worth:
                    header, columns = [*header, "Importance"], _ranked(columns, found.worth)
                note = found.note
    yield section("Features" if task.encoder.reads == "tables" else "Data", tag("p", note), table(header, columns))


def _ranked(columns: list[list[str]], worth: dict[str, float]) -> list[list[str]]:
    """The most important first. `worth` lists equals in their order."""
    most, order = max(*worth.values(), 1e-9), sorted(worth, key=lambda name: -worth[name])
    places = {name: place for place, name in enumerate(order)}
    return [
        [*row, bar(worth[row[0]] / most, f"{worth[row[0]]:.4f}") if row[0] in worth else ""]
        for row in sorted(columns, key=lambda row: places.get(row[0], len(places)))
    ]


def _quality(task: Task, sample: Sample) -> Iterator[Html]:
    assert isinstance(task.objective, Classifies)
    predicted, positives = task.objective.predictions(sample.observed), task.objective.positives()
    for key, labels in list(task.objective.truths(sample.observed).items())[:_MOST_LABELS]:
        prefix = key.removesuffix("label")
        if f"{prefix}prediction" not in predicted.column_names or pa.types.is_nested(
            predicted[f"{prefix}prediction"].type
        ):
            continue
        of, rows = f" of {prefix[:-1]}" * bool(prefix), np.flatnonzero([x is not None and x == x for x in labels])
        truth, chosen = np.asarray(labels)[rows], predicted[f"{prefix}prediction"].to_numpy()[rows]
        if prefix in positives and 0 < (is_positive := truth == positives[prefix]).sum() < len(rows):
            scores = predicted[f"{prefix}probability"].to_numpy()[rows]
            yield charts.roc(f"ROC{of}", scores, is_positive)
            yield charts.calibration(f"Calibration{of}", scores, is_positive)
        elif len(rows) and f"{prefix}probability" in predicted.column_names:
            truth = truth.astype(chosen.dtype) if truth.dtype.kind == "f" else truth  # gaps made floats of them
            yield charts.confusion(f"Confusion matrix{of}", chosen.tolist(), truth.tolist())
        elif len(rows) and chosen.dtype.kind == "f":
            yield charts.agreement(f"Predictions{of}", chosen, truth)


def _trials(trials: Sequence[dict[str, Any]], metric: str) -> Html:
    header, scored = list(trials[0]), [trial for trial in trials if trial[metric] is not None and not trial["error"]]
    scores, has_ended = [trial[metric] for trial in scored], [trial["status"] == "finished" for trial in scored]
    varied = [key for key in header[3:-3] if len({str(trial[key]) for trial in scored}) > 1]
    figures = [
        charts.trials(key, [trial[key] for trial in scored], scores, has_ended, metric)
        for key in varied[:_MOST_SETTINGS]
    ]
    note = f"The first {len(figures)} of the {len(varied)} settings are drawn." if len(varied) > len(figures) else ""
    rows = ([briefly(trial[key]) for key in header] for trial in trials)
    return section("Trials", _row(figures), tag("p", note), table(header, rows))
