"""The one training loop. Every worker runs all of it; only the first writes."""

import math
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scarabs import plugins
from scarabs.data.loader import Examples, shares_of_whole_batches, training_batches
from scarabs.errors import TrainingError
from scarabs.hashing import seeded
from scarabs.job import Interval
from scarabs.signals import Interrupted
from scarabs.tasks.base import Task
from scarabs.training.callbacks import Callbacks
from scarabs.training.engine import Engine
from scarabs.training.plan import Channel, Plan
from scarabs.training.progress import Progress
from scarabs.training.recorder import Recorder
from scarabs.training.schedules import learning_rate
from scarabs.training.scoring import metrics_of, observe_split
from scarabs.world import on_device

# Reading a loss makes the host wait for its device and for the other workers, so several are read at once.
LOSSES_READ_TOGETHER = 10
# An elastic run restarts from its newest checkpoint whenever workers come or go, and gets no notice of it.
ELASTIC_SAVE_SECONDS = 300


class Loop:
    def __init__(
        self, plan: Plan, task: Task, engine: Engine, progress: Progress, recorder: Recorder, channel: Channel
    ) -> None:
        self.plan, self.task, self.engine, self.progress = plan, task, engine, progress
        self.recorder, self.channel = recorder, channel
        self.train, self.order, self.total_steps, self.world = (
            plan.job.train,
            plan.order,
            plan.total_steps,
            engine.world,
        )
        self.collate = task.training_collator(plan.job)
        self.callbacks = Callbacks(self.train.callbacks, engine, progress, str(plan.folder))
        self._unread: list[tuple[Tensor, int]] = []  # each step's share of the mean loss, and the batch's terms
        self._logged = progress.examples, progress.tokens, progress.train_seconds
        self._saved_at = time.monotonic()

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.total_steps or self.progress.stopped_early

    def run(self) -> None:
        progress, train, world = self.progress, self.train, self.world
        task, wanted = (
            self.task,
            (self.plan.prepared.splits["train"], self.order, progress.step, world.rank, world.size),
        )
        if task.groups_by_length or task.needs_whole_batch(self.plan.job):
            batches = shares_of_whole_batches(*wanted, task.lengths if task.groups_by_length else None)
        else:
            batches = training_batches(*wanted)
        self.callbacks.call("on_start")
        with closing(batches):
            is_unscored = "valid" in self.plan.prepared.splits and progress.evaluated_step != progress.step
            if self.finished and (is_unscored or not progress.step):
                self.validate(is_regular=False)  # no step is left, as when the run's length was lowered
                self.save()
            while not self.finished:
                started = time.perf_counter()
                rate = learning_rate(train, progress.step, self.total_steps, progress.plateau_cuts)
                gradient_norm, must_stop = self.step(next(batches), rate)
                self.callbacks.call("on_step")
                logs, validates, saves = map(self.is_due, (train.log_every, train.eval_every, train.save_every))
                is_last, saves = self.finished, saves or self.is_save_overdue()
                if logs or validates or saves or is_last or must_stop or len(self._unread) == LOSSES_READ_TOGETHER:
                    self.read_losses()
                progress.train_seconds += time.perf_counter() - started

                if validates or is_last:
                    self.validate(is_regular=validates)
                if logs or self.finished:
                    self.log(rate, gradient_norm)
                if saves or must_stop or self.finished or progress.best_step == progress.step:
                    self.save()
                self.recorder.stepped(progress)
                if must_stop and not self.finished:
                    raise Interrupted(saved_step=progress.step)

    def is_due(self, interval: Interval) -> bool:
        return self.progress.step % (self.order.steps_per_epoch if interval == "epoch" else interval) == 0

    def is_save_overdue(self) -> bool:
        if not isinstance(self.plan.job.cluster.workers, tuple):
            return False
        return self.world.add_counts([time.monotonic() - self._saved_at > ELASTIC_SAVE_SECONDS])[0] > 0

    def step(self, examples: Examples, rate: float) -> tuple[Tensor, bool]:
        """One update from this worker's share of a batch. Also returns whether any worker was asked to stop."""
        progress, world = self.progress, self.world
        parts = self.task.passes(examples, self.train.micro_batch_size)
        own = [0, 0] if examples.stand_in else [self.task.loss_terms(examples), self.task.token_count(examples)]
        passes = [len(parts) * (rank == world.rank) for rank in range(world.size)] if self.engine.in_lockstep else []
        terms, tokens, stop_requests, *passes = world.add_counts([*own, self.channel.stop_requested(), *passes])
        parts += [replace(examples.slice(0, 1), stand_in=True)] * (max(passes, default=0) - len(parts))
        self._seed_step()
        loss = torch.zeros((), device=world.device)
        for number, part in enumerate(parts, 1):
            batch = on_device(self.collate(part, progress.step // self.order.steps_per_epoch), world.device)
            weight = 0.0 if part.stand_in else 1 / max(terms, 1)
            loss += self.engine.backward(partial(self._weighted_loss, batch, weight), is_last=number == len(parts))
        gradient_norm = self.engine.step(rate)
        progress.tokens += tokens
        self._unread.append((loss, terms))
        progress.examples += self.order.size_of(progress.step)
        progress.step += 1
        return gradient_norm, stop_requests > 0

    def _weighted_loss(self, batch: dict[str, Tensor], weight: float, model: nn.Module) -> Tensor:
        return self.task.loss(model, batch) * weight

    def _seed_step(self) -> None:
        # Workers that each compute the whole batch must drop the same units of it.
        rank = 0 if self.task.needs_whole_batch(self.plan.job) else self.world.rank
        seed = int(seeded(np.array([self.progress.step]), self.plan.job.seed, rank)[0])
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def read_losses(self) -> None:
        progress, (unread, self._unread) = self.progress, (self._unread, [])
        losses = self.world.add(torch.stack([loss for loss, _ in unread])).tolist()
        for step, loss, (_, terms) in zip(
            range(progress.step - len(unread) + 1, progress.step + 1), losses, unread, strict=True
        ):
            if not math.isfinite(loss):
                raise self._diverged(f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}")
            progress.loss_sum += loss * terms
            progress.loss_terms += terms

    def _diverged(self, what: str) -> TrainingError:
        return TrainingError(
            f"{what}, so the run stopped. Lower train.learning_rate (now {self.train.learning_rate:g}) or "
            "train.max_grad_norm, or set train.precision=fp32."
        )

    def log(self, rate: float, gradient_norm: Tensor) -> None:
        progress, (examples, tokens, seconds) = self.progress, self._logged
        line: dict[str, Any] = {
            "loss": progress.loss_sum / max(progress.loss_terms, 1),
            "learning_rate": rate,
            "grad_norm": float(gradient_norm),
            "examples_per_second": (progress.examples - examples) / (progress.train_seconds - seconds),
            **self.task.training_metrics(),
        }
        if progress.tokens:
            line["tokens_per_second"] = (progress.tokens - tokens) / (progress.train_seconds - seconds)
        progress.loss_sum, progress.loss_terms = 0.0, 0
        self._logged = progress.examples, progress.tokens, progress.train_seconds
        self.recorder.log(progress, line)
        self.callbacks.call("on_log", line)

    def validate(self, is_regular: bool) -> None:
        if "valid" not in self.plan.prepared.splits:
            return
        metrics = self.score(self.engine.model.eval(), "valid")
        self.engine.model.train()
        # A metric that the set leaves undefined, as AUC with one class, gives way to the next.
        signs = {**self.task.metric_signs, **{name: plugins.METRICS[name].sign for name in self.train.metrics}}
        name = next(name for name in (self.train.metric, *signs) if name and metrics[name] is not None)
        self.progress.note_evaluation(metrics, metrics[name] * signs[name], is_regular, self.train)
        self.recorder.validated(self.progress, metrics)
        self.callbacks.call("on_validation", metrics)

    def score(self, model: nn.Module, split: str) -> dict[str, Any]:
        observed = observe_split(self.task, self.task.observe, model, self.engine, self.plan, split)
        metrics = metrics_of(self.task, observed, self.train.metrics)
        if not all(value is None or math.isfinite(value) for value in metrics.values()):
            raise self._diverged(f"The model's scores became NaN at step {self.progress.step}")
        return {**metrics, "rows": len(self.plan.prepared.splits[split])}

    def save(self) -> None:
        snapshot = self.engine.snapshot()
        if not snapshot.is_finite:  # the loss is taken before the update, so it cannot vouch for the newest weights
            raise self._diverged(f"The weights became NaN at step {self.progress.step}")
        self.progress.loss_scaler = self.engine.scaler.state_dict()
        self.recorder.save(snapshot, self.progress)
        self.world.wait()
        self._saved_at = time.monotonic()
