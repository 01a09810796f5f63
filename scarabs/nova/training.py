"""What the two task factories share: one call as a job, its run, and the evaluation of its model."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from transformers import set_seed

import scarabs
from scarabs.cluster.torchrun import Torchrun
from scarabs.core.errors import InputError, TrainingError, disk_errors
from scarabs.core.job import Cluster
from scarabs.core.result import Result
from scarabs.core.storage import Place, refuse_file_as_folder
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.jobs import base_job, reading_of, rows_of, with_length
from scarabs.nova.log import logger, set_log
from scarabs.nova.runs import Call, Run, call_of, prefixed, save_results

T = TypeVar("T")


def open_task(args: TaskArguments) -> None:
    if not (home := Place.of(args.task_name_or_path)).is_local:
        raise InputError(f"task_name_or_path is {home}, but must be a local folder. scarabs.train takes URIs.")
    refuse_file_as_folder(home, "task_name_or_path")
    set_seed(args.seed)  # a program makes its model next
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0":
        with disk_errors(home):
            set_log(home.path)


class Training(ABC):
    """One call of `train` or `eval`. Under `torchrun`, only the first process writes."""

    def __init__(self, args: TaskArguments, ds_train: Any, ds_eval: Any) -> None:
        self.args, self.given = args, {"train": ds_train, "valid": ds_eval, "test": None}
        self.run: Run | None = None

    @abstractmethod
    def start_folder(self, call: Call, scratch: Place) -> str | None:
        """The trained model to start from or to evaluate. One that is in memory is written to `scratch`."""

    @abstractmethod
    def complete(self, job: dict[str, Any], start: str | None, call: Call) -> None:
        """Add the task and the model to a job."""

    def describe(self, folder: Place) -> None:
        """Add the factory's own files to a published folder."""
        return

    def rows(self, split: str) -> Any:
        return rows_of(self.args, split, self.given[split])

    def train_and_evaluate(self) -> bool:
        """As `do_train` and `do_eval` say. Returns whether a model has been published."""
        args = self.args
        refuse_file_as_folder(args.output_folder, "output_dir")
        for key in args.not_followed():
            logger.warning(f"This job goes on without {key}, which the engine does not offer")
        if not args.do_train:
            if not args.do_eval:
                logger.warning("Neither do_train nor do_eval is set, so the model stays as it is")
            self.evaluate_start(args.do_eval)
            return False
        try:
            result = scarabs.train(self._on_first(self._job))
        except InputError:
            if self.run and self.run.is_new:
                self.run.folder.place.remove()
            raise
        except (KeyboardInterrupt, TrainingError):
            if self.run and self.run.publish_checkpoints(self.describe):
                logger.warning("To go on from the last checkpoint, set resume_from_checkpoint: true")
            raise
        self._on_first(lambda: self._finish(result))
        return True

    def _job(self) -> dict[str, Any]:
        args = self.args
        job = base_job(args, self.rows("train"), None if args.eval_strategy == "no" else self.rows("valid"))
        if args.do_eval:
            rows_of(args, "valid", self.given["valid"])  # refused now, and not after training
        self.run = run = Run(args)
        job["output_dir"] = str(run.folder)
        self.complete(job, self.start_folder(run.call, run.folder.place / "start"), run.call)
        return with_length(job, args, run.call.steps_done)

    def _finish(self, result: Result) -> None:
        assert self.run
        self.run.publish(result, self.describe)
        is_best = self.args.load_best_model_at_end or result.best_step == result.steps
        self._evaluate(str(self.args.output_folder), self.args.do_eval, result.metrics if is_best else {})

    def evaluate_start(self, with_valid: bool) -> None:
        def evaluate() -> None:
            with tempfile.TemporaryDirectory() as scratch:
                if not (start := self.start_folder(call_of(self.args), Place.of(scratch) / "model")):
                    raise InputError("There is no trained model to evaluate. Set load_resume_from_checkpoint.")
                self._evaluate(start, with_valid, {})

        if with_valid or self.args.test_file:
            self._on_first(evaluate)

    def _evaluate(self, model: str, with_valid: bool, known: dict[str, dict[str, Any]]) -> None:
        for split, name, is_wanted in ("valid", "eval", with_valid), ("test", "test", self.args.test_file):
            if is_wanted:
                metrics = known.get(split)
                if metrics is None:
                    rows = self.rows(split)
                    metrics = scarabs.load(model).evaluate(rows, **reading_of(self.args, rows))
                save_results(self.args.output_folder, name, prefixed(name, metrics))

    def _on_first(self, action: Callable[[], T]) -> T:
        with disk_errors(Place.of(self.args.task_name_or_path)):
            if "TORCHELASTIC_RUN_ID" not in os.environ:
                return action()
            processes = Torchrun(Cluster(device=self.args.device_kind))
            return processes.share(None if processes.is_follower else action())
