"""A worker's run from start to end: the same function in this process and under Ray Train."""

import os
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch

from scarabs.errors import InputError, TrainingError, disk_errors, not_shared
from scarabs.run_folder import FORMAT_VERSION, OPTIMIZER_FILE
from scarabs.signals import Interrupted
from scarabs.storage import Place
from scarabs.tasks.base import Task, load_task
from scarabs.training import hardware
from scarabs.training.checkpoints import Checkpoints, load_optimizer
from scarabs.training.engine import Engine
from scarabs.training.loop import Loop
from scarabs.training.plan import Channel, Plan
from scarabs.training.progress import Progress
from scarabs.training.recorder import Recorder, WritingRecorder
from scarabs.training.world import World


def run_worker(plan: Plan, world: World, threads: int, channel: Channel) -> None:
    with hardware.tuned(world.device, threads), disk_errors(plan.folder), hardware.memory_errors():
        plan = _with_precision(plan, world, channel)
        for folder, file in (plan.folder, plan.folder.record), (plan.prepared.folder, plan.prepared.preprocessing):
            if not file.exists():  # on a node that joined after the driver's own check
                raise not_shared(folder, f"The node {os.uname().nodename}")
        task = plan.prepared.task()
        checkpoints = Checkpoints(plan.folder, plan.prepared.preprocessing, plan.job.train.keep_checkpoints)
        progress = world.gather(_find_progress(plan, checkpoints, channel) if world.is_first else Progress())[0]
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


def _inherit(plan: Plan, origin: Place, task: Task, world: World, channel: Channel) -> Engine:
    with origin.on_disk() as folder:
        model, carry = task.inherit_model(plan.job, load_task(Place.of(folder)), folder)
        engine = Engine(model.train(), plan.job.train, world)
        if (folder / OPTIMIZER_FILE).exists() and not load_optimizer(engine, folder, carry):
            channel.send("warned", message=f"{origin} was trained with another optimizer, so this one starts afresh.")
    return engine


def _build_engine(plan: Plan, task: Task, world: World, progress: Progress, channel: Channel) -> Engine:
    torch.default_generator.manual_seed(plan.job.seed)
    if not progress.step and plan.origin:
        return _inherit(plan, plan.origin, task, world, channel)
    if not progress.step:
        return Engine(task.new_model(plan.job).train(), plan.job.train, world)
    with plan.folder.checkpoint(progress.step).on_disk() as checkpoint:
        engine = Engine(task.load_model(checkpoint).train(), plan.job.train, world)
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
    if "test" in plan.prepared.splits:
        with plan.folder.checkpoint(best_step).on_disk() as checkpoint:
            report["test"] = loop.score(loop.task.load_model(checkpoint).to(loop.world.device), "test")
    return report
