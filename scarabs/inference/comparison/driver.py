"""A comparison from its start: open every model, refuse what can be refused early, score, and judge."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from scarabs.core import plugins
from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job import Cluster
from scarabs.core.job_file import is_override
from scarabs.core.location import as_location
from scarabs.core.settings.base import parse
from scarabs.data.inputs import cut_into_pieces
from scarabs.data.source import Source
from scarabs.inference.comparison import fairness
from scarabs.inference.comparison.judging import Judge, Question
from scarabs.inference.comparison.result import Comparison
from scarabs.inference.comparison.scoring import Scores, observe_rows, scores_from
from scarabs.inference.comparison.slices import read_keys, slices_of, units_of
from scarabs.inference.foreign import find_any_model
from scarabs.inference.opening import ModelRequest
from scarabs.inference.predictor import Observing, Predictor
from scarabs.inference.reading import open_input
from scarabs.pretrained.causal.matching import MATCHES
from scarabs.training.tasks.checks import check_own_metrics
from scarabs.training.tasks.task import Task

Model = str | os.PathLike[str] | Predictor


def compare(
    models: Sequence[Model] | Mapping[str, Model],
    on: Any,
    *,
    by: str | None = None,
    unit: str | None = None,
    metric: str | None = None,
    gate: Literal["better", "as-good", "not-worse"] | None = None,
    tolerance: float = 0.0,
    confidence: float = 0.95,
    resamples: int | None = None,
    max_slices: int = 20,
    seed: int = 0,
    metrics: Sequence[str] = (),
    **options: Any,
) -> Comparison:
    """Score models on the same labelled rows, and give each one's difference from the first with its interval.

    `models` are folders or loaded models, in a list or by name. `on` and `options` are as for `evaluate`, and so is
    `metrics`. `by` is a column whose slices are compared too, and `unit` one whose rows are resampled together.
    With a `gate`, the result's `passed` says whether every model passes it on `metric`. It starts no Ray.
    """
    asked = {"by": by, "unit": unit, "metric": metric, "metrics": metrics, "gate": gate, "tolerance": tolerance}
    asked |= {"confidence": confidence, "resamples": resamples, "max_slices": max_slices, "seed": seed}
    question, opened = _checked(asked), dict[str, ModelRequest | Predictor]()
    for name, model in _named(models).items():
        is_loaded = isinstance(model, Predictor)
        opened[name] = model if is_loaded else ModelRequest(find_any_model(model), options, Cluster(workers=0), [])
    return _compare(opened, on, options, question, "")


def compare_files(arguments: Sequence[str], inputs: Sequence[str], asked: dict[str, Any]) -> Comparison:
    """`arguments` are the command's models and settings. Large inputs are scored on Ray, as by `evaluate`."""
    question, settings = _checked(asked), list(filter(is_override, arguments))
    models = _named([argument for argument in arguments if not is_override(argument)])
    requests = {name: ModelRequest.of(model, settings) for name, model in models.items()}
    for request in requests.values():
        question.metrics = request.options.pop("metrics", [])
    options = next(iter(requests.values())).options
    return _compare(requests, list(map(as_location, inputs)), options, question, "data")


def _checked(asked: dict[str, Any]) -> Question:
    question = parse(Question, asked)
    if question.tolerance and not question.gate:
        raise InputError("A tolerance is for a gate. Choose the gate better, as-good or not-worse, or remove it.")
    if question.tolerance and question.gate == "better" and question.by is None:
        raise InputError("The gate `better` has a tolerance only for slices. Remove it, or choose the gate as-good.")
    if question.max_slices != Question().max_slices and question.by is None:
        raise InputError("max_slices is for the slices of a column. Name one with `by`, or remove it.")
    return question


def _named(models: Any) -> dict[str, Any]:
    if isinstance(models, str | os.PathLike | Predictor) or len(models) < 2:
        raise InputError("Name at least two models, with the reference first. For one, use evaluate.")
    if isinstance(models, Mapping):
        return {str(name): model for name, model in models.items()}
    named: dict[str, Any] = {}
    for number, model in enumerate(models, 1):
        name = f"model {number}" if isinstance(model, Predictor) else as_location(os.fspath(model))[:]  # no secrets
        named[f"{name} ({number})" if name in named else name] = model
    return named


@contextmanager
def _blaming(model: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"For {model}: {error}") from None


