"""The one training loop. Every worker runs all of it."""

import math
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from scarabs.core import plugins
from scarabs.core.errors import TrainingError
from scarabs.core.hashing import seeded
from scarabs.core.job import Interval
from scarabs.core.signals import Interrupted
from scarabs.data.loader import Examples, shares_of_whole_batches, training_batches
from scarabs.training import significance
from scarabs.training.callbacks import Callbacks
from scarabs.training.checkpoints import Checkpoints
from scarabs.training.engines.engine import Engine, NonFiniteWeights
from scarabs.training.plan import Channel, Plan
from scarabs.training.progress import Progress
from scarabs.training.proof import own_figures
from scarabs.training.recorder import Recorder
from scarabs.training.saving import Saver
from scarabs.training.schedules import learning_rate
from scarabs.training.scoring import Observed, metrics_of, observe_split
from scarabs.training.tasks.abilities import (
    Calibrates,
    ChoosesThresholds,
    GroupsByLength,
    PreparesBatches,
    PreparesExamples,
    TrimsOutliers,
)
from scarabs.training.tasks.objective import Objective
from scarabs.training.world import Agreement, on_device

# Reading a loss makes the host wait for its device and for the other workers, so several are read at once.
LOSSES_READ_TOGETHER = 10
# Whatever `train.save_every` says, a kill costs a minute's work. Slow saves hold up the steps for 2% of the time.
SAVE_SECONDS, WORK_PER_SAVE = 60, 50


def pad_with_dummies(parts: list[Examples], examples: Examples, count: int) -> list[Examples]:
    """At least `count` micro-batches. A dummy is the first of `examples`, and counts for nothing."""
    dummy = replace(examples.slice(0, 1), is_dummy=True)
    return parts + [dummy] * (count - len(parts))


class _Verdict(NamedTuple):
    """What a validation has found."""

    metrics: dict[str, Any]
    score: float  # higher is better
    allowance: float
    calibration: Any
    thresholds: Any
    start_replicates: list[float | None]
    trimmed: float | None  # the score without the worst rows


