"""The driver's side of training under Ray Train's `TorchTrainer`."""

import logging
import os
import pickle
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import ray
import ray.train

from scarabs.cluster import workarounds
from scarabs.cluster.joining import is_on_loopback
from scarabs.cluster.mailbox import POLL_SECONDS, mailbox_here
from scarabs.cluster.own_code import bundle
from scarabs.cluster.ray_log import RayLog
from scarabs.cluster.ray_worker import train_on_worker
from scarabs.cluster.resources import Workers
from scarabs.cluster.waiting import PATIENCE_SECONDS, PATIENCE_VARIABLE, wait_for_room
from scarabs.core.errors import RecoverableError
from scarabs.core.machine import importing
from scarabs.core.signals import Interrupted
from scarabs.core.storage import partial_name
from scarabs.training.plan import Channel, Plan

# How long the other workers get to notice that one has met an error.
_GRACE_SECONDS = 20
_TEARDOWN_SECONDS = 60
_RESIZE_SECONDS = 20  # as often as Ray Train learns of new nodes
_TIMING = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5", PATIENCE_VARIABLE: str(PATIENCE_SECONDS)}


class _NoRoom(Exception):
    """The workers found no place in time."""


class _WorkersLost(Exception):
    """While starting or while training."""


def fit_on_ray_train(plan: Plan, workers: Workers, channel: Channel, log: RayLog) -> None:
    """Restarted workers continue from the newest checkpoint.

    Ray Train could restart them, but only at the same size, and it would wait for ever for room.
    """
    cluster, restarts, note = plan.job.cluster, 0, partial(_note, channel)
    while True:
        workers = wait_for_room(cluster, workers, note, channel.stop_requested)
        try:
            return _fit(plan, workers, channel, log)
        except _NoRoom:  # another job was quicker, or a node has gone since
            pass
        except _WorkersLost as cause:
            if restarts == cluster.max_restarts:
                raise RecoverableError(
                    f"The workers were lost: {cause} See {log.place}, and run the same command to continue."
                ) from None
            restarts += 1
            note(f"A worker was lost, and {log.place} has the cause. Restart {restarts} of {cluster.max_restarts}.")
        if channel.stop_requested():
            raise Interrupted


def _note(channel: Channel, message: str) -> None:
    channel.send("noted", message=message)


def _fit(plan: Plan, workers: Workers, channel: Channel, log: RayLog) -> None:
    mailbox = mailbox_here()
    # Ray Train would silently continue a run of the same name. Checkpoints are ours, so each start gets a new one.
    scratch = plan.folder.place / partial_name("ray")
    scaling = ray.train.ScalingConfig(
        num_workers=(workers.count, workers.most) if workers.most else workers.count,
        use_gpu=workers.use_gpu,
        resources_per_worker=workers.resources,
        elastic_resize_monitor_interval_s=_RESIZE_SECONDS,
    )
    failures = ray.train.FailureConfig(max_failures=0, controller_failure_limit=0)
    run = ray.train.RunConfig(
        name=scratch.name, storage_path=scratch.parent.path, storage_filesystem=scratch.system, failure_config=failures
    )
    # The plan is pickled here, so that the controller between us and the workers need not import what it holds.
    config = {"plan": pickle.dumps(plan), "code": bundle(plan.job), "workers": workers, "mailbox": mailbox}
    try:
        with log.capturing(), patch.dict(os.environ, _TIMING | os.environ):
            trainer = _trainer(train_loop_config=config, scaling_config=scaling, run_config=run)
            _relay(_in_background(trainer.fit), mailbox, channel)
    finally:
        ray.kill(mailbox)
        log.flush()
        with suppress(OSError):
            scratch.remove()


def _trainer(**options: Any) -> Any:
    """Where Ray is on loopback, the workers meet through a file instead of an open port."""
    with importing():
        from ray.train.torch import TorchTrainer

        from scarabs.cluster.rendezvous import FileRendezvous
        from scarabs.cluster.tcp_rendezvous import TcpRendezvous

    trainer = workarounds.lean_trainer() if workarounds.is_embedded() else TorchTrainer
    return trainer(train_on_worker, torch_config=FileRendezvous() if is_on_loopback() else TcpRendezvous(), **options)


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


def _relay(fit: Future[Any], mailbox: Any, channel: Channel) -> None:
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
        wait([fit], _TEARDOWN_SECONDS)
    if ending:
        raise pickle.loads(ending)
    if error := fit.exception():
        logging.getLogger("ray").error("Training failed", exc_info=error)
        failure = getattr(error, "controller_failure", None)
        if type(failure).__name__ == "WorkerGroupStartupTimeoutError":
            raise _NoRoom
        raise _WorkersLost([line.strip() for line in str(error).splitlines() if line.strip()][-1])
