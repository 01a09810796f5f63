"""The learning rate at each step."""

import math

from scarabs.job import Train


def learning_rate(train: Train, step: int, total_steps: int, plateau_cuts: int) -> float:
    """Steps count from 0. The first warm-up step already moves the weights, and the last has the full rate."""
    rate = (train.learning_rate or 0.0) * train.plateau_factor**plateau_cuts
    if step < train.warmup_steps:
        return rate * (step + 1) / train.warmup_steps
    done = (step - train.warmup_steps) / max(total_steps - train.warmup_steps, 1)
    if train.schedule == "linear":
        return rate * (1 - done)
    if train.schedule == "cosine":
        return rate * (1 + math.cos(math.pi * done)) / 2
    return rate
