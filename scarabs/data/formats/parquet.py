"""Parquet files, cut at row groups."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from scarabs.data.formats.file import File, reading
from scarabs.data.source import CHUNK_ROWS, Span, class_names_in
from scarabs.storage import Place

CHUNK_BYTES = 256 << 20  # a row may hold an image or a book


class ParquetFile(File):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        with reading(place), place.open() as stream:
            file = pq.ParquetFile(stream)
            self.schema, groups = file.schema_arrow, list(map(file.metadata.row_group, range(file.num_row_groups)))
        self.header, self.group_rows = self.schema.names, [group.num_rows for group in groups]
        row_bytes = sum(group.total_byte_size for group in groups) // max(sum(self.group_rows), 1)
        self.chunk_rows = min(CHUNK_BYTES // (row_bytes + 1) + 1, CHUNK_ROWS)
        self.check_names()

    def class_names(self, column: str) -> list[str]:
        return class_names_in(self.schema, self.own_name(column))

    def is_empty(self) -> bool:
        return not any(self.group_rows)

    def spans(self) -> list[Span]:
        starts, rows = [0], 0
        for group, count in enumerate(self.group_rows):
            if rows >= self.chunk_rows:
                starts.append(group)
                rows = 0
            rows += count
        return list(zip(starts, [*starts[1:], None], strict=True))

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        groups = list(range(len(self.group_rows))[slice(*span)])
        if not groups:
            return
        with reading(self.name), self.place.open() as stream:
            for batch in pq.ParquetFile(stream).iter_batches(self.chunk_rows, groups, columns):
                yield pa.Table.from_batches([batch])
