"""The steps that 0.1.2's two task factories share."""

import os
from collections.abc import Callable
from typing import Any

from transformers import set_seed

from scarabs.core.errors import InputError, disk_errors
from scarabs.core.storage import Place, refuse_file_as_folder
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.log import logger, set_log
from scarabs.nova.session import Session
from scarabs.nova.start import Start


def open_task(args: TaskArguments) -> None:
    if not (home := Place.of(args.task_name_or_path)).is_local:
        raise InputError(f"task_name_or_path is {home}, but must be a local folder. scarabs.train takes URIs.")
    refuse_file_as_folder(home, "task_name_or_path")
    set_seed(args.seed)  # a program makes its model next
    if os.environ.get("RANK", "0") == "0" or "TORCHELASTIC_RUN_ID" not in os.environ:
        with disk_errors(home):
            set_log(home.path)


def warn_of_unfollowed(args: TaskArguments) -> None:
    others = [f"report_to: {name}" for name in args.report_to or () if name not in ("all", "none", "tensorboard")]
    for key in args.not_followed() + others:
        logger.warning(f"🔔 This job goes on without {key}, which the engine does not offer")


def run_session(session: Session, open_start: Callable[[], Start], ds_train: Any, ds_eval: Any) -> None:
    args = session.args
    if args.do_train:
        session.check_validation()
    elif not args.do_eval:
        logger.warning("🔔 Neither do_train nor do_eval is set, so the model stays as it is")
    with session.running():
        start = open_start()
        log_parameters(session)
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
        evaluate(session)


def log_parameters(session: Session) -> None:
    trained, frozen = session.parameter_counts()
    logger.info(f"📊 Trainable parameters: {trained}")
    logger.info(f"📊 Non-trainable parameters: {frozen}")
    logger.info(f"📊 Total parameters: {trained + frozen}({round((trained + frozen) / 1e6, 2)}M)")
    logger.info("✅  <<<<<<<<<<<<< model prepare success ")


def evaluate(session: Session) -> None:
    for split in ("valid", "test"):
        if split in session.splits:
            logger.info("🚀 *** Evaluate 🟢 🟢 🟢 ***")
            session.evaluate(split)