@dataclass(frozen=True)
class _Entry:
    """A model, with the input as it reads it."""

    model: ModelRequest | Predictor
    task: Task
    sources: list[Source]
    metrics: Sequence[str]  # that the comparison asks for

    @staticmethod
    def of(
        model: ModelRequest | Predictor, rows: Any, options: Mapping[str, Any], question: Question, at: str
    ) -> "_Entry":
        task = model.task if isinstance(model, Predictor) else model.bare_task()
        task, sources = open_input(task, rows, dict(options), True, at)
        return _Entry(
            model, task, sources, [*question.metrics, *([question.metric] if question.metric in MATCHES else [])]
        )

    def scoring_task(self) -> Task:
        from scarabs.inference.foreign_tasks import task_for_rows

        return task_for_rows(self.task, self.sources, self.metrics)

    def score(self, name: str) -> Scores:
        from scarabs.inference.batch import InProcess, scorers_for

        work = Observing(observe_rows, self.sources, self.task.encoder.events, self.metrics)
        with (
            nullcontext(InProcess(self.model.with_task(self.task)))
            if isinstance(self.model, Predictor)
            else scorers_for(self.model, self.task, self.sources, with_reference=True) as scorers,
            scorers.score(work, cut_into_pieces(self.sources)) as parts,
        ):
            return scores_from(name, self.scoring_task(), parts)


def _compare(
    models: Mapping[str, ModelRequest | Predictor], rows: Any, options: Mapping[str, Any], question: Question, at: str
) -> Comparison:
    if question.metric in plugins.METRICS and question.metric not in question.metrics:
        question.metrics = [*question.metrics, question.metric]
    entries = {}
    for name, model in models.items():
        with _blaming(name):
            entries[name] = _Entry.of(model, rows, options, question, at)
    tasks, reference = {name: entry.scoring_task() for name, entry in entries.items()}, next(iter(entries.values()))
    fairness.check_alike(tasks)
    for task in tasks.values():
        check_own_metrics(task, question.metrics, "metrics")
    owners = fairness.row_column_owners(tasks, {name: entry.sources for name, entry in entries.items()})
    known = [name for task in tasks.values() for name in task.objective.metric_signs]
    _chosen_metric(question.metric, list(dict.fromkeys([*known, *question.metrics])), [])
    named_columns = {"by": question.by, "unit": question.unit}
    columns = {key: read_keys(reference.sources, name, f"`{key}`") for key, name in named_columns.items() if name}

    scores, notes = [], list[str]()
    for name, entry in entries.items():  # one model is in memory at a time
        with _blaming(name):
            scores.append(replace(entry, task=fairness.with_negatives_of(reference.task, entry.task)).score(name))
    if len({*(own.rows_read for own in scores), *map(len, columns.values())}) > 1:
        raise InputError("The models find different rows in the input, so these cannot be paired. Give files a header.")
    ids = fairness.common_rows(scores, notes)
    scores = fairness.with_row_columns([own.on(ids) for own in scores], owners, notes)
    signs = fairness.shared_metrics(scores, question.metrics, notes)
    metric = _chosen_metric(question.metric, list(signs), notes)
    judge = Judge(fairness.contenders(scores, question.metrics, notes), signs, question, len(ids))

    keys = {key: texts.take(ids) for key, texts in columns.items()}
    units = units_of(keys["unit"]) if question.unit else np.arange(len(ids))
    places = slices_of(keys["by"], question.max_slices, question.by, notes) if question.by else {}
    overall = judge.subset(ids, units)
    slices = judge.together({name: judge.subset(ids[own], units[own]) for name, own in places.items()})
    failures = judge.failures(metric, overall, slices) if question.gate else []
    return Comparison(
        models=list(models),
        metric=metric,
        confidence=question.confidence,
        seed=question.seed,
        overall=overall,
        by=question.by,
        slices=slices,
        unit=question.unit,
        gate=question.gate,
        tolerance=question.tolerance,
        passed=not failures if question.gate else None,
        failures=failures,
        notes=notes,
    )


def _chosen_metric(stated: str | None, known: Sequence[str], notes: Sequence[str]) -> str:
    if stated is not None and stated not in known:
        raise InputError(" ".join([f"metric cannot be {quoted(stated)}. Choose from {listed(known, 40)}.", *notes]))
    return stated or known[0]
