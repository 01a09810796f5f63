"""A few raw rows with their encoding, which the cache keeps for the proof of a saved model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core import checksums
from scarabs.core.storage import Place
from scarabs.data.cache import DamagedCache
from scarabs.data.source import Chunk, Piece, Source, Span, without_dictionaries
from scarabs.data.splits import Share
from scarabs.training.tasks.encoder import Encoder

# So few that scoring them at each new best costs nothing that a run would notice.
EXAMPLES = {"tables": 256, "records": 8, "images": 8, "documents": 2}
_RAW_FILE, _EXAMPLES_FILE = "sample-raw.arrow", "sample-examples.arrow"
_SOURCE = b"scarabs.source"


class _Excerpt(Source):
    """Rows of a source, without the rest of it, which may be a whole table in memory."""

    def __init__(self, table: pa.Table, source: Source) -> None:
        self.table, self.header = table, table.column_names
        self.name, self.folder, self.is_delimited = source.name, source.folder, source.is_delimited

    def stamp(self) -> Any:
        return None

    def spans(self) -> list[Span]:
        return [(0, None)]

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        yield self.table


@dataclass(frozen=True)
class Sample:
    raw: Chunk
    examples: pa.Table  # as the preprocessing encoded them before it was ever saved


def examples_from(encoder: Encoder, raw: Chunk) -> pa.Table:
    present = set(raw.table.column_names)
    absent = [name for name in encoder.columns(labelled=True) if name not in present]
    encoded = encoder.encode(encoder.completed(raw, absent), "score")
    examples = encoder.examples_of(encoded) if len(encoded) else encoded
    return examples.slice(0, EXAMPLES[encoder.reads]).replace_schema_metadata()


def save_sample(encoder: Encoder, shares: Sequence[Share], split: str, folder: Place) -> None:
    """One of the `shares` is known to give examples of this split."""
    for share in shares:
        if sample := _sample_of(encoder, share, split):
            _write(sample.raw.table, folder / _RAW_FILE)
            _write(sample.examples, folder / _EXAMPLES_FILE)
            return


def _sample_of(encoder: Encoder, share: Share, split: str) -> Sample | None:
    source = share.piece.source
    columns = encoder.labelled_columns(source)
    # The proof looks these up as `predict` does. A training row sees fewer events than that, so it keeps its own.
    looked_up = source.additions.columns.keys() & encoder.columns(labelled=True) if split != "train" else ()
    for whole in (chunk for name, chunk in share.chunks(columns) if name == split):
        for raw in map(encoder.shortened, whole.cut(EXAMPLES[encoder.reads])):
            if len(examples := examples_from(encoder, raw)):
                kept = set(raw.table.column_names).difference(looked_up)
                table = raw.table.select([name for name in dict.fromkeys(columns) if name in kept])
                table = without_dictionaries(table)  # which hold the texts of other rows too
                notes = (table.schema.metadata or {}) | {_SOURCE: source.name.encode(errors="replace")}
                return Sample(replace(raw, table=table.replace_schema_metadata(notes)), examples)
    return None


def load_sample(folder: Place, sources: Sequence[Source]) -> Sample:
    if damaged := checksums.damaged_file(folder):
        raise DamagedCache(damaged)
    table, examples = _read(folder / _RAW_FILE), _read(folder / _EXAMPLES_FILE)
    name = table.schema.metadata[_SOURCE]
    source = next((one for one in sources if one.name.encode(errors="replace") == name), sources[0])
    return Sample(Chunk(table, Piece(_Excerpt(table, source)), np.arange(len(table))), examples)


def _write(table: pa.Table, file: Place) -> None:
    with file.writing() as stream, pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)


def _read(file: Place) -> pa.Table:
    return pa.ipc.open_stream(file.read_bytes()).read_all()