class Loop:
    def __init__(
        self, plan: Plan, objective: Objective, engine: Engine, progress: Progress, recorder: Recorder, channel: Channel
    ) -> None:
        self.plan, self.objective, self.engine, self.progress = plan, objective, engine, progress
        self.recorder, self.channel, self.checkpoints = recorder, channel, Checkpoints(plan)
        self.train, self.order, self.total_steps = plan.job.train, plan.order, plan.total_steps
        self.world, self.saver = engine.world, Saver(engine.world)
        self.collate = objective.training_collator(plan.job)
        self._preparer = objective if isinstance(objective, PreparesBatches) and objective.prepares_batches() else None
        self._example_preparer = (
            objective if isinstance(objective, PreparesExamples) and objective.prepares_examples() else None
        )
        self._calibrated = objective if isinstance(objective, Calibrates) else None
        self.callbacks = Callbacks(self.train.callbacks, engine, progress, str(plan.folder))
        self._unread: list[tuple[Tensor, int]] = []  # each step's share of the mean loss, and the batch's terms
        self._logged = progress.examples, progress.tokens, progress.train_seconds
        self.calibrate = None
        if self._calibrated and self.train.calibrate:
            rest = plan.prepared.splits["train"] if plan.job.data.holds_out else None
            self.calibrate = self._calibrated.calibrator(rest, bool(plan.prepared.account.latest_by))
        self._next_save = time.monotonic() + SAVE_SECONDS

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.total_steps or self.progress.stopped_early

    def run(self) -> None:
        progress, train, batches = self.progress, self.train, self._shares_of_batches()
        self.callbacks.call("on_start")
        with closing(batches):
            is_unscored = "valid" in self.plan.prepared.splits and progress.evaluated_step != progress.step
            if self.finished and (is_unscored or not progress.step):
                if is_unscored:  # no step is left, as when the run's length was lowered
                    self.validate(is_regular=False)
                self.save()
            while not self.finished:
                started = time.perf_counter()
                rate = self.learning_rate()
                gradient_norm, agreed = self.step(next(batches), rate)
                self.callbacks.call("on_step")
                is_last, logs = self.finished, self.is_due(train.log_every or 1)
                # A replay's validation rows are among its training rows.
                validates = self.is_due(train.eval_every or "epoch") and not self.plan.replay
                saves = self.is_due(train.save_every) or agreed.must_save or agreed.must_stop
                if logs or validates or saves or is_last or len(self._unread) == LOSSES_READ_TOGETHER:
                    self.read_losses()
                progress.train_seconds += time.perf_counter() - started

                if validates or is_last:
                    self.validate(is_regular=validates)
                if logs or self.finished:
                    self.log(rate, gradient_norm)
                if saves or self.finished or progress.best_step == progress.step:
                    self.save()
                self.recorder.stepped(progress)
                if agreed.must_stop and not self.finished:
                    raise Interrupted(saved_step=progress.step)

    def _shares_of_batches(self) -> Generator[Examples, None, None]:
        wanted = self.plan.prepared.splits["train"], self.order, self.progress.step, self.world.rank, self.world.size
        if isinstance(self.objective, GroupsByLength):
            return shares_of_whole_batches(*wanted, self.objective.lengths)
        if self.objective.needs_whole_batch(self.plan.job):
            return shares_of_whole_batches(*wanted, None)
        return training_batches(*wanted)

    def score_start(self) -> None:
        """A trained model that the run starts from competes with every later one."""
        self.progress.start = self._evaluate(is_regular=False)
        if not self.finished:
            self.checkpoints.save_start(self.saver, self.engine)

    def learning_rate(self) -> float:
        step, replay = self.progress.step, self.plan.replay
        if replay:
            cuts = sum(cut <= step for cut in replay.plateau_steps)
            return learning_rate(self.train, step, replay.schedule_steps, cuts)
        return learning_rate(self.train, step, self.total_steps, self.progress.plateau_cuts)

    def is_due(self, interval: Interval) -> bool:
        return self.progress.step % (self.order.steps_per_epoch if interval == "epoch" else interval) == 0

    def step(self, examples: Examples, rate: float) -> tuple[Tensor, Agreement]:
        """One update from this worker's share of a batch. Returns the gradient's norm, and what the workers agreed."""
        progress, world = self.progress, self.world
        examples = replace(examples, step=progress.step, epoch=progress.step // self.order.steps_per_epoch)
        if self._calibrated:
            self._calibrated.drop_calibration(self.engine.model)
        examples = self._prepared(examples)
        parts = self.objective.passes(examples, self.train.micro_batch_size)
        agreed = world.agree(
            terms=0 if examples.is_dummy else self.objective.loss_terms(examples),
            tokens=0 if examples.is_dummy else self.objective.token_count(examples),
            passes=len(parts),
            wants_stop=self.channel.stop_requested(),
            wants_save=world.is_first and time.monotonic() > self._next_save and not self.saver.is_busy,
        )
        if self.engine.in_lockstep:
            parts = pad_with_dummies(parts, examples, agreed.most_passes)
        self._seed_step()
        loss = torch.zeros((), device=world.device)
        for _ in range(self.train.iterations):
            loss += self._backward(parts, agreed.terms) / self.train.iterations
            gradient_norm = self.engine.step(rate)
        progress.tokens += agreed.tokens
        self._unread.append((loss, agreed.terms))
        progress.examples += self.order.size_of(progress.step)
        progress.step += 1
        self.engine.update_average(progress.step)
        return gradient_norm, agreed

    def _prepared(self, examples: Examples) -> Examples:
        if not self._example_preparer:
            return examples
        progress, model = self.progress, self.engine.model
        self.engine.begin_step()
        with self.engine.as_in_training(model):
            examples, figures = self._example_preparer.prepare_examples(model.eval(), examples, self.world)
        model.train()
        progress.figure_sums = {name: progress.figure_sums.get(name, 0.0) + value for name, value in figures.items()}
        progress.figure_steps += 1
        return examples

    def _backward(self, parts: Sequence[Examples], terms: int) -> Tensor:
        """Adds up the gradients of the passes, and returns this worker's share of the mean loss."""
        loss = torch.zeros((), device=self.world.device)
        for number, (part, batch) in enumerate(zip(parts, self._batches(parts, terms), strict=True), 1):
            weight = 0.0 if part.is_dummy else 1 / max(terms, 1)
            loss += self.engine.backward(partial(self._weighted_loss, batch, weight), is_last=number == len(parts))
        return loss

    def _batches(self, parts: Sequence[Examples], terms: int) -> Iterable[dict[str, Any]]:
        """Each micro-batch's tensors, made only as they are needed unless the objective must see them all first."""
        batches = (on_device(self.collate(part, part.epoch), self.world.device) for part in parts)
        if not self._preparer:
            return batches
        self.engine.begin_step()
        with self.engine.as_in_training(self.engine.model):
            dummies = [part.is_dummy for part in parts]
            return self._preparer.prepare_batches(self.engine.model, list(batches), dummies, terms, self.world)

    def _weighted_loss(self, batch: dict[str, Tensor], weight: float, model: nn.Module) -> Tensor:
        return self.objective.loss(model, batch) * weight

    def _seed_step(self) -> None:
        # Workers that each compute the whole batch must drop the same units of it.
        rank = 0 if self.objective.needs_whole_batch(self.plan.job) else self.world.rank
        seed = int(seeded(np.array([self.progress.step]), self.plan.job.seed, rank)[0])
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def read_losses(self) -> None:
        progress, unread = self.progress, self._unread
        self._unread = []
        losses = self.world.add(torch.stack([loss for loss, _ in unread])).tolist()
        steps = range(progress.step - len(unread) + 1, progress.step + 1)
        for step, loss, (_, terms) in zip(steps, losses, unread, strict=True):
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
            **self.objective.training_metrics(),
            **{name: total / progress.figure_steps for name, total in progress.figure_sums.items()},
        }
        if progress.tokens:
            line["tokens_per_second"] = (progress.tokens - tokens) / (progress.train_seconds - seconds)
        progress.loss_sum, progress.loss_terms, progress.figure_sums, progress.figure_steps = 0.0, 0, {}, 0
        self._logged = progress.examples, progress.tokens, progress.train_seconds
        self.recorder.log(progress, line)
        self.callbacks.call("on_log", line)

    def validate(self, is_regular: bool) -> None:
        if "valid" in self.plan.prepared.splits:
            metrics = self._evaluate(is_regular)
            if not self.plan.replay:
                self.callbacks.call("on_validation", metrics)

    def _evaluate(self, is_regular: bool) -> dict[str, Any]:
        self.engine.use_average()
        progress, model, replay = self.progress, self.engine.model.eval(), self.plan.replay
        observed = observe_split(self.objective, self.objective.observe, model, self.engine, self.plan, "valid")
        verdict = self.world.run_on_first(lambda: self._judge(model, observed))
        metrics, calibration, thresholds = verdict.metrics, verdict.calibration, verdict.thresholds
        if self._calibrated and calibration:
            self._calibrated.set_calibration(model, calibration)
        if isinstance(self.objective, ChoosesThresholds) and thresholds:
            self.objective.set_thresholds(model, thresholds)
        progress.start_replicates = verdict.start_replicates
        progress.note_evaluation(metrics, verdict.score, is_regular, self.train, verdict.allowance, verdict.trimmed)
        if progress.best_step == progress.step:
            progress.best_sample, progress.best_calibration = self.score_sample(model), calibration
            progress.best_thresholds = thresholds
        model.train()
        if not replay:
            self.recorder.validated(progress, metrics)
        return metrics

    def _judge(self, model: nn.Module, uncalibrated: Observed) -> _Verdict:
        """On the first worker, which alone has every row's score."""
        progress, replay, own = self.progress, self.plan.replay, self.train.metrics
        observed, calibration = uncalibrated, None
        if self.calibrate and progress.step:  # the model that the run starts from stays as it is
            observed, calibration = self.calibrate(model, uncalibrated, replay.calibration if replay else None)
        thresholds = None
        if isinstance(self.objective, ChoosesThresholds):
            observed, thresholds = self.objective.choose_thresholds(model, observed, replay and replay.thresholds)
        metrics = self._metrics(observed, "valid")
        # A metric that the set leaves undefined, as AUC with one class, gives way to the next.
        signs = {**self.objective.metric_signs, **plugins.signs_of(own)}
        name = next(name for name in (self.train.metric, *signs) if name and metrics[name] is not None)
        allowance, start_replicates = 0.0, progress.start_replicates
        if self.plan.origin and self.plan.job.data.holds_out and not replay:
            if not progress.step:
                start_replicates = significance.replicates(self.objective, observed, name, own)
            elif progress.best_step == 0:
                allowance = significance.allowance(self.objective, uncalibrated, observed, name, own, progress)
        trimmed = None
        if self.plan.job.data.holds_out and isinstance(self.objective, TrimsOutliers):
            trimmed = self.objective.trimmed_score(observed, name)
        score = metrics[name] * signs[name]
        return _Verdict(metrics, score, allowance, calibration, thresholds, start_replicates, trimmed)

    def score_sample(self, model: nn.Module) -> dict[str, list[float]] | None:
        sample = self.plan.sample
        return own_figures(self.objective, model, self.engine, sample.examples) if sample else None

    def score(self, model: nn.Module, split: str) -> dict[str, Any]:
        observed = observe_split(self.objective, self.objective.observe, model, self.engine, self.plan, split)
        return self.world.run_on_first(lambda: self._metrics(observed, split))

    def _metrics(self, observed: Observed, split: str) -> dict[str, Any]:
        metrics = metrics_of(self.objective, observed, self.train.metrics)
        if not all(value is None or math.isfinite(value) for value in metrics.values()):
            raise self._diverged(f"The model's scores became NaN at step {self.progress.step}")
        return {**metrics, "rows": len(self.plan.prepared.splits[split])}

    def save(self) -> None:
        started = time.monotonic()
        self.engine.use_average()
        self.world.run_on_first(self.recorder.upload)  # first, so that the curves never stop short of a checkpoint
        try:
            self.checkpoints.save(self.saver, self.engine, self.progress)
        except NonFiniteWeights:  # the loss is taken before the update, so it cannot vouch for the newest weights
            raise self._diverged(f"The weights became NaN at step {self.progress.step}") from None
        now = time.monotonic()
        self._next_save = now + max(SAVE_SECONDS, WORK_PER_SAVE * (now - started))
