"""How the default click model trains.

Muon, a normalised input and averaged weights need a third of AdamW's epochs. They also learn what only a pair of ids
tells, such as who chooses what, where AdamW's embeddings shrink to nothing under their penalty. A tiny log is
overfitted within a few epochs either way, and Muon's steps would only cost more.
"""

import math
from typing import Any

from scarabs.core.job import Job

FROM_ROWS = 5_000
CONFIG = {"embedding_size": 16, "hidden_units": [400, 200], "input_norm": True}
_LARGEST_BATCH, _STEPS_IN_AN_EPOCH, _RATE = 2048, 60, 3e-3
_ENOUGH_STEPS, _MOST_EPOCHS = 400, 100


def is_untuned(job: Job) -> bool:
    """A stated rate or betas are meant for AdamW. Batch norm's statistics would not suit the averaged weights."""
    has_default_model = job.task == "ctr" and not (job.model.name or job.model.config.get("batch_norm"))
    return has_default_model and job.train.learning_rate is None and job.train.betas is None


def _batch_size(examples: int) -> int:
    return min(2 ** int(math.log2(max(examples / _STEPS_IN_AN_EPOCH, 32))), _LARGEST_BATCH)


def step_defaults(job: Job, examples: int) -> dict[str, Any]:
    batch_size = job.train.batch_size or _batch_size(examples)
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
        epochs = min(max(math.floor(480 / examples ** (1 / 3)), 4), 8)
        # Larger batches must not leave a small log too few steps.
        usual = _batch_size(examples)
        steps = min(epochs * examples // usual, _ENOUGH_STEPS)
        defaults["epochs"] = min(max(steps * (train.batch_size or usual) // examples, epochs), _MOST_EPOCHS)
    return defaults
