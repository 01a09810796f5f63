"""Trains the unknown rows, by now and then giving a known id the unknown row in its place."""

from collections.abc import Iterator

import numpy as np

from scarabs.core.hashing import seeded
from scarabs.tables.features.encoder import TableEncoder, tables_of_slots
from scarabs.tables.features.parted_vocabulary import AnyVocabulary
from scarabs.tables.features.row_arrays import row_array
from scarabs.tables.features.vocabulary import UNKNOWN

# An id seen n times is also dropped with the chance RARITY / (RARITY + n), as in Kiperwasser and Goldberg 2016.
# New ids resemble rare ones, and a rare id's own row can do little but memorise its few labels.
RARITY = 1.0
# A column with fewer values seldom meets a new one.
_OPEN_ENDED = 32


def _thresholds(vocabulary: AnyVocabulary, rate: float) -> Iterator[np.ndarray]:
    floor = rate if vocabulary.rows > _OPEN_ENDED else rate / 10
    yield np.zeros(2)  # for padding, whose id is -1, and for the unknown row
    for counts in vocabulary.parts("count"):
        chances = floor + (1 - floor) * RARITY / (RARITY + counts.to_numpy())
        yield (chances * 0xFFFF).round()


class IdDropout:
    def __init__(self, encoder: TableEncoder, rate: float, seed: int) -> None:
        layout, self.seed = encoder.layout(), seed
        vocabularies, starts, size = [], {}, 0
        for index, table in enumerate(layout["tables"]):
            if vocabulary := encoder.vocabulary_of(table):
                vocabularies.append(vocabulary)
                starts[index], size = size + 1, size + 1 + vocabulary.rows
        slots = tables_of_slots(layout["fields"])
        self.slots = np.array([slot for slot, table in enumerate(slots) if table in starts], np.intp)
        self.starts = np.array([starts[table] for table in slots if table in starts], np.intp)
        blocks = (block for vocabulary in vocabularies for block in _thresholds(vocabulary, rate))
        self.thresholds = row_array(blocks, np.uint16, [encoder], f"id dropout {rate}")

    def __call__(self, ids: np.ndarray, rows: np.ndarray, epoch: int) -> None:
        """Drop ids in place. `rows` are the examples' numbers in the split."""
        # Each hashed word gives four 16-bit draws.
        words = -(-len(self.slots) // 4)
        draws = seeded(rows[:, None] * words + np.arange(words), self.seed, epoch).view(np.uint16)
        hit = draws[:, : len(self.slots)] < self.thresholds.take(ids.take(self.slots, axis=1) + self.starts)
        row, slot = np.divmod(np.flatnonzero(hit), len(self.slots))
        ids[row, self.slots[slot]] = UNKNOWN
