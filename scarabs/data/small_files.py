"""Many small files, handled together. A task, a chunk and a part of the cache each have a fixed cost."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from scarabs.data.sizes import decoded_bytes
from scarabs.data.source import BadValue, Chunk, Piece

FEWEST_FILES = 32
# Little enough for a large cluster to share the work, and for a worker not to wait long on an object store.
_MOST_FILES, _MOST_BYTES = 64, 2 << 20


def runs_of(pieces: Sequence[Piece]) -> list[range]:
    """The pieces' numbers, in their order. Each is alone, unless it is among many small files of one entry."""
    starts, room = list[int](), 0
    for number, piece in enumerate(pieces):
        source = piece.source
        is_one_of_many = len(pieces) >= FEWEST_FILES and piece.span == (0, None) and source.size()
        size = source.size() if is_one_of_many else _MOST_BYTES + 1
        if size > room or source.entry != pieces[number - 1].source.entry or number - starts[-1] == _MOST_FILES:
            starts.append(number)
            room = _MOST_BYTES
        room -= size
    return list(map(range, starts, [*starts[1:], len(pieces)]))


@dataclass(frozen=True)
class JoinedChunk(Chunk):
    """The rows of several pieces. Only its `table` and its `blame` hold for all of them, so it must not be cut."""

    parts: Sequence[Chunk] = ()

    def explain(self, bad: BadValue) -> str:
        starts = np.cumsum([0, *map(len, self.parts)])
        number = int(np.searchsorted(starts, bad.row, side="right")) - 1
        return self.parts[number].explain(BadValue(bad.row - starts[number], bad.problem, bad.column))


def parts_of(chunk: Chunk) -> Sequence[Chunk]:
    return chunk.parts if isinstance(chunk, JoinedChunk) else [chunk]


def joined(chunks: Iterable[tuple[str, Chunk]]) -> Iterator[tuple[str, Chunk]]:
    """Each split's rows in their order, with neighbouring small chunks as one where they are written alike."""
    waiting: dict[str, list[Chunk]] = {}
    sizes: dict[str, int] = {}
    for split, chunk in chunks:
        if split in waiting and not _are_alike(waiting[split][0], chunk):
            yield split, _as_one(waiting.pop(split))
        sizes[split] = decoded_bytes(chunk.table) + (sizes[split] if split in waiting else 0)
        waiting.setdefault(split, []).append(chunk)
        if sizes[split] > _MOST_BYTES:
            yield split, _as_one(waiting.pop(split))
    yield from ((split, _as_one(parts)) for split, parts in waiting.items())


def _are_alike(one: Chunk, other: Chunk) -> bool:
    return one.table.schema == other.table.schema and one.piece.source.notes() == other.piece.source.notes()


def _as_one(parts: list[Chunk]) -> Chunk:
    if len(parts) == 1:
        return parts[0]
    table = pa.concat_tables(part.table for part in parts)
    return JoinedChunk(table, parts[0].piece, np.concatenate([part.rows for part in parts]), parts)
