"""Pieces that are parsed once for all the passes over them: small ones stay in memory, and large ones on a disk."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.storage import Place
from scarabs.data.formats.delimited import DelimitedFile
from scarabs.data.formats.file import File
from scarabs.data.source import Chunk, Piece

SMALL_FILE_BYTES, _MOST_HELD_BYTES = 1 << 18, 64 << 20
LARGE_FILE_BYTES = 8 << 20
# The copies take about half the room of their text, and the encoded rows about as much as it.
_ROOM_FOR_A_BYTE = 8


def parsed_once(pieces: Sequence[Piece], folder: Place) -> list[Piece]:
    """Their chunks may have dictionaries in place of texts. The copies in `folder` are the caller's to remove."""
    sources = dict.fromkeys(piece.source for piece in pieces)
    small = {source for source in sources if isinstance(source, File) and source.size() <= SMALL_FILE_BYTES}
    large = {source for source in sources if isinstance(source, DelimitedFile) and source.size() > LARGE_FILE_BYTES}
    if large and not _has_room(folder, _ROOM_FOR_A_BYTE * sum(source.text_bytes() for source in large)):
        large.clear()
    found = list(pieces)
    for number, piece in enumerate(pieces):
        if piece.source in large:
            found[number] = _CopiedPiece(piece.source, piece.span, file=folder / str(number))
        elif piece.source in small:
            found[number] = _HeldPiece(piece.source, piece.span, most_bytes=_MOST_HELD_BYTES // len(small))
    return found


def without_copy(piece: Piece) -> Piece:
    """For a look at its first rows, which would not finish a copy."""
    return Piece(piece.source, piece.span) if isinstance(piece, _CopiedPiece) else piece


def _has_room(folder: Place, size: int) -> bool:
    """Sending a copy to an object store would take longer than parsing the text again."""
    if not folder.is_local:
        return False
    while not folder.exists():
        folder = folder.parent
    return shutil.disk_usage(folder.path).free > size


@dataclass(frozen=True, kw_only=True)
class _HeldPiece(Piece):
    most_bytes: int
    held: list[Chunk] = field(default_factory=list, compare=False)  # one at most

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"held": []}

    def rows_to_learn(self, columns: Sequence[str] | None) -> Iterator[Chunk]:
        if self.held and columns and set(columns) <= set(self.held[0].table.column_names):
            yield replace(self.held[0], piece=self)
            return
        count = 0
        for chunk in super().rows_to_learn(columns):
            count += 1
            yield chunk
        if count == 1 and chunk.table.get_total_buffer_size() <= self.most_bytes:
            self.held[:] = [replace(chunk, piece=Piece(self.source, self.span))]  # a cycle would keep its memory


@dataclass(frozen=True, kw_only=True)
class _CopiedPiece(Piece):
    """Its copy holds each column's distinct texts once, so later passes need not find those either."""

    file: Place

    def rows_to_learn(self, columns: Sequence[str] | None) -> Iterator[Chunk]:
        if self.file.exists():
            yield from self._read_copy()
            return
        with self.file.writing() as stream:  # a pass that ends early leaves no file
            for chunk in super().rows_to_learn(columns):
                table = _with_dictionaries(chunk.table)
                stored = table.append_column("", pa.array(chunk.rows))  # no column of a file has that name
                with pa.ipc.new_stream(stream, stored.schema) as writer:
                    writer.write_table(stored)
                chunk = replace(chunk, table=table)  # which frees the texts
                yield chunk

    def _read_copy(self) -> Iterator[Chunk]:
        with self.file.open() as stream:
            while stream.tell() < stream.size():
                stored = pa.ipc.open_stream(stream).read_all()
                yield Chunk(stored.drop_columns(""), self, stored[""].to_numpy())


def _with_dictionaries(table: pa.Table) -> pa.Table:
    columns = [_as_dictionary(column) for column in table.columns]
    return pa.table(columns, table.column_names, metadata=table.schema.metadata)


def _as_dictionary(column: pa.ChunkedArray) -> pa.Array:
    if not len(column):
        return column.combine_chunks()
    parts = column.dictionary_encode(null_encoding="encode").chunks  # which all have one dictionary
    texts, codes = parts[0].dictionary, pa.concat_arrays([part.indices for part in parts]).to_numpy()
    return pa.DictionaryArray.from_arrays(codes.astype(np.min_scalar_type(-len(texts))), texts, safe=False)
