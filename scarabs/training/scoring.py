"""Running a model without gradients. Validation, `evaluate` and `predict` all come through here."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedModel

from scarabs.core import checksums, plugins
from scarabs.core.storage import Place
from scarabs.data.loader import evaluation_batches
from scarabs.models.loading import raise_if_machines_fault
from scarabs.training.engines.engine import Engine
from scarabs.training.plan import Plan
from scarabs.training.tasks.objective import Objective
from scarabs.training.tasks.task import Task
from scarabs.training.world import on_device

Observed = dict[str, np.ndarray]


def load_for_scoring(task: Task, folder: Place, device: torch.device) -> Any:
    """`folder` is one that `find_model` gave."""
    with folder.on_disk(lambda name: not name.startswith("optimizer")) as local:
        if not folder.is_local:
            checksums.verify_download(folder, Place.of(local))
        try:
            model = task.model_source.load_model(local).to(device).eval()
        except (MemoryError, RuntimeError) as error:
            raise_if_machines_fault(error, folder)
            raise
    task.configure(model, None)
    return model


def observe(objective: Objective, model: PreTrainedModel, batches: Iterable[pa.Table]) -> list[Observed]:
    device = next(model.parameters()).device
    with torch.no_grad():
        return [objective.observe(model, on_device(objective.collate(batch), device)) for batch in batches]


def observe_split(
    objective: Objective,
    look: Callable[[Any, dict[str, torch.Tensor]], Observed],
    model: Any,
    engine: Engine,
    plan: Plan,
    split: str,
    for_all: bool = False,
) -> Observed:
    """Every row of a run's split, in order. The workers share them, and the first gets the results.

    The others get none, unless `for_all`.
    """
    rows, world, train = plan.prepared.splits[split], engine.world, engine.train
    size, parts = train.micro_batch_size or max(plan.order.batch_size, objective.scoring_batch_size), []
    batches = evaluation_batches(rows, size, world.rank, world.size, plan.window_rows)
    if objective.scores_as_trained:
        batches = (part for examples in batches for part in objective.passes(examples, train.micro_batch_size))
    with engine.as_in_training(model) if objective.scores_as_trained else torch.no_grad():
        for examples in chain(batches, repeat(None)):
            has_rows = examples is not None
            # In lockstep, a worker that has run out of rows scores a dummy for as long as any other has some.
            if not (world.is_true_anywhere(has_rows) if engine.in_lockstep else has_rows):
                break
            table = rows.take(np.zeros(1, int)) if examples is None else examples.table
            with engine.running_model():
                observed = look(model, on_device(objective.collate(table), world.device))
            if has_rows:
                parts.append(dict(observed))
    gather = world.gather if for_all else world.gather_on_first
    parts = [part for own in gather(parts) for part in own]
    return moved_together(parts) if parts else {}


def metrics_of(objective: Objective, observed: Observed, own: Sequence[str]) -> dict[str, float | None]:
    """The objective's metrics, and those of the user's that `own` names."""
    if not (registered := plugins.metrics_among(own)):
        return objective.metrics(observed)
    table, columns = objective.predictions(observed), objective.truths(observed)
    for name, column in zip(table.column_names, table.columns, strict=True):
        columns[name] = column.to_pylist() if pa.types.is_nested(column.type) else column.to_numpy()
    return objective.metrics(observed) | {name: metric.of(columns) for name, metric in registered.items()}


def joined(parts: Sequence[Observed]) -> Observed:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def moved_together(parts: Sequence[Observed]) -> Observed:
    """As `joined`, but it empties the parts as it goes, so that not all rows are held twice."""
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
