"""A vocabulary that is too large to load, as a folder of parts.

    00000.parquet, ...       the values in the order of their rows, so that Parquet's readers take the folder as a table
    _index-00000.arrow, ...  the same values with their rows, for equal ranges of their hashes, and sorted by those
    _parts.json              how many there are, and a digest of them

Opening it reads no value. The index is mapped, so a lookup reads only the pages that it needs, and all processes on a
node share those.
"""

import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core import checksums
from scarabs.core.hashing import hash_text
from scarabs.core.machine import release_mapped_pages
from scarabs.core.storage import Place
from scarabs.data.shuffle import hash_edges
from scarabs.data.source import column_of
from scarabs.data.splits import map_in_threads
from scarabs.data.values import flags
from scarabs.tables.features.vocabulary import UNKNOWN, Vocabulary, stored_table

FORMAT_VERSION = 1
INDEX = pa.schema({"key": pa.uint64(), "value": pa.large_string(), "row": pa.int32()})
_RECORD_FILE = "_parts.json"
_DIGEST = b"scarabs.digest"


def part_file(number: int) -> str:
    return f"{number:05d}.parquet"


def _index_file(number: int) -> str:
    return f"_index-{number:05d}.arrow"


def write_index(folder: Place, number: int, table: pa.Table, digest: str) -> None:
    table = table.sort_by([("key", "ascending"), ("row", "ascending")]).combine_chunks()
    schema = INDEX.with_metadata({_DIGEST: digest})
    with (folder / _index_file(number)).writing() as stream, pa.ipc.new_file(stream, schema) as writer:
        writer.write_table(table)


def rows_in_index(index: pa.Table, texts: pa.Array, hashes: np.ndarray) -> np.ndarray:
    """Fastest where `hashes` rise."""
    rows = np.full(len(texts), UNKNOWN, np.int32)
    if not len(index):
        return rows
    known_hashes, known, known_rows = index["key"].to_numpy(), column_of(index, "value"), index["row"].to_numpy()
    at = np.minimum(np.searchsorted(known_hashes, hashes), len(index) - 1)
    found = np.flatnonzero(known_hashes[at] == hashes)
    rows[found] = known_rows[at[found]]
    for collided in found[~flags(pc.equal(known.take(at[found]), texts.take(found)))]:
        same_hash = slice(at[collided], np.searchsorted(known_hashes, hashes[collided], side="right"))
        row_of = dict(zip(known[same_hash].to_pylist(), known_rows[same_hash], strict=True))
        rows[collided] = row_of.get(texts[collided].as_py(), UNKNOWN)
    return rows


class _Mapped(NamedTuple):
    content: pa.Buffer
    table: pa.Table


class PartedVocabulary:
    """It gives the same rows and the same digest as a `Vocabulary` of its values."""

    def __init__(self, folder: Place, sizes: list[int], digest: str) -> None:
        self.folder, self.sizes, self._digest = folder, sizes, digest
        self.rows = sum(sizes) + 1
        self._edges = hash_edges(len(sizes))
        self._mapped: dict[int, _Mapped] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A task gets only the folder's name, and maps what it needs."""
        return PartedVocabulary, (self.folder, self.sizes, self._digest)

    def digest(self) -> str:
        return self._digest

    def parts(self, column: str) -> Iterator[pa.Array]:
        for number in range(len(self.sizes)):
            yield column_of(stored_table(self.folder / part_file(number), [column]), column)

    def lookup(self, texts: pa.Array) -> np.ndarray:
        rows, hashes = np.full(len(texts), UNKNOWN, np.int32), hash_text(texts)
        order = np.argsort(hashes)
        for number, own in enumerate(np.split(order, np.searchsorted(hashes[order], self._edges))):
            if len(own):
                content, index = self._mapped.get(number) or self._map(number, keeps=not self.folder.is_local)
                rows[own] = rows_in_index(index, texts.take(own), hashes[own])
                release_mapped_pages(content.address, content.size)  # or the whole index would come to be resident
        return rows

    def _map(self, number: int, keeps: bool) -> _Mapped:
        file = self.folder / _index_file(number)
        try:
            mapped = _mapped(file)
        except (OSError, pa.ArrowException):
            raise checksums.refusal(file) from None
        if (mapped.table.schema.metadata or {}).get(_DIGEST) != self._digest.encode():
            raise checksums.refusal(file)
        if keeps:
            self._mapped[number] = mapped
        return mapped

    def save(self, place: Place) -> None:
        names = [file(number) for file in (part_file, _index_file) for number in range(len(self.sizes))]
        list(map_in_threads(lambda name: (self.folder / name).copy_to(place / name), names))
        record = {"format_version": FORMAT_VERSION, "sizes": self.sizes, "digest": self._digest}
        checksums.write_record(place / _RECORD_FILE, record)

    @staticmethod
    def load(folder: Place) -> "PartedVocabulary":
        if not (record := checksums.read_record(folder / _RECORD_FILE, FORMAT_VERSION, checked_from_version=1)):
            raise ValueError(f"{folder / _RECORD_FILE} cannot be read")
        vocabulary = PartedVocabulary(folder, record["sizes"], record["digest"])
        if folder.is_local:  # a mapping outlasts its file, and a later run may replace the model while it is served
            for number in range(len(vocabulary.sizes)):
                vocabulary._map(number, keeps=True)
        return vocabulary


def _mapped(file: Place) -> _Mapped:
    if not file.is_local:
        with tempfile.TemporaryDirectory() as folder:
            file.copy_to(copy := Place.of(folder) / file.name)
            return _mapped(copy)
    with pa.memory_map(file.path) as mapping:
        content = mapping.read_buffer()
    return _Mapped(content, pa.ipc.open_file(content).read_all())


AnyVocabulary = Vocabulary | PartedVocabulary


def load_vocabulary(place: Place) -> AnyVocabulary:
    return PartedVocabulary.load(place) if place.is_folder() else Vocabulary.load(place)
