"""Arrow files and streams, which Feather files are too, and ORC files."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from scarabs.core.storage import Place
from scarabs.data.formats.file import File, reading
from scarabs.data.sizes import gathered
from scarabs.data.source import Span


class ArrowFile(File):
    def __init__(self, place: Place, is_stream: bool) -> None:
        super().__init__(place)
        self.is_stream = is_stream
        with reading(place), place.open() as stream:
            self.schema = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(stream).schema
        self.header = self.schema.names
        self.check_names()

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        options = pa.ipc.IpcReadOptions(included_fields=[self.header.index(name) for name in columns or self.header])
        with reading(self.name), self.place.open() as stream:
            if self.is_stream:
                batches = pa.ipc.open_stream(stream, options=options)
            else:
                file = pa.ipc.open_file(stream, options=options)
                batches = map(file.get_batch, range(file.num_record_batches))
            for table in gathered(batches):
                table.validate(full=True)  # Arrow trusts the offsets in such a file
                yield table


class OrcFile(File):
    def __init__(self, place: Place) -> None:
        from pyarrow import orc

        super().__init__(place)
        with reading(place), place.open() as stream:
            file = orc.ORCFile(stream)
            self.header, self.rows = file.schema.names, file.nrows
        self.check_names()

    def is_empty(self) -> bool:
        return not self.rows

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        from pyarrow import dataset

        with reading(self.name), self.place.open() as stream:
            # A whole stripe may be far larger once its dictionaries are decoded.
            batches = (
                dataset.OrcFileFormat()
                .make_fragment(stream)
                .to_batches(columns=list(columns or self.header), batch_size=1024, batch_readahead=1, use_threads=False)
            )
            yield from gathered(batches)
