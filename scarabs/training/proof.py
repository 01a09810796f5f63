"""A run proves its model: the saved folder, opened as `scarabs.load` opens it, must score raw rows as the run did.

A model whose layers are split over the workers may fit on none of them, so it is loaded back into its engine.
"""

import numbers
import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from scarabs.core.errors import TrainingError
from scarabs.core.storage import Place
from scarabs.training.engines.choice import choose_engine
from scarabs.training.engines.engine import Engine
from scarabs.training.engines.freeing import free_engine, free_model
from scarabs.training.plan import Outcome, Plan
from scarabs.training.preparation.sample import Sample, examples_from
from scarabs.training.scoring import load_for_scoring
from scarabs.training.startup import engine_from
from scarabs.training.tasks.abilities import SearchesIndex
from scarabs.training.tasks.loading import load_task
from scarabs.training.tasks.objective import Objective
from scarabs.training.tasks.task import Task
from scarabs.training.world import World, on_device

Figures = dict[str, list[float]]  # for each of the task's outputs, one number for each example
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 5e-2
# Rounding can tip a near tie between two classes, spans or words, which then differ by any amount.
_ONE_TIPPED_IN = 8
_ROWS_TO_MEASURE_AN_INDEX = 1024


def scores_exactly(objective: Objective, engine: Engine) -> bool:
    """Whether the proof's rows can be scored in fp32. On a GPU, flash attention takes only half precision."""
    if engine.train.precision == "fp32":
        return True
    return engine.can_score_in_fp32 and (engine.world.device.type == "cpu" or not objective.scores_as_trained)


def own_figures(objective: Objective, model: Any, engine: Engine, examples: pa.Table) -> Figures:
    """Of the model in training. All workers call this together."""
    with nullcontext() if scores_exactly(objective, engine) else engine.as_in_training(model), engine.running_model():
        return _figures(objective, model, examples, engine.world.device)


def prove(plan: Plan, world: World, outcome: Outcome, checkpoint: Place, merged: Place | None) -> None:
    """Of a checkpoint whose files have been checked, or of its `merged` shards. All workers call this together."""
    if not (sample := plan.sample):
        return
    patient, engine_class, folder = world.for_saving(), choose_engine(plan.job, world), merged or checkpoint
    source = plan.prepared.task().model_source if engine_class.splits_layers(plan.job.train) else None
    if not (source and source.loads_in_shards(plan.job, continues=True)):
        device = torch.device("cpu") if outcome.is_sharded else world.device
        return patient.run_on_first(lambda: _prove_alone(plan, sample, folder, outcome, device))
    if not checkpoint.is_local:  # the merged files are then on the first worker's disk alone
        folder = checkpoint
    task = patient.run_on_each(lambda: _reopened_task(plan, folder))
    with engine_class.environment(world):
        engine = engine_from(plan, task, world, folder)
        found = own_figures(task.objective, engine.model.eval(), engine, examples_from(task.encoder, sample.raw))
        free_engine(engine)
    patient.run_on_first(lambda: _compare(task, found, outcome, folder))


def _prove_alone(plan: Plan, sample: Sample, folder: Place, outcome: Outcome, device: torch.device) -> None:
    """Outside the engine's environment, the model is loaded as any other program would load it.

    The recall of any index is measured too, and added to the outcome's report.
    """
    task = _reopened_task(plan, folder)
    model = load_for_scoring(task, folder, device)
    found = _figures(task.objective, model, examples_from(task.encoder, sample.raw), device)
    if isinstance(task.objective, SearchesIndex):
        valid = plan.prepared.splits.get("valid")
        rows = valid.sample(_ROWS_TO_MEASURE_AN_INDEX) if valid else sample.examples
        with torch.no_grad():
            if measured := task.objective.measure_index(model, on_device(task.objective.collate(rows), device)):
                outcome.report["index"] = measured
    free_model(model)
    _compare(task, found, outcome, folder)


def _reopened_task(plan: Plan, folder: Place) -> Task:
    task = load_task(folder).with_options({"trust_remote_code": plan.job.model.trust_remote_code})
    task.model_source.store_as_in_run(plan.job)
    return task.with_options({"skip_bad_rows": plan.job.data.skip_bad_rows})


def _compare(task: Task, found: Figures, outcome: Outcome, folder: Place) -> None:
    tolerance = _TOLERANCE if outcome.is_exact else _HALF_PRECISION_TOLERANCE
    floor = task.objective.rounding_scale
    for name, expected in outcome.sample.items():
        differing = _count_differing(np.array(expected), np.array(found.get(name, [])), tolerance, floor)
        if differing > len(expected) // _ONE_TIPPED_IN:
            raise TrainingError(
                f"The saved model is not the trained one: reopened from {folder}, it scores {differing} of "
                f"{len(expected)} raw rows differently, so it is not delivered. Something that the model or its "
                "preprocessing depends on is not saved, or is not the same in each call. In code of your own, keep all "
                "state in parameters or persistent buffers."
            )


def _count_differing(expected: np.ndarray, found: np.ndarray, tolerance: float, floor: float) -> int:
    if expected.shape != found.shape:
        return len(expected)
    return int(np.count_nonzero(~np.isclose(found, expected, rtol=tolerance, atol=tolerance * floor)))


def _figures(objective: Objective, model: Any, examples: pa.Table, device: torch.device) -> Figures:
    if not len(examples):
        return {}
    # A user's model may draw random numbers on purpose, and must then draw the same ones.
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.manual_seed(0)
        observed = objective.probe(model, on_device(objective.collate(examples), device))
    return {name: [_figure(value) for value in values] for name, values in observed.items()}


def _figure(value: Any) -> float:
    """One number that moves a little with any number in `value`, and far with any text. It tells nothing of a row."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        if value.dtype.kind not in "biuf":
            return _figure(value.tolist())
        flat = np.nan_to_num(value.astype(np.float64).ravel(), nan=0, posinf=0, neginf=0)
        return float(flat @ np.cos(np.arange(len(flat))) / max(len(flat), 1) ** 0.5)
    if isinstance(value, numbers.Real | np.bool_):
        return _figure(np.array([float(value)]))
    if isinstance(value, Mapping):
        return _figure(list(value.items()))
    if isinstance(value, set | frozenset):
        return _figure(sorted(map(_figure, value)))
    if isinstance(value, list | tuple | np.ndarray):
        return _figure(np.array([_figure(item) for item in value]))
    if isinstance(value, str | bytes):
        return zlib.crc32(value.encode(errors="replace") if isinstance(value, str) else value) / 2**22
    return _figure(vars(value)) if hasattr(value, "__dict__") else 0.0
