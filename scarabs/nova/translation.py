"""The arguments of a 0.1.2 job as the settings of the training loop."""

import math
from collections.abc import Sequence
from typing import Any

from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job import Interval
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.log import logger

NEVER = 2**62
_SCHEDULES = {"constant_with_warmup": "constant", "reduce_lr_on_plateau": "plateau"}


def followed_metric(args: TaskArguments, known: Sequence[str]) -> tuple[str, int] | None:
    """The metric that chooses the best model, stops the run and cuts the rate; and 1 if more of it is better."""
    is_needed = args.load_best_model_at_end or args.lr_scheduler_type == "reduce_lr_on_plateau"
    if not (stated := args.metric_for_best_model or ("loss" if is_needed or args.save_strategy == "best" else None)):
        return None
    if (name := stated.removeprefix("eval_")) not in known:
        choices = listed(f"eval_{name}" for name in known)
        raise InputError(f"metric_for_best_model is {quoted(stated)}, which is not measured. Choose from {choices}.")
    rises = name != "loss" if args.greater_is_better is None else args.greater_is_better
    return name, 1 if rises else -1


def interval(strategy: str, steps: float, total_steps: int) -> Interval:
    """A number of steps below 1 is a share of the run."""
    if strategy == "steps":
        return math.ceil(steps * total_steps) if steps < 1 else int(steps)
    return "epoch" if strategy == "epoch" else NEVER


def train_section(args: TaskArguments, rows: int, workers: int, sign: int | None) -> dict[str, Any]:
    """`sign` is that of the followed metric."""
    on_device = args.per_gpu_train_batch_size or args.per_device_train_batch_size
    batch_size = on_device * args.gradient_accumulation_steps * workers
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * math.ceil(rows / batch_size))
    optimizer = args.optim.partition("_")[0]
    schedule = _SCHEDULES.get(args.lr_scheduler_type, args.lr_scheduler_type)
    warms_up = args.lr_scheduler_type in ("linear", "cosine", "constant_with_warmup")
    return {
        "max_steps": steps,
        "batch_size": batch_size,
        "micro_batch_size": on_device if args.gradient_accumulation_steps > 1 else None,
        "optimizer": optimizer,
        "learning_rate": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2) if optimizer in ("adamw", "lion") else None,
        "weight_decay": args.weight_decay,
        "max_grad_norm": args.max_grad_norm,
        "schedule": schedule,
        "warmup_steps": (args.warmup_steps or math.ceil(args.warmup_ratio * steps)) * warms_up,
        **_scheduler_keys(args, sign),
        "early_stopping": max(args.early_stopping_patience, 1) if sign else 0,
        "min_gain": args.early_stopping_threshold,
        "precision": "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32",
        "log_every": interval(args.logging_strategy, args.logging_steps, steps),
        "eval_every": interval(args.eval_strategy, args.eval_steps or args.logging_steps, steps),
        "save_every": interval(args.save_strategy, args.save_steps, steps),
    }


def _scheduler_keys(args: TaskArguments, sign: int | None) -> dict[str, Any]:
    given, keys = dict(args.lr_scheduler_kwargs) if isinstance(args.lr_scheduler_kwargs, dict) else {}, {}
    given.pop("verbose", None)
    if args.lr_scheduler_type == "reduce_lr_on_plateau":
        factor, patience = given.pop("factor", 0.1), given.pop("patience", 10)
        if not (isinstance(factor, float) and 0 < factor < 1 and isinstance(patience, int) and patience >= 0):
            raise InputError("lr_scheduler_kwargs needs a factor between 0 and 1, and a whole number as its patience.")
        # torch bears with `patience` evaluations without a gain, and cuts at the next.
        keys = {"plateau_factor": factor, "plateau_patience": patience + 1}
        if given.get("mode") == ("max" if sign == 1 else "min"):
            del given["mode"]
    if given:
        logger.warning(f"🔔 Training goes on without {listed(given)} of lr_scheduler_kwargs")
    return keys
