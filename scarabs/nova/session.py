"""One call of `train` or `eval`: the engine's loop in this process, or in each process of `torchrun`."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from scarabs.core.errors import InputError, disk_errors
from scarabs.core.job import Cluster, Job
from scarabs.core.lock import locked
from scarabs.core.machine import cores
from scarabs.core.signals import Interrupted, StopRequest
from scarabs.core.storage import Place, refuse_file_as_folder
from scarabs.data.cache import Part, Split
from scarabs.data.loader import evaluation_batches
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.log import log_values, logger
from scarabs.nova.models.base import NovaModel, read_weights
from scarabs.nova.outputs import Outputs, save_results
from scarabs.nova.reporting import ReportingTask, prefixed, speeds
from scarabs.nova.rows import write_split
from scarabs.nova.start import Start
from scarabs.nova.translation import followed_metric, train_section
from scarabs.training import hardware
from scarabs.training.engines.ddp import Engine
from scarabs.training.loop import Loop
from scarabs.training.plan import Plan
from scarabs.training.preparation.prepare import Prepared
from scarabs.training.progress import Progress
from scarabs.training.recorder import Recorder
from scarabs.training.run_folder import RunFolder
from scarabs.training.scoring import joined, observe
from scarabs.training.tasks.task import Findings
from scarabs.training.world import World


class _Stop(StopRequest):
    """The loop's channel. Its news reaches the user through the recorder."""

    def send(self, event: str, **details: Any) -> None:
        pass

    def stop_requested(self) -> bool:
        return self.signal_number is not None


def _world(args: TaskArguments) -> World:
    cluster = Cluster(device="cpu" if args.use_cpu or args.no_cuda else "auto")
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return World(hardware.choose_device(cluster.device), distributed=False)
    from scarabs.cluster.torchrun import Torchrun

    return World(Torchrun(cluster).device, distributed=True)


