"""Training on all the positive rows and a seeded share of the negative ones."""

from dataclasses import dataclass

import numpy as np

from scarabs.core.hashing import seeded
from scarabs.data import values
from scarabs.data.labels.binary import sides
from scarabs.data.source import Chunk, column_of, in_column


@dataclass(frozen=True)
class NegativeSampler:
    column: str
    share: float
    seed: int

    def __call__(self, chunk: Chunk, first_row: int) -> np.ndarray:
        with chunk.blame(), in_column(self.column):
            is_negative = sides(values.keys(column_of(chunk.table, self.column))) == 0
        draws = seeded(first_row + np.arange(len(chunk)), self.seed, 1)  # apart from the draws that hold rows out
        return ~is_negative | (draws / 2.0**64 < self.share)
