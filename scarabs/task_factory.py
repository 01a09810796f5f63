"""The entry point of a scarabs 0.1.2 program. docs/upgrading.md says what has changed."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from scarabs.core.errors import InputError, disk_errors, listed, quoted
from scarabs.data.splits import map_in_threads
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.config import NovaConfig
from scarabs.nova.encoder import Encoder
from scarabs.nova.log import logger
from scarabs.nova.models.base import CtrModelOutput, NovaModel
from scarabs.nova.program import evaluate, log_parameters, open_task, run_session, warn_of_unfollowed
from scarabs.nova.reporting import METRICS
from scarabs.nova.rows import open_files, shares_of
from scarabs.nova.session import Session, TableSession
from scarabs.nova.start import load_weights, open_start
from scarabs.training.hardware import choose_device

__all__ = ["TaskArguments", "TaskFactoryWithLLM", "TaskFactoryWithTabularCtr"]  # noqa: F822


class TaskFactoryWithTabularCtr:
    """Builds vocabularies, trains and evaluates, given arguments and a config. Inference needs neither."""

    def __init__(
        self,
        args: TaskArguments | None = None,
        config: NovaConfig | None = None,
        metrics: Sequence[str] = ("metrics/roc_auc",),
    ) -> None:
        self.args, self.config = args, config
        self.metrics = [name.removeprefix("metrics/") for name in metrics]
        if odd := [name for name in self.metrics if name not in METRICS]:
            raise InputError(f"There is no metric {listed(odd)}. Choose from {listed(METRICS)}.")
        if args is None:
            return
        self.task_name_or_path = args.task_name_or_path
        open_task(args)

    def _given(self) -> tuple[TaskArguments, NovaConfig]:
        if not (isinstance(self.args, TaskArguments) and isinstance(self.config, NovaConfig)):
            raise InputError("This needs TaskFactoryWithTabularCtr(args, config), with the config of a bundled model.")
        self.args.__post_init__()  # a program may have assigned to them
        return self.args, self.config

    def create_feature2meta_in_config(self) -> None:
        """Add the values of `train_file` to the config's vocabularies, and save it in `data/meta`."""
        args, config = self._given()
        encoder = Encoder(config.features)
        encoder = encoder.grown(shares_of(open_files(args, "train", encoder), "train"), map_in_threads)
        config.features = encoder.describe()
        _log_vocabularies(encoder)
        folder = os.path.join(args.task_name_or_path, "data", "meta")
        with disk_errors(folder):
            config.save_pretrained(folder)
        logger.info(f"👔 save feature meta in {folder}")

    def _session(self, model: Any) -> Session:
        args, config = self._given()
        if not isinstance(model, NovaModel):
            raise InputError(f"`model` is {quoted(type(model))}. Pass a model from scarabs.nova.models.")
        if Encoder(config.features).describe() != model.encoder.describe():
            raise InputError("The model was made from other features than the task's config has now. Make it again.")
        if args.label_names and args.label_names[0] != model.keys.label_names[0]:
            raise InputError(
                f"label_names is {args.label_names} in the arguments and {model.keys.label_names} in the config. "
                "Give both the same."
            )
        _log_vocabularies(model.encoder)
        warn_of_unfollowed(args)
        for message in model.warnings():
            logger.warning(f"🔔 {message}")
        return TableSession(args, model, self.metrics)

    def train(self, model: NovaModel | None = None, ds_train: Any = None, ds_eval: Any = None) -> None:
        """Train `model` in place if `do_train`, and evaluate it if `do_eval`. The two data sets hold ids."""
        session = self._session(model)
        run_session(session, lambda: open_start(session.args, session.model, session.output), ds_train, ds_eval)

    def eval(self, model: NovaModel | None = None, ds_eval: Any = None) -> None:
        """Evaluate the weights of `load_resume_from_checkpoint`."""
        session = self._session(model)
        if not (checkpoint := session.args.load_resume_from_checkpoint):
            raise InputError("eval needs the argument load_resume_from_checkpoint, the folder of the model to score.")
        with session.running():
            load_weights(session.model, "load_resume_from_checkpoint", checkpoint)
            log_parameters(session)
            session.prepare("valid", ds_eval)
            logger.info("✅  <<<<<<<<<<<<< eval data prepare success ")
            if session.args.test_file:
                session.prepare("test")
            evaluate(session)

    def inference_with_load_model(self, from_checkpoint: str | os.PathLike[str], modelFunc: type[NovaModel]) -> None:
        """Load a model or checkpoint folder into the class `modelFunc`."""
        if not (isinstance(modelFunc, type) and issubclass(modelFunc, NovaModel)):
            raise InputError(f"modelFunc is {quoted(modelFunc)}. Pass a class from scarabs.nova.models.")
        self.device = choose_device("cpu" if self.args and (self.args.use_cpu or self.args.no_cuda) else "auto")
        self.model = modelFunc.from_pretrained(from_checkpoint).requires_grad_(False).to(self.device)
        self.FeatureMeta = self.model.encoder
        logger.info(f"model load success, model in device: {self.device}")

    def inference(self, X: Mapping[str, Any]) -> CtrModelOutput:
        """Score one raw row. `logits` holds the probability."""
        return self.batch_inference([X])

    def batch_inference(self, batch_X: Sequence[Mapping[str, Any]]) -> CtrModelOutput:
        """Score raw rows, which stay as they are."""
        if not hasattr(self, "model"):
            raise InputError("No model is loaded. Call inference_with_load_model first.")
        if not (rows := [self.FeatureMeta.handle(row) for row in batch_X]):
            raise InputError("batch_inference got no rows. Pass a list of dicts.")
        inputs = self.FeatureMeta.joined([np.array([row[name] for row in rows]) for name in rows[0]])
        with torch.no_grad():
            return self.model.output(**{name: torch.from_numpy(own).to(self.device) for name, own in inputs.items()})


def _log_vocabularies(encoder: Encoder) -> None:
    for column in encoder.columns:
        logger.info(f"🔍 【{column.name}】 vocab size: {len(column.vocabulary.ids)}")


def __getattr__(name: str) -> Any:
    """A program for tables does not wait for the language models' imports."""
    if name != "TaskFactoryWithLLM":
        raise AttributeError(f"module 'scarabs.task_factory' has no attribute {name!r}")
    from scarabs.nova.language.task_factory import TaskFactoryWithLLM

    return TaskFactoryWithLLM
