"""How the default click model trains on many rows, where the time to a good model matters.

Muon, a normalised input and averaged weights need a third of AdamW's epochs there. A small log is overfitted within a
few epochs either way, and Muon's steps would only cost more.
"""

import math
from typing import Any

from scarabs.core.job import Job

FROM_ROWS = 100_000
CONFIG = {"embedding_size": 16, "hidden_units": [400, 200], "input_norm": True}
_BATCH_SIZE, _RATE = 2048, 3e-3
# A job that states one of these has been tuned for AdamW.
_TUNED_KEYS = ("batch_size", "learning_rate", "betas", "weight_decay", "schedule", "embedding_l2", "average_weights")


def is_untuned(job: Job) -> bool:
    has_default_model = job.task == "ctr" and not (job.model.name or job.model.config)
    is_dense = job.train.embedding_update != "lazy"  # or the table could not be averaged
    return has_default_model and is_dense and all(getattr(job.train, key) is None for key in _TUNED_KEYS)


def step_defaults(job: Job, examples: int) -> dict[str, Any]:
    batch_size = job.train.batch_size or _BATCH_SIZE
    # The weights forget in about an epoch (Wang and Aitchison 2024), so more rows need less decay.
    steps_remembered = max(examples / batch_size, 100)
    return {
        "batch_size": batch_size,
        "learning_rate": _RATE,
        "weight_decay": float(f"{1 / (_RATE * steps_remembered):.2g}"),
        "average_weights": 0.3,
    }


def loop_defaults(job: Job, examples: int) -> dict[str, Any]:
    train = job.train
    defaults: dict[str, Any] = {"schedule": "linear"}
    if train.epochs is None and train.max_steps is None:
        defaults["epochs"] = min(max(math.floor(480 / examples ** (1 / 3)), 4), 8)
    return defaults
