"""A run's model in its engine: a new one, an earlier run's, or that of the run's own checkpoint."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from scarabs.core import checksums
from scarabs.core.errors import InputError
from scarabs.core.storage import Place
from scarabs.training.checkpoints import damage_in_state
from scarabs.training.engines.choice import choose_engine
from scarabs.training.engines.engine import Engine
from scarabs.training.model_folder import OPTIMIZER_FILE
from scarabs.training.plan import Channel, Plan
from scarabs.training.progress import Progress
from scarabs.training.tasks.abilities import Inherits
from scarabs.training.tasks.loading import load_task
from scarabs.training.tasks.task import Task
from scarabs.training.world import World


def build_engine(plan: Plan, task: Task, world: World, make_model: Callable[[], Any], is_new: bool = False) -> Engine:
    engine_class, train = choose_engine(plan.job, world), plan.job.train
    torch.default_generator.manual_seed(plan.job.seed)
    in_shards = engine_class.may_shard and task.model_source.loads_in_shards(plan.job, not is_new)
    with engine_class.sharded_loading(train, world) if in_shards else nullcontext():
        model = make_model().train()
    engine = engine_class(model, train, world)
    task.configure(engine.model, plan.job)
    return engine


def new_engine(plan: Plan, task: Task, world: World) -> Engine:
    return build_engine(plan, task, world, partial(task.new_model, plan.job), is_new=True)


def resumed_engine(plan: Plan, task: Task, world: World, progress: Progress) -> Engine:
    with plan.folder.checkpoint(progress.step).on_disk() as checkpoint:
        engine = build_engine(plan, task, world, partial(task.continue_model, plan.job, checkpoint))
        if not engine.load(checkpoint):
            raise InputError(f"The optimizer's state in {checkpoint} is of another job. Remove that checkpoint.")
    if progress.loss_scaler:
        engine.load_loss_scaler(progress.loss_scaler)
    return engine


def warm_started_engine(plan: Plan, task: Task, world: World, origin: Place, channel: Channel) -> Engine:
    """From an earlier run's model, and from its optimizer's state if that was kept."""
    torch.default_generator.manual_seed(plan.job.seed)
    if not isinstance(task.model_source, Inherits):
        raise InputError(f"{plan.job.model.name} is gone, and no checkpoint is whole. Restore either.")
    if (origin / OPTIMIZER_FILE).exists() and (damaged := damage_in_state(origin)):
        raise InputError(
            f"{damaged} is damaged. Restore it, or delete the {OPTIMIZER_FILE} there to start from the weights alone."
        )
    with origin.on_disk() as folder:
        if not origin.is_local:
            checksums.verify(Place.of(folder))
        model, carry = task.model_source.inherit_model(plan.job, load_task(origin), folder)
        engine = build_engine(plan, task, world, lambda: model)
        if (folder / OPTIMIZER_FILE).exists() and not engine.load(folder, carry):
            channel.send("warned", message=f"{origin} was trained with another optimizer, so this one starts afresh.")
    return engine