class Session(ABC):
    def __init__(self, args: TaskArguments, task: Any, followed: tuple[str, int] | None) -> None:
        """`task` is a `Task` that is also what `Outputs` calls `Reporting`."""
        self.args, self.task, self.model, self.followed, self.world = args, task, task.model, followed, _world(args)
        self.splits: dict[str, Split] = {}
        self.home = Place.of(args.task_name_or_path)
        self.output = Place.of(os.path.join(args.task_name_or_path, args.output_dir))
        self.epoch: dict[str, float] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        refuse_file_as_folder(self.output, "output_dir")
        with ExitStack() as stack:
            stack.enter_context(disk_errors(self.home))
            if self.world.is_first:  # the encoded rows belong to the task's folder, whatever the output_dir
                stack.enter_context(locked(self.home))
            stack.enter_context(hardware.tuned(self.world.device, min(cores(), torch.get_num_threads())))
            stack.enter_context(hardware.memory_errors(self.task.reads))
            yield

    @abstractmethod
    def write_split(self, split: str, given: Any, folder: Place) -> list[Part]: ...

    @abstractmethod
    def job(self, train: dict[str, Any], seed: int) -> Job: ...

    @abstractmethod
    def load_weights(self, folder: Place) -> None: ...

    def parameter_counts(self) -> tuple[int, int]:
        """Of those that are trained, and of the others."""
        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        return trained, sum(parameter.numel() for parameter in self.model.parameters()) - trained

    def release_model(self) -> None:
        """Leave it as a program's own code expects it."""
        self.model.eval()

    def prepare(self, split: str, given: Any = None) -> None:
        folder = self.home / "data" / split
        parts = self.write_split(split, given, folder) if self.world.is_first else []
        self.splits[split] = self.task.view(Split(folder, self.world.gather(parts)[0]), None)

    def check_validation(self) -> None:
        args = self.args
        needs = {
            "load_best_model_at_end": args.load_best_model_at_end,
            "reduce_lr_on_plateau": args.lr_scheduler_type == "reduce_lr_on_plateau",
            "save_strategy: best": args.save_strategy == "best",
        }
        if args.eval_strategy == "no" and (key := next(filter(needs.get, needs), None)):
            raise InputError(f"{key} follows the evaluations, but eval_strategy is no. Set it to epoch or steps.")

    def _plan(self, start: Start) -> Plan:
        args, rows = self.args, self.splits["train"]
        train = train_section(args, len(rows), self.world.size, self.followed and self.followed[1])
        seed = args.seed if args.data_seed is None else args.data_seed
        job = self.job(train, seed)
        start.check_identity({"training data": rows.digest, "batch size": train["batch_size"], "seed": seed})
        splits = {name: self.splits[name] for name in ["train", "valid"][: 1 + (args.eval_strategy != "no")]}
        prepared = Prepared(self.home / "data", splits, Findings([], []), {})
        return Plan(job, prepared, RunFolder(self.output), {}, start.source, "", self.task.window_rows())

    def train(self, start: Start) -> None:
        plan, progress, stop = self._plan(start), start.progress, _Stop()
        engine = Engine(self.model.train(), plan.job.train, self.world)
        self.task.meet(self.model, plan.job)
        for group in engine.optimizer.param_groups if plan.job.train.optimizer == "adamw" else ():
            group["eps"] = self.args.adam_epsilon
        start.restore(engine)
        logger.info(f"Process rank: {self.world.rank}, device: {self.world.device}, workers: {self.world.size}")
        logger.info(
            f"***** Running training *****\n  Num examples = {plan.order.rows:,}\n  Total train batch size = "
            f"{plan.order.batch_size:,}\n  Total optimization steps = {plan.total_steps:,}\n  Embedding update = "
            f"{plan.job.train.embedding_update}"
        )
        outputs = Outputs(self.args, plan, self.task, start.run, start.history, stop) if self.world.is_first else None
        before, started = (progress.examples, progress.step), time.perf_counter()
        try:
            with stop.listening(), closing(outputs or Recorder()) as recorder:
                stop.can_wait = True
                Loop(plan, self.task, engine, progress, recorder, stop).run()
                if outputs:
                    pace = speeds(
                        time.perf_counter() - started, progress.examples - before[0], progress.step - before[1]
                    )
                    self._finish(outputs, progress, pace)
        except Interrupted as stopped:
            if stopped.saved_step is not None:
                logger.warning("🔔 Stopped after a checkpoint. To go on from it, set resume_from_checkpoint: true")
            raise
        finally:
            self.release_model()
        self.epoch = {"epoch": progress.step / plan.order.steps_per_epoch}
        self.world.wait()
        if not self.world.is_first:
            self.load_weights(self.output)

    def _finish(self, outputs: Outputs, progress: Progress, pace: Mapping[str, float]) -> None:
        if self.args.load_best_model_at_end and (step := outputs.best(progress)):
            best, score = outputs.checkpoint(step), progress.best_metrics[next(iter(self.task.metric_signs))]
            logger.info(f"Loading best model from {outputs.shown(best)} (score: {score}).")
            self.load_weights(best)
        metrics = prefixed("train", {**pace, "loss": outputs.run.loss_sum / max(outputs.run.logged_steps, 1)})
        outputs.add(progress, metrics)
        outputs.finish(progress)
        sizes = {"epoch": outputs.epoch(progress), "train_samples": len(self.splits["train"])}
        save_results(self.output, "train", metrics | sizes)

    def evaluate(self, split: str) -> None:
        if not self.world.is_first:
            return
        rows, name, args = self.splits[split], "eval" if split == "valid" else split, self.args
        # A row's score does not depend on its batch, so small batches would only be slow.
        size = max(args.per_gpu_eval_batch_size or args.per_device_eval_batch_size, self.task.scoring_batch_size)
        batches = (examples.table for examples in evaluation_batches(rows, size, 0, 1))
        observed = joined(observe(self.task, self.model.to(self.world.device).eval(), batches))
        line = prefixed(name, self.task.metrics(observed)) | self.epoch
        log_values(line)
        save_results(self.output, name, line | {f"{name}_samples": len(rows)})


class TableSession(Session):
    def __init__(self, args: TaskArguments, model: NovaModel, metrics: Sequence[str]) -> None:
        followed = followed_metric(args, ["loss", *metrics])
        super().__init__(args, ReportingTask(model, metrics, followed), followed)
        self.embedding_update = self.task.embedding_update

    def write_split(self, split: str, given: Any, folder: Place) -> list[Part]:
        return write_split(self.args, self.task, split, given, folder)

    def job(self, train: dict[str, Any], seed: int) -> Job:
        train = train | {"embedding_l2": self.model.penalty_rate, "embedding_update": self.embedding_update}
        return Job(task=self.task.name, seed=seed, data={"train": str(self.home), "labels": ["label"]}, train=train)

    def parameter_counts(self) -> tuple[int, int]:
        """Training unfreezes every weight, as it did in 0.1.2. The fused table's padding row is not one."""
        return sum(super().parameter_counts()) - self.model.net.embedding.width, 0

    def train(self, start: Start) -> None:
        self.model.requires_grad_()
        self.embedding_update = "lazy" if start.run.from_trained else self.task.embedding_update
        super().train(start)

    def load_weights(self, folder: Place) -> None:
        self.model.load_state_dict(read_weights(folder))

    def release_model(self) -> None:
        self.model.eval().net.embedding.table.sparse = False
