"""Parquet files, cut at row groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from scarabs.core.errors import InputError
from scarabs.core.storage import Place
from scarabs.data import sizes
from scarabs.data.formats.file import File, reading
from scarabs.data.source import Span

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # the other types take 8, beside any text
_PROBED_ROWS = 16
_UNSEEN_TEXT_BYTES = 1 << 14  # assumed where those rows hold no text
_BATCHES_IN_A_CHUNK = 16  # rows differ in size, so a large group is read in batches far below the limit


class ParquetFile(File):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        with self._opened() as stream:
            file = pq.ParquetFile(stream)
            self.schema, groups = file.schema_arrow, list(map(file.metadata.row_group, range(file.num_row_groups)))
        self.header, self.group_rows = self.schema.names, [group.num_rows for group in groups]
        self.group_bytes = [group.total_byte_size for group in groups]
        self.check_names()

    @contextmanager
    def _opened(self) -> Iterator[pa.NativeFile]:
        with reading(self.name), self.place.open() as stream:
            try:
                yield stream
            except OSError as error:
                if "crypt" not in str(error).lower():
                    raise
                raise InputError(
                    f"{self.name} is encrypted Parquet, and scarabs takes no keys. Save a decrypted copy of it."
                ) from None

    def is_empty(self) -> bool:
        return not any(self.group_rows)

    def row_count(self, span: Span) -> int | None:
        return sum(self.group_rows[slice(*span)])

    def spans(self) -> list[Span]:
        starts, rows, size = [0], 0, 0
        for group, count in enumerate(self.group_rows):
            if rows >= sizes.CHUNK_ROWS or size >= 4 * sizes.CHUNK_BYTES:
                starts.append(group)
                rows = size = 0
            rows, size = rows + count, size + self.group_bytes[group]
        return list(zip(starts, [*starts[1:], None], strict=True))

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        groups = [group for group in range(len(self.group_rows))[slice(*span)] if self.group_rows[group]]
        with self._opened() as stream:
            reader = _GroupReader(stream, columns)
            yield from sizes.gathered(batch for group in groups for batch in reader.batches(group))


class _GroupReader:
    """Reads a row group in batches whose decoded size is bounded. A file only states the encoded size."""

    def __init__(self, stream: pa.NativeFile, columns: Sequence[str] | None) -> None:
        self.stream, self.columns = stream, columns
        self.whole = pq.ParquetFile(stream, page_checksum_verification=True)
        self.metadata = self.whole.metadata
        paths, wanted = self.whole.reader.column_paths, set(columns or self.whole.schema_arrow.names)
        self.leaves = [leaf for leaf, path in enumerate(paths) if path[0] in wanted]
        # A footer that is followed by a signature belongs to encrypted columns. Reading one of those raises an
        # error, but asking for its metadata would end the process.
        if int.from_bytes(stream.read_at(4, stream.size() - 8), "little") > self.metadata.serialized_size:
            next(self._by_page().iter_batches(1, columns=columns), None)

    def _by_page(self, read_dictionary: list[int] | None = None) -> pq.ParquetFile:
        return pq.ParquetFile(
            self.stream,
            metadata=self.metadata,
            read_dictionary=read_dictionary,
            pre_buffer=False,
            buffer_size=1 << 20,
            page_checksum_verification=True,
        )

    def batches(self, group: int) -> Iterator[pa.RecordBatch]:
        stored = self.metadata.row_group(group)
        decoded = self._decoded_bytes(group)
        rows = stored.num_rows * sizes.CHUNK_BYTES // max(decoded, 1)
        if rows < sizes.CHUNK_ROWS and decoded > sizes.CHUNK_BYTES:
            rows //= _BATCHES_IN_A_CHUNK
        file = self.whole if stored.total_byte_size < 4 * sizes.CHUNK_BYTES else self._by_page()
        return file.iter_batches(min(max(rows, 1), sizes.CHUNK_ROWS), [group], self.columns)

    def _decoded_bytes(self, group: int) -> int:
        """A text is stored once for many rows in a dictionary, or as the start that neighbours have in common."""
        stored = self.metadata.row_group(group)
        columns = {leaf: stored.column(leaf) for leaf in self.leaves}
        texts = {leaf: column for leaf, column in columns.items() if column.physical_type == "BYTE_ARRAY"}
        in_dictionaries = {leaf for leaf, column in texts.items() if "DICTIONARY" in "".join(column.encodings)}
        probe, total = self._by_page(sorted(in_dictionaries)), 0
        for leaf, column in columns.items():
            width = max(_VALUE_BYTES.get(column.physical_type, 8), self.metadata.schema.column(leaf).length)
            if leaf in in_dictionaries or (leaf in texts and "DELTA_BYTE_ARRAY" in column.encodings):
                longest = column.total_uncompressed_size
                if column.num_values * longest > sizes.CHUNK_BYTES // len(columns):
                    longest = _longest_text(probe, group, leaf) or min(longest, _UNSEEN_TEXT_BYTES)
                width += longest
            total += column.num_values * width + column.total_uncompressed_size
        return total


def _longest_text(file: pq.ParquetFile, group: int, leaf: int) -> int:
    """Among a column's first rows, which bring its whole dictionary with them."""
    texts = next(file.reader.iter_batches(_PROBED_ROWS, [group], [leaf], use_threads=False)).column(0)
    while pa.types.is_nested(texts.type) or isinstance(texts, pa.ExtensionArray):
        texts = _inner(texts)
    return int(sizes.row_bytes(texts.dictionary if pa.types.is_dictionary(texts.type) else texts).max(initial=0))


def _inner(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return array.field(0) if pa.types.is_struct(array.type) else array.values
