"""Random changes to training images. Each depends on the seed, the epoch and the row, and on nothing else."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scarabs.core.hashing import seeded

_DRAWS = 6


def augmented(pixels: Tensor, kinds: Collection[str], rows: np.ndarray, seed: int, epoch: int) -> Tensor:
    """`pixels` is (rows, channels, height, width), from 0 to 255."""
    words = seeded(rows[:, None] * _DRAWS + np.arange(_DRAWS), seed, epoch, 2)
    zoom, across, down, flip, light, contrast = torch.tensor(words / 2.0**63 - 1).float().T[..., None, None, None]
    if "crop" in kinds:  # from 85% of each side to 105%, and off centre by up to 5% of it
        scale, none = 0.95 + 0.1 * zoom, torch.zeros_like(zoom)
        moves = torch.cat([scale, none, 0.1 * across, none, scale, 0.1 * down], 1).view(-1, 2, 3)
        grid = functional.affine_grid(moves, list(pixels.shape), align_corners=False)
        pixels = functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
    if "flip" in kinds:
        pixels = torch.where(flip < 0, pixels.flip(3), pixels)
    if "colour" in kinds:
        mean = pixels.mean((1, 2, 3), keepdim=True)
        pixels = ((mean + (pixels - mean) * (1 + 0.2 * contrast)) * (1 + 0.2 * light)).clamp(0, 255)
    return pixels
