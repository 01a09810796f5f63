"""The learning rate at each step."""

import math

from scarabs.core.job import Train

DECAYING = ("linear", "cosine", "wsd")  # these reach zero at the run's end, and so depend on its length
WSD_DECAY = 0.5  # the share of the steps after the warm-up over which `wsd` decays


def learning_rate(train: Train, step: int, total_steps: int, plateau_cuts: int) -> float:
    """Steps count from 0. The first warm-up step already moves the weights, and the last has the full rate."""
    rate = (train.learning_rate or 0.0) * train.plateau_factor**plateau_cuts
    warmup = train.warmup_steps or 0
    if step < warmup:
        return rate * (step + 1) / warmup
    done = (step - warmup) / max(total_steps - warmup, 1)
    if train.schedule == "linear":
        return rate * (1 - done)
    if train.schedule == "cosine":
        return rate * (1 + math.cos(math.pi * done)) / 2
    if train.schedule == "wsd":
        return rate * min((1 - done) / WSD_DECAY, 1)
    return rate
