"""The driver's side of training under Ray Train's `TorchTrainer`."""

import logging
import os
import pickle
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import ray
import ray.train
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from scarabs.cluster.mailbox import POLL_SECONDS, Mailbox
from scarabs.cluster.own_code import bundle
from scarabs.cluster.ray_log import RayLog
from scarabs.cluster.ray_worker import train_on_worker
from scarabs.cluster.resources import Workers, fit_to_what_is_free
from scarabs.cluster.workarounds import torch_trainer
from scarabs.core.errors import RecoverableError, counted
from scarabs.core.signals import Interrupted
from scarabs.core.storage import partial_name
from scarabs.training.plan import Channel, Plan

# How long the other workers get to notice that one has met an error.
_GRACE_SECONDS = 20
_TIMING = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5", "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "30"}


class _NoRoom(Exception):
    """The workers found no place in time."""


def fit_on_ray_train(plan: Plan, workers: Workers, channel: Channel, log: RayLog) -> None:
    while True:
        try:
            return _fit(plan, workers, channel, log)
        except _NoRoom:
            if channel.stop_requested():
                raise Interrupted from None
            before, workers = workers, fit_to_what_is_free(plan.job.cluster, workers)
            size = f"{counted(workers.count, 'worker')} with cpus_per_worker={workers.cpus:g}"
            message = f"Still waiting for room for {size}." if workers == before else f"Continuing with {size}."
            channel.send("noted", message=message)


def _fit(plan: Plan, workers: Workers, channel: Channel, log: RayLog) -> None:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox = Mailbox.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
    # Ray Train would silently continue a run of the same name. Checkpoints are ours, so each start gets a new one.
    scratch = plan.folder.place / partial_name("ray")
    scaling = ray.train.ScalingConfig(
        num_workers=(workers.count, workers.most) if workers.most else workers.count,
        use_gpu=workers.use_gpu,
        resources_per_worker={"CPU": workers.cpus, **({"GPU": 1} if workers.use_gpu else {})},
    )
    # Restarted workers continue from the newest checkpoint. Ray would wait for ever for room; we would rather adapt.
    failures = ray.train.FailureConfig(max_failures=plan.job.cluster.max_restarts, controller_failure_limit=0)
    run = ray.train.RunConfig(
        name=scratch.name, storage_path=scratch.parent.path, storage_filesystem=scratch.system, failure_config=failures
    )
    # The plan is pickled here, so that the controller between us and the workers need not import what it holds.
    config = {"plan": pickle.dumps(plan), "code": bundle(plan.job), "workers": workers, "mailbox": mailbox}
    try:
        with log.capturing(), patch.dict(os.environ, _TIMING | os.environ):
            trainer = torch_trainer(
                train_on_worker, train_loop_config=config, scaling_config=scaling, run_config=run, mailbox=mailbox
            )
            _relay(_in_background(trainer.fit), mailbox, channel, log)
    finally:
        ray.kill(mailbox)
        log.flush()
        with suppress(OSError):
            scratch.remove()


def _in_background(function: Any) -> Future[Any]:
    """Off the main thread, Ray Train leaves Ctrl-C to us."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _relay(fit: Future[Any], mailbox: Any, channel: Channel, log: RayLog) -> None:
    deadline, is_over = float("inf"), False
    while not is_over:
        wait([fit], POLL_SECONDS)
        is_over = fit.done() or time.monotonic() > deadline
        events, ending = ray.get(mailbox.collect.remote(channel.stop_requested()))
        for event, details in events:
            channel.send(event, **pickle.loads(details))
        if ending:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    if not fit.done():  # a worker still waits for the one that failed
        ray.get(mailbox.abort.remote())
    if ending:
        raise pickle.loads(ending)
    if error := fit.exception():
        logging.getLogger("ray").error("Training failed", exc_info=error)
        failure = getattr(error, "controller_failure", None)
        if type(failure).__name__ == "WorkerGroupStartupTimeoutError":
            raise _NoRoom
        cause = [line.strip() for line in str(error).splitlines() if line.strip()][-1]
        raise RecoverableError(f"The workers were lost: {cause} See {log.place}, and run the same command to continue.")
