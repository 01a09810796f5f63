"""DeepSpeed's settings for a job, read and checked without importing it."""

from difflib import SequenceMatcher
from importlib.util import find_spec
from typing import Any

from scarabs.core.console import warn
from scarabs.core.errors import InputError, optional
from scarabs.core.job import Train
from scarabs.core.storage import Place

# The job decides these, so that a run learns the same on any engine.
_OF_THE_JOB = {
    "optimizer": "train.optimizer",
    "scheduler": "train.schedule",
    "gradient_clipping": "train.max_grad_norm",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.micro_batch_size",
    **dict.fromkeys(("bf16", "bfloat16", "fp16", "amp", "torch_autocast"), "train.precision"),
}


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    return {key: _without_auto(x) if isinstance(x, dict) else x for key, x in section.items() if x != "auto"}


def own_settings(train: Train) -> tuple[dict[str, Any], list[str]]:
    """The user's DeepSpeed JSON, without what the job decides; and a warning for each such value that it states."""
    given = train.deepspeed or {}
    if isinstance(given, str):
        try:
            given = Place.of(given).read_json()
        except (OSError, ValueError) as error:
            raise InputError(
                f"train.deepspeed is {given}, which cannot be read as JSON: {error}. Correct it."
            ) from None
    if not isinstance(given, dict) or not isinstance(given.get("zero_optimization", {}), dict):
        raise InputError("train.deepspeed must hold one JSON object, and so must its zero_optimization.")
    settings = _without_auto(given)
    stage = settings.get("zero_optimization", {}).get("stage")
    if stage not in (None, 1, 2, 3) or (stage and train.zero_stage not in (None, stage)):
        raise InputError(
            f"train.deepspeed has the ZeRO stage {stage}. Give one of 1, 2 and 3, there or in train.zero_stage."
        )
    if train.offload == "all" and stage not in (None, 3):
        raise InputError(f"train.offload=all needs ZeRO stage 3, and train.deepspeed has {stage}. Change one.")
    for key in settings.keys() - {"zero_optimization"}:
        if SequenceMatcher(None, key, "zero_optimization").ratio() > 0.85:  # DeepSpeed passes over a key that it lacks
            raise InputError(f"train.deepspeed has the key {key!r}. Did you mean 'zero_optimization'?")
    warnings = [
        f"train.deepspeed sets {key}, which is left out: {ours} decides it."
        for key, ours in _OF_THE_JOB.items()
        if settings.pop(key, None) not in (None, {})
    ]
    return settings, warnings


def uses_deepspeed(train: Train) -> bool:
    return train.engine == "deepspeed" or bool(train.zero_stage or train.offload or train.deepspeed)


def deepspeed_settings(train: Train, workers: int) -> dict[str, Any]:
    own = own_settings(train)[0]
    zero: dict[str, Any] = {"stage": train.zero_stage or (3 if train.offload == "all" else 2)}
    # DeepSpeed's own buckets take gigabytes, whatever the model's size.
    zero |= {"reduce_bucket_size": 1 << 24, "allgather_bucket_size": 1 << 24, "stage3_prefetch_bucket_size": 1 << 24}
    if train.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if train.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    return own | {
        "zero_optimization": zero | own.get("zero_optimization", {}),
        "gradient_clipping": train.max_grad_norm or 0.0,
        # Weights stay in fp32, as under DDP. DeepSpeed's bf16 mode would also round the rotary frequencies.
        "torch_autocast": {"enabled": train.precision == "bf16", "dtype": "bfloat16"},
        "managed_gradient_accumulation": False,
        "train_batch_size": workers,
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def check_deepspeed_keys(train: Train) -> None:
    stated = [f"train.{key}" for key in ("zero_stage", "offload", "deepspeed") if getattr(train, key)]
    if stated and train.engine == "ddp":
        raise InputError(f"{stated[0]} belongs to DeepSpeed, and train.engine is ddp. Remove one of them.")
    if train.offload == "all" and train.zero_stage not in (None, 3):
        raise InputError("train.offload=all moves the weights too, which needs train.zero_stage=3.")
    if uses_deepspeed(train) and train.precision == "fp16":
        raise InputError("DeepSpeed runs here in bf16 or fp32. For fp16, set train.engine=ddp.")
    if uses_deepspeed(train) and train.optimizer == "muon":
        raise InputError(
            "train.optimizer is muon, which needs whole matrices, and DeepSpeed splits them among the workers. "
            f"Remove {stated[0] if stated else 'train.engine'}, or start a run with train.optimizer=adamw."
        )


def check_deepspeed_can_start(train: Train) -> None:
    if find_spec("deepspeed") is None:
        optional("deepspeed")
    for message in own_settings(train)[1]:
        warn(message)
