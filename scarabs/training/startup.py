"""A run's model in its engine: a new one, an earlier run's, or that of the run's own checkpoint."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scarabs.core import checksums
from scarabs.core.errors import InputError
from scarabs.core.storage import Place
from scarabs.models.growing import RowOrigins
from scarabs.models.tabular_loading import with_rows_from
from scarabs.models.tensor_files import StoredTensors
from scarabs.training.checkpoints import damage_in_state
from scarabs.training.engines.choice import choose_engine
from scarabs.training.engines.engine import Engine
from scarabs.training.engines.sharded_table import ShardedTableEngine
from scarabs.training.model_folder import OPTIMIZER_FILE, is_optimizer_file, is_rows_shard, optimizer_files
from scarabs.training.plan import Channel, Plan
from scarabs.training.progress import Progress
from scarabs.training.tasks.abilities import Inherits
from scarabs.training.tasks.loading import load_task
from scarabs.training.tasks.task import Task
from scarabs.training.world import World


def _build_engine(plan: Plan, task: Task, world: World, make_model: Callable[[], Any], is_new: bool = False) -> Engine:
    engine_class, train = choose_engine(plan.job, world), plan.job.train
    torch.default_generator.manual_seed(plan.job.seed)
    in_shards = engine_class.may_shard and task.model_source.loads_in_shards(plan.job, not is_new)
    with engine_class.sharded_loading(train, world) if in_shards else nullcontext():
        model = make_model().train()
    engine = engine_class(model, train, world)
    task.configure(engine.model, plan.job)
    return engine


def new_engine(plan: Plan, task: Task, world: World) -> Engine:
    return _build_engine(plan, task, world, partial(task.new_model, plan.job), is_new=True)


def engine_from(plan: Plan, task: Task, world: World, checkpoint: Place) -> Engine:
    """With the weights of one of the run's own checkpoints, and a new optimizer."""
    with _on_disk(checkpoint, plan, world) as folder:

        def load() -> Any:
            return with_rows_from(task.continue_model(plan.job, folder), checkpoint)

        return _build_engine(plan, task, world, load)


def _on_disk(folder: Place, plan: Plan, world: World) -> AbstractContextManager[Path]:
    """A sharded table's rows, and their optimizer's state, are read where they lie. No worker needs them all."""
    if choose_engine(plan.job, world) is not ShardedTableEngine:
        return folder.on_disk()
    return folder.on_disk(lambda name: not (is_optimizer_file(name) or is_rows_shard(name)))


def resumed_engine(plan: Plan, task: Task, world: World, progress: Progress) -> Engine:
    checkpoint = plan.folder.checkpoint(progress.step)
    engine = engine_from(plan, task, world, checkpoint)
    if not engine.load_optimizer(StoredTensors(optimizer_files(checkpoint))):
        raise InputError(f"The optimizer's state in {checkpoint} is of another job. Remove that checkpoint.")
    if progress.loss_scaler:
        engine.load_loss_scaler(progress.loss_scaler)
    return engine


def warm_started_engine(plan: Plan, task: Task, world: World, origin: Place, channel: Channel) -> Engine:
    """From an earlier run's model, and from its optimizer's state if that was kept."""
    source = task.model_source
    if not isinstance(source, Inherits):
        raise InputError(f"{plan.job.model.name} is gone, and no checkpoint is whole. Restore either.")
    world.for_saving().run_on_first(partial(_check_origin, origin))
    origins: RowOrigins | None = None
    with _on_disk(origin, plan, world) as folder:

        def inherit() -> Any:
            nonlocal origins
            model, origins = source.inherit_model(plan.job, load_task(origin), folder)
            return with_rows_from(model, origin, origins)

        engine = _build_engine(plan, task, world, inherit)
    if (files := optimizer_files(origin)) and not engine.load_optimizer(StoredTensors(files), origins):
        channel.send("warned", message=f"{origin} was trained with another optimizer, so this one starts afresh.")
    return engine


def _check_origin(origin: Place) -> None:
    if (files := optimizer_files(origin)) and (damaged := damage_in_state(origin)):
        names = OPTIMIZER_FILE if len(files) == 1 else "optimizer's files"
        raise InputError(
            f"{damaged} is damaged. Restore it, or delete the {names} there to start from the weights alone."
        )
    if not origin.is_local:  # the driver has checked a local one
        checksums.verify(origin)
