"""The entry point of a scarabs 0.1.2 program for tables. docs/upgrading.md says what has changed."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import set_seed

from scarabs.data.splits import map_in_threads
from scarabs.errors import InputError, disk_errors, listed, quoted
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.config import NovaConfig
from scarabs.nova.encoder import Encoder
from scarabs.nova.log import logger, set_log
from scarabs.nova.models.base import CtrModelOutput, NovaModel
from scarabs.nova.reporting import METRICS
from scarabs.nova.rows import open_files, shares_of
from scarabs.nova.session import Session
from scarabs.nova.start import load_weights, open_start
from scarabs.storage import Place, refuse_file_as_folder
from scarabs.training.hardware import choose_device

__all__ = ["TaskArguments", "TaskFactoryWithTabularCtr"]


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
        if not (home := Place.of(args.task_name_or_path)).is_local:
            raise InputError(f"task_name_or_path is {home}, but must be a local folder. scarabs.train takes URIs.")
        refuse_file_as_folder(home, "task_name_or_path")
        set_seed(args.seed)  # a program makes its model next
        if os.environ.get("RANK", "0") == "0" or "TORCHELASTIC_RUN_ID" not in os.environ:
            with disk_errors(home):
                set_log(home.path)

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
        others = [f"report_to: {name}" for name in args.report_to or () if name not in ("all", "none", "tensorboard")]
        for key in args.not_followed() + others:
            logger.warning(f"🔔 This job goes on without {key}, which the engine does not offer")
        for message in model.warnings():
            logger.warning(f"🔔 {message}")
        return Session(args, model, self.metrics)

    def train(self, model: NovaModel | None = None, ds_train: Any = None, ds_eval: Any = None) -> None:
        """Train `model` in place if `do_train`, and evaluate it if `do_eval`. The two data sets hold ids."""
        session = self._session(model)
        args = session.args
        if args.do_train:
            session.check_validation()
        elif not args.do_eval:
            logger.warning("🔔 Neither do_train nor do_eval is set, so the model stays as it is")
        with session.running():
            start = open_start(args, session.model, session.output)
            _log_parameters(session.model)
            if args.do_train:
                session.prepare("train", ds_train)
                logger.info("✅  <<<<<<<<<<<<< ds_train prepare success ")
            if args.do_eval:
                session.prepare("valid", ds_eval)
                logger.info("✅  <<<<<<<<<<<<< ds_eval prepare success ")
            if args.test_file:
                session.prepare("test")
            if args.do_train:
                logger.info(f"Training/evaluation parameters {args}")
                logger.info("🚀 *** Training 🟢 🟢 🟢 ***")
                session.train(start)
            _evaluate(session)

    def eval(self, model: NovaModel | None = None, ds_eval: Any = None) -> None:
        """Evaluate the weights of `load_resume_from_checkpoint`."""
        session = self._session(model)
        if not (checkpoint := session.args.load_resume_from_checkpoint):
            raise InputError("eval needs the argument load_resume_from_checkpoint, the folder of the model to score.")
        with session.running():
            load_weights(session.model, "load_resume_from_checkpoint", checkpoint)
            _log_parameters(session.model)
            session.prepare("valid", ds_eval)
            logger.info("✅  <<<<<<<<<<<<< eval data prepare success ")
            if session.args.test_file:
                session.prepare("test")
            _evaluate(session)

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


def _log_parameters(model: NovaModel) -> None:
    padding = model.net.embedding.width  # the fused table's extra row, which is neither learnt nor saved
    count = sum(parameter.numel() for parameter in model.parameters()) - padding
    logger.info(f"📊 Trainable parameters: {count}")
    logger.info("📊 Non-trainable parameters: 0")  # training unfreezes every weight, as it did in 0.1.2
    logger.info(f"📊 Total parameters: {count}({round(count / 1e6, 2)}M)")
    logger.info("✅  <<<<<<<<<<<<< model prepare success ")


def _evaluate(session: Session) -> None:
    for split in ("valid", "test"):
        if split in session.splits:
            logger.info("🚀 *** Evaluate 🟢 🟢 🟢 ***")
            session.evaluate(split)
