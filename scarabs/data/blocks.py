"""A stream of tokens, read as blocks that run across documents and files.

The cache has one word for each token: its id, and in the top byte its share of its document's bytes.
"""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.data.cache import Split, column_matrix, matrix_column

_ID_BITS = 24


def stream_table(documents: Sequence[np.ndarray], sizes: Sequence[int]) -> pa.Table:
    words = [np.zeros(0, np.uint32)]
    for tokens, size in zip(documents, sizes, strict=True):
        shares = np.diff(np.arange(len(tokens) + 1) * size // len(tokens)).clip(max=255)
        words.append((shares << _ID_BITS | tokens).astype(np.uint32))
    return pa.table({"words": matrix_column(np.concatenate(words)[:, None])})


def _examples(runs: Sequence[np.ndarray]) -> pa.Table:
    """Each run is a block's words, after the one before them, which is only read."""
    offsets = np.cumsum([0, *map(len, runs)], dtype=np.int64)
    tokens = (np.concatenate(runs) & ((1 << _ID_BITS) - 1)).astype(np.int32)
    sizes = [int((run[1:] >> _ID_BITS).sum()) for run in runs]
    return pa.table({"tokens": pa.LargeListArray.from_arrays(offsets, tokens), "bytes": sizes})


def blocks_of(stream: pa.Table, length: int, end_token: int) -> pa.Table:
    words = np.append(np.uint32(end_token), column_matrix(stream, "words"))
    return _examples([words[start : start + length + 1] for start in range(0, len(words) - 1, length)])


class Blocks(Split):
    """Every token is a target once. With a `mix`, each entry of `data.train` is repeated until it has its share."""

    def __init__(self, stream: Split, length: int, end_token: int, mix: Sequence[float] | None) -> None:
        super().__init__(stream.folder, stream.parts)
        self.stream, self.length, self.end_token = stream, length, end_token
        tokens = [len(stream)]
        if mix:
            found = {
                entry: sum(p.rows for p in parts) for entry, parts in groupby(stream.parts, lambda part: part.entry)
            }
            if empty := [at for at in range(len(mix)) if at not in found]:
                raise InputError(f"Entry {empty[0] + 1} of data.train has no text left to train on. Remove it.")
            tokens = [found[at] for at in range(len(mix))]
        self._edges = np.cumsum([0, *tokens])
        self.own_blocks = -(-np.array(tokens) // length)
        weights = np.array(mix or [1.0])
        self.blocks = np.array([math.ceil(n - 1e-9) for n in weights * (self.own_blocks / weights).max()])
        self._firsts = np.cumsum([0, *self.blocks])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def digest(self) -> str:
        return self.stream.digest

    def take(self, rows: np.ndarray) -> pa.Table:
        entry = np.searchsorted(self._firsts, rows, side="right") - 1
        starts = self._edges[entry] + (rows - self._firsts[entry]) % self.own_blocks[entry] * self.length
        runs = self.stream.take_runs(
            np.maximum(starts - 1, 0), np.minimum(starts + self.length, self._edges[entry + 1])
        )
        words = [
            run[:, 0] if start else np.append(np.uint32(self.end_token), run)
            for start, run in zip(starts, runs, strict=True)
        ]
        return _examples(words)
