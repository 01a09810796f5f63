"""A worker's run from start to end: the same function in this process and under Ray Train."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from scarabs.errors import InputError, TrainingError, disk_errors, not_shared
from scarabs.language.zero import uses_deepspeed
from scarabs.run_folder import FORMAT_VERSION, OPTIMIZER_FILE
from scarabs.signals import Interrupted
from scarabs.storage import Place
from scarabs.tasks.base import Task
from scarabs.tasks.loading import load_task, task_class
from scarabs.training import hardware
from scarabs.training.card import write_card
from scarabs.training.checkpoints import Checkpoints, load_optimizer
from scarabs.training.engine import Engine
from scarabs.training.loop import Loop
from scarabs.training.plan import Channel, Plan
from scarabs.training.progress import Progress
from scarabs.training.recorder import Recorder, WritingRecorder
from scarabs.training.reference import with_reference
from scarabs.world import World


def run_worker(plan: Plan, world: World, threads: int, channel: Channel) -> None:
    with ExitStack() as stack:
        for context in (
            hardware.tuned(world.device, threads),
            disk_errors(plan.folder),
            hardware.memory_errors(task_class(plan.job.task).reads),
        ):
            stack.enter_context(context)
        plan = _with_precision(plan, world, channel)
        if _on_deepspeed(plan, world):
            from scarabs.training.deepspeed_engine import deepspeed_ready

            stack.enter_context(deepspeed_ready(world))
        for folder, file in (plan.folder, plan.folder.record), (plan.prepared.folder, plan.prepared.preprocessing):
            if not file.exists():  # on a node that joined after the driver's own check
                raise not_shared(folder, f"The node {os.uname().nodename}")
        task = plan.prepared.task()
        checkpoints = Checkpoints(plan.folder, plan.prepared.preprocessing, plan.job.train.keep_checkpoints)
        progress = world.gather(_find_progress(plan, checkpoints, channel) if world.is_first else Progress())[0]
        if task.needs_reference:
            plan = with_reference(plan, task, world, partial(_first_engine, plan, task, world), channel)
        engine, resumed_from = _build_engine(plan, task, world, progress, channel), progress.step
        if world.is_first:
            _take_over_folder(plan)
        recorder = WritingRecorder(plan, checkpoints, channel, progress.step) if world.is_first else Recorder()
        if world.is_first:
            hardware_used = {"workers": world.size, "device": world.device.type, "threads": threads}
            channel.send("started", plan=plan, step=progress.step, **hardware_used)
        loop = Loop(plan, task, engine, progress, recorder, channel)
        with closing(recorder):
            try:
                loop.run()
            except (Interrupted, TrainingError):
                if world.is_first and progress.best_step in plan.folder.checkpoint_steps():
                    with suppress(OSError):
                        checkpoints.export(progress.best_step)
                raise
        report = _report(loop, resumed_from)
        if world.is_first:
            checkpoints.export(report["best_step"])
            write_card(plan, report)
            plan.folder.result.write_json(report)


def _with_precision(plan: Plan, world: World, channel: Channel) -> Plan:
    precision = plan.job.train.precision
    if precision == "auto":
        choices = world.gather(hardware.best_precision(world.device))
        return replace(plan, job=plan.job.updated(train={"precision": "fp32" if "fp32" in choices else "bf16"}))
    if world.is_first and not hardware.is_native(precision, world.device):
        channel.send("warned", message=f"This processor has no {precision} instructions, so fp32 would be faster.")
    return plan


def _find_progress(plan: Plan, checkpoints: Checkpoints, channel: Channel) -> Progress:
    progress, warnings = checkpoints.find_newest() if plan.folder.run_id() == plan.run_id else (None, [])
    for message in warnings:
        channel.send("warned", message=message)
    return progress if progress and progress.step else Progress()


def _take_over_folder(plan: Plan) -> None:
    """Only now that the model stands is an earlier run given up for it."""
    if plan.folder.run_id() != plan.run_id:
        plan.folder.clear()
    plan.record()
    plan.folder.result.remove()


def _on_deepspeed(plan: Plan, world: World) -> bool:
    train, on_gpus = plan.job.train, world.device.type == "cuda" and world.size > 1
    is_default = plan.job.is_language and on_gpus and train.precision != "fp16" and find_spec("deepspeed") is not None
    return uses_deepspeed(train) or (train.engine == "auto" and is_default)


def _engine(plan: Plan, task: Task, world: World, build: Callable[[], Any], continues: bool = True) -> Engine:
    torch.default_generator.manual_seed(plan.job.seed)
    if _on_deepspeed(plan, world):
        from scarabs.training.deepspeed_engine import DeepSpeedEngine

        in_shards = task.loads_in_shards(plan.job, continues)
        engine: Engine = DeepSpeedEngine(lambda: build().train(), plan.job.train, world, in_shards)
    else:
        engine = Engine(build().train(), plan.job.train, world)
    task.meet(engine.model, plan.job)
    return engine


def _first_engine(plan: Plan, task: Task, world: World) -> Engine:
    return _engine(plan, task, world, partial(task.new_model, plan.job), continues=False)


def _inherit(plan: Plan, origin: Place, task: Task, world: World, channel: Channel) -> Engine:
    torch.default_generator.manual_seed(plan.job.seed)
    with origin.on_disk() as folder:
        model, carry = task.inherit_model(plan.job, load_task(Place.of(folder)), folder)
        engine = _engine(plan, task, world, lambda: model)
        if (folder / OPTIMIZER_FILE).exists() and not load_optimizer(engine, folder, carry):
            channel.send("warned", message=f"{origin} was trained with another optimizer, so this one starts afresh.")
    return engine


def _build_engine(plan: Plan, task: Task, world: World, progress: Progress, channel: Channel) -> Engine:
    if not progress.step:
        return _inherit(plan, plan.origin, task, world, channel) if plan.origin else _first_engine(plan, task, world)
    with plan.folder.checkpoint(progress.step).on_disk() as checkpoint:
        engine = _engine(plan, task, world, partial(task.continue_model, plan.job, checkpoint))
        if not load_optimizer(engine, checkpoint):
            raise InputError(f"The optimizer's state in {checkpoint} is of another job. Remove that checkpoint.")
    if progress.loss_scaler:
        engine.scaler.load_state_dict(progress.loss_scaler)
    return engine


def _report(loop: Loop, resumed_from: int) -> dict[str, Any]:
    progress, plan = loop.progress, loop.plan
    best_step = progress.step if progress.best_step is None else progress.best_step
    report = {
        "format_version": FORMAT_VERSION,
        "steps": progress.step,
        "best_step": best_step,
        "stopped_early": progress.stopped_early,
        "resumed_from_step": resumed_from,
        "train_seconds": progress.train_seconds,
        "examples_per_second": progress.examples / progress.train_seconds if progress.step else 0.0,
        **({"valid": progress.best_metrics} if progress.best_metrics else {}),
    }
    if progress.tokens:
        report["tokens_per_second"] = progress.tokens / progress.train_seconds
    if plan.prepared.findings.skipped_rows:
        report["skipped_rows"] = plan.prepared.findings.skipped_rows
    if "test" in plan.prepared.splits and plan.scores_test:
        report["test"] = loop.score(_best_model(loop, best_step).eval(), "test")
    loop.engine.close()
    return report


def _best_model(loop: Loop, step: int) -> Any:
    plan, task = loop.plan, loop.task
    if step == loop.progress.step:
        return loop.engine.model
    loop.engine.close()
    with plan.folder.checkpoint(step).on_disk() as checkpoint:
        load = partial(task.continue_model, plan.job, checkpoint)
        if loop.engine.in_lockstep:  # it may not fit one worker
            loop.engine = _engine(plan, task, loop.world, load)
            return loop.engine.model
        task.meet(model := load().to(loop.world.device), None)
    return model
