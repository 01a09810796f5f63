"""A run's model in its engine: a new one, an earlier run's, or that of the run's own checkpoint."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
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
from scarabs.training.model_folder import OPTIMIZER_FILE, is_optimizer_file, is_rows_shard, optimizer_files
from scarabs.training.plan import Channel, Plan
from scarabs.training.progress import Progress
from scarabs.training.shared_checksums import SharedChecksums
from scarabs.training.tasks.abilities import Inherits, StartsFromRows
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
    def build() -> Any:
        model = task.new_model(plan.job)
        if isinstance(task.objective, StartsFromRows):
            task.objective.start_from_rows(model, plan.job, plan.prepared.splits["train"])
        return model

    return _build_engine(plan, task, world, build, is_new=True)


def engine_from(plan: Plan, task: Task, world: World, checkpoint: Place) -> Engine:
    """With the weights of one of the run's own checkpoints, and a new optimizer."""
    with checkpoint.on_disk(choose_engine(plan.job, world).needs_on_disk) as folder:

        def load() -> Any:
            model = task.continue_model(plan.job, folder)
            task.model_source.unfreeze_trained(model, plan.job, checkpoint)
            return with_rows_from(model, _holder_of_rows(checkpoint, Place.of(folder)))

        return _build_engine(plan, task, world, load)


def _holder_of_rows(folder: Place, copy: Place) -> Place:
    """The copy on this node's disk, unless the engine has left the table's files out of it."""
    left_out = (file.name for file in folder.children() if not (copy / file.name).exists())
    return folder if any(map(is_rows_shard, left_out)) else copy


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
    origins: RowOrigins | None = None
    with origin.on_disk(choose_engine(plan.job, world).needs_on_disk) as folder:
        _check_origin(origin, Place.of(folder), world)

        def inherit() -> Any:
            nonlocal origins
            model, origins = source.inherit_model(plan.job, load_task(origin), folder)
            return with_rows_from(model, _holder_of_rows(origin, Place.of(folder)), origins)

        engine = _build_engine(plan, task, world, inherit)
    if (files := optimizer_files(origin)) and not engine.load_optimizer(StoredTensors(files), origins):
        channel.send("noted", message=f"{origin} was trained with another optimizer, so this one starts afresh.")
    return engine


def _check_origin(origin: Place, copy: Place, world: World) -> None:
    """Each file is checked where it will be read. The driver has checked the model in a local folder."""
    shared = SharedChecksums(world)
    shared.read(origin, lambda name: is_optimizer_file(name) or not (copy / name).exists())
    shared.world.run_on_first(partial(_check_optimizer, origin, shared))

    def checksum_of(file: Place) -> str:
        downloaded = copy / file.path.removeprefix(f"{origin.path}/")
        return checksums.file_checksum(downloaded) if downloaded.exists() else shared.of(file)

    def check_model() -> None:
        if damaged := checksums.damaged_file(origin, checksum_of=checksum_of):
            raise checksums.refusal(damaged)

    if not origin.is_local:
        shared.world.run_on_each(check_model)


def _check_optimizer(origin: Place, shared: SharedChecksums) -> None:
    if (files := optimizer_files(origin)) and (damaged := damage_in_state(origin, shared.of)):
        names = OPTIMIZER_FILE if len(files) == 1 else "optimizer's files"
        raise InputError(
            f"{damaged} is damaged. Restore it, or delete the {names} there to start from the weights alone."
        )
