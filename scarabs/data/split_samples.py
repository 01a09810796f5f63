"""Reading a split's encoded examples in bounded memory, as a baseline does."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.data.cache import Split

_MOST_ROWS = 4096


def sample_of(split: Split, most_rows: int) -> pa.Table:
    """Evenly spaced, since a file may be sorted."""
    size = min(len(split), most_rows, _MOST_ROWS)
    return split.take(np.arange(size) * len(split) // size)


def tables_of(split: Split, most_rows: int) -> Iterator[pa.Table]:
    """All examples, in order."""
    size = min(most_rows, _MOST_ROWS)
    for start in range(0, len(split), size):
        yield split.take(np.arange(start, min(start + size, len(split))))


def cells_in(split: Split, name: str, most_rows: int) -> Iterator[Any]:
    for table in tables_of(split, most_rows):
        yield from table[name].to_pylist()
