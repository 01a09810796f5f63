"""Which rows make each batch: a function of the seed and the step, and never of the workers.

Each epoch, blocks of neighbouring rows are shuffled and dealt to a fixed number of lanes. A lane shuffles its
rows within a window of steps, and a batch takes an equal slice of every lane. So a batch mixes thousands of
places in the input, and a worker, whose share of a batch is a run of lanes, reads about its own share of the rows.

Checkpoints store only the step. Changing anything here changes the batches of a continued run.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from scarabs.core.hashing import shuffled

LANES = 64
BLOCKS_IN_A_LANE_WINDOW = 32
WINDOW_ROWS = 1 << 20


def cut(size: int, parts: int) -> np.ndarray:
    """The edges of `parts` nearly equal runs."""
    return np.arange(parts + 1) * size // parts


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    seed: int
    window_rows: int = WINDOW_ROWS

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    @property
    def window_steps(self) -> int:
        return max(1, self.window_rows // self.batch_size)

    def size_of(self, step: int) -> int:
        """The size of a batch, counting steps from 0. An epoch's last one takes what is left."""
        return min(self.batch_size, self.rows - step % self.steps_per_epoch * self.batch_size)

    def window_start(self, step: int) -> int:
        return step - step % self.steps_per_epoch % self.window_steps

    def window_end(self, step: int) -> int:
        """The first step of the next window."""
        epoch, position = divmod(step, self.steps_per_epoch)
        end = (position // self.window_steps + 1) * self.window_steps
        return epoch * self.steps_per_epoch + min(end, self.steps_per_epoch)

    def window(self, step: int) -> list[np.ndarray]:
        """The rows of each batch from `step` to the end of its window."""
        epoch, position = divmod(step, self.steps_per_epoch)
        first = position // self.window_steps * self.window_steps
        end = self.window_end(step) - epoch * self.steps_per_epoch
        lanes = min(LANES, self.batch_size)
        full_steps, left_over = divmod(self.rows, self.batch_size)
        widths, last_widths = np.diff(cut(self.batch_size, lanes)), np.diff(cut(left_over, lanes))
        lane_starts = np.cumsum([0, *(full_steps * widths + last_widths)])
        steps = min(end, full_steps) - first
        full, last = [], []
        for lane in range(lanes):
            body = steps * widths[lane]
            count = body + (last_widths[lane] if end > full_steps else 0)
            places = lane_starts[lane] + first * widths[lane] + shuffled(count, self.seed, epoch, first, lane)
            rows = self._rows_at(places, epoch)
            full.append(rows[:body].reshape(steps, widths[lane]))
            last.append(rows[body:])
        batches = list(np.hstack(full)) + ([np.concatenate(last)] if end > full_steps else [])
        return batches[position - first :]

    def _rows_at(self, places: np.ndarray, epoch: int) -> np.ndarray:
        """The rows at these places of the epoch's run of shuffled blocks."""
        size = max(1, min(self.rows, self.window_rows) // (LANES * BLOCKS_IN_A_LANE_WINDOW))
        blocks, starts = _shuffled_blocks(self.rows, size, self.seed, epoch)
        index = np.searchsorted(starts, places, side="right") - 1
        return blocks[index] * size + places - starts[index]


@lru_cache(maxsize=1)
def _shuffled_blocks(rows: int, size: int, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
    blocks = shuffled(math.ceil(rows / size), seed, epoch)
    sizes = np.minimum(size, rows - blocks * size)
    return blocks, np.cumsum(sizes) - sizes
