"""`TaskArguments` as a job. The factories add the task and the model."""

import math
import os
from typing import Any

from scarabs.cluster.backends import InProcess
from scarabs.commands.planning import open_inputs, prepared_for
from scarabs.core.errors import InputError, listed
from scarabs.core.job_file import load_job
from scarabs.core.storage import Place
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.log import logger
from scarabs.training.run_folder import RunFolder

NEVER = 2**62
# A run also saves by the clock, so without a limit its checkpoints would fill any disk.
MOST_CHECKPOINTS = 10
_SCHEDULES = {"constant_with_warmup": "constant", "reduce_lr_on_plateau": "plateau"}


def rows_of(args: TaskArguments, split: str, given: Any = None) -> Any:
    """The rows that a program has `given`, or else the path in its arguments."""
    if given is not None:
        return given
    if not (path := getattr(args, f"{split}_file")):
        raise InputError(f"The arguments need {split}_file: a file of rows, or a folder of them.")
    return path if "://" in path else os.path.abspath(path)


def reading_of(args: TaskArguments, *rows: Any) -> dict[str, Any]:
    return {"format": args.data_format} if any(isinstance(given, str) for given in rows) else {}


def base_job(args: TaskArguments, train_rows: Any, valid_rows: Any) -> dict[str, Any]:
    """Without its length and intervals, which `with_length` adds. `valid_rows` is `None` without evaluations."""
    on_device = args.per_gpu_train_batch_size or args.per_device_train_batch_size
    workers = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else args.workers
    optimizer = args.optim.partition("_")[0]
    train = {
        "batch_size": on_device * args.gradient_accumulation_steps * max(workers, 1),
        "micro_batch_size": on_device if args.gradient_accumulation_steps > 1 else None,
        "optimizer": optimizer,
        "learning_rate": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2) if optimizer in ("adamw", "lion") else None,
        "weight_decay": args.weight_decay,
        "max_grad_norm": args.max_grad_norm or 0,
        "schedule": _SCHEDULES.get(args.lr_scheduler_type, args.lr_scheduler_type),
        "precision": "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32",
        "keep_checkpoints": args.save_total_limit or MOST_CHECKPOINTS,
        **_metric_keys(args),
        **_scheduler_keys(args),
    }
    held_out = {"valid_fraction": 0} if valid_rows is None else {"valid": valid_rows}
    return {
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "data": {"train": train_rows, **held_out, **reading_of(args, train_rows, valid_rows)},
        "train": train,
        "cluster": {"workers": workers, "device": args.device_kind},
    }


def _metric_keys(args: TaskArguments) -> dict[str, Any]:
    needs = {
        "load_best_model_at_end": args.load_best_model_at_end,
        "reduce_lr_on_plateau": args.lr_scheduler_type == "reduce_lr_on_plateau",
        "save_strategy: best": args.save_strategy == "best",
    }
    needed_by = [key for key, is_set in needs.items() if is_set]
    if needed_by and args.eval_strategy == "no":
        raise InputError(f"{needed_by[0]} follows the evaluations, but eval_strategy is no. Set it to epoch or steps.")
    if args.eval_strategy == "no" or not (needed_by or args.metric_for_best_model):
        return {"early_stopping": 0}
    metric = (args.metric_for_best_model or "loss").removeprefix("eval_")
    if args.greater_is_better == metric.endswith("loss"):
        raise InputError(f"greater_is_better is {args.greater_is_better}, which does not suit {metric}. Remove it.")
    patience = max(args.early_stopping_patience, 1)
    return {"metric": metric, "early_stopping": patience, "min_gain": args.early_stopping_threshold}


def _scheduler_keys(args: TaskArguments) -> dict[str, Any]:
    given = args.lr_scheduler_kwargs if isinstance(args.lr_scheduler_kwargs, dict) else {}
    is_plateau = args.lr_scheduler_type == "reduce_lr_on_plateau"
    followed = ("verbose", "mode", "factor", "patience") if is_plateau else ("verbose",)
    if others := [key for key in given if key not in followed]:
        logger.warning(f"Training goes on without {listed(others)} of lr_scheduler_kwargs")
    if not is_plateau:
        return {}
    factor, patience = given.get("factor", 0.1), given.get("patience", 10)
    if not (isinstance(factor, float) and 0 < factor < 1 and isinstance(patience, int) and patience >= 0):
        raise InputError("lr_scheduler_kwargs needs a factor between 0 and 1, and a whole number as its patience.")
    # torch bears with `patience` evaluations without a gain, and cuts at the next.
    return {"plateau_factor": factor, "plateau_patience": patience + 1}


def with_length(job: dict[str, Any], args: TaskArguments, steps_done: int) -> dict[str, Any]:
    """Some arguments are shares of the run's length. Only for those are the rows counted, by preparing them."""
    intervals = {
        "log_every": (args.logging_strategy, args.logging_steps),
        "save_every": (args.save_strategy, args.save_steps),
    }
    if args.eval_strategy != "no":
        intervals["eval_every"] = args.eval_strategy, args.eval_steps or args.logging_steps
    has_shares = args.warmup_ratio or any(steps < 1 for _, steps in intervals.values())
    total = max(args.max_steps, 0)
    if not total and (has_shares or steps_done or args.num_train_epochs % 1):
        inputs = open_inputs(load_job(job))
        prepared, _ = prepared_for(inputs, RunFolder(Place.of(job["output_dir"])), InProcess(inputs.job.cluster))
        total = math.ceil(args.num_train_epochs * math.ceil(len(prepared.splits["train"]) / job["train"]["batch_size"]))
    train: dict[str, Any] = {"max_steps": max(total - steps_done, 0)} if total else {"epochs": args.num_train_epochs}
    warms_up = args.lr_scheduler_type in ("linear", "cosine", "constant_with_warmup")
    train["warmup_steps"] = (args.warmup_steps or math.ceil(args.warmup_ratio * total)) if warms_up else 0
    for key, (strategy, steps) in intervals.items():
        if strategy == "steps":
            train[key] = math.ceil(steps * total) if steps < 1 else int(steps)
        else:
            train[key] = "epoch" if strategy == "epoch" else NEVER
    return job | {"train": job["train"] | train}
