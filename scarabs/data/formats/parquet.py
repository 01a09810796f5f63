"""Parquet files, cut at row groups."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from scarabs.data.formats.file import File, reading
from scarabs.data.source import CHUNK_ROWS, Span
from scarabs.storage import Place


class ParquetFile(File):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        with reading(place), place.open() as stream:
            file = pq.ParquetFile(stream)
            self.columns = file.schema_arrow.names
            self.group_rows = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        self.check_names()

    def is_empty(self) -> bool:
        return not any(self.group_rows)

    def spans(self) -> list[Span]:
        starts, rows = [0], 0
        for group, count in enumerate(self.group_rows):
            if rows >= CHUNK_ROWS:
                starts.append(group)
                rows = 0
            rows += count
        return list(zip(starts, [*starts[1:], None], strict=True))

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        groups = list(range(len(self.group_rows))[slice(*span)])
        if not groups:
            return
        with reading(self.name), self.place.open() as stream:
            for batch in pq.ParquetFile(stream).iter_batches(CHUNK_ROWS, groups, columns):
                yield pa.Table.from_batches([batch])
