"""From the files of a side table to its parts in a store. No process holds more than one part."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.arrays import first_of_group
from scarabs.core.errors import InputError, counted, listed, quoted
from scarabs.core.job import Join
from scarabs.core.storage import Place
from scarabs.data import shuffle, values
from scarabs.data.inputs import cut_into_pieces
from scarabs.data.source import OWN_NOTES, Chunk, Piece, Source, column_of, with_columns
from scarabs.data.splits import Mapper
from scarabs.tables.events import index
from scarabs.tables.events.files import StoredFile
from scarabs.tables.events.log import Clock
from scarabs.tables.events.side_table import SidePart, SideTable, as_text, described_key, plainly

PART_BYTES = 64 << 20
_RECORD = [("key", pa.uint64()), ("time", pa.float64()), ("piece", pa.int32()), ("row", pa.int64())]


@dataclass(frozen=True)
class _Reader:
    join: Join
    names: Mapping[str, str]  # for each column that is kept, its name among the events' columns
    clock: Clock
    rewrites_plainly: bool  # where its files do not write numbers alike

    def chunks(self, piece: Piece) -> Iterator[Chunk]:
        wanted = [*self.join.keys.values(), *filter(None, [self.join.time]), *self.names]
        return piece.chunks(list(dict.fromkeys(wanted)), skip_blank_rows=True)

    def array(self, chunk: Chunk, name: str) -> pa.Array:
        table = with_columns(chunk.table, [name])
        array = plainly(table, name) if self.rewrites_plainly else column_of(table, name)
        if values.is_list(array.type) and pa.types.is_dictionary(array.type.value_type):
            return array.cast(pa.large_list(array.type.value_type.value_type))
        return array


def build_side_table(
    join: Join,
    sources: Sequence[Source],
    names: Mapping[str, str],
    clock: Clock,
    folder: Place,
    scratch: Place,
    mapper: Mapper,
) -> tuple[SideTable, list[str]]:
    """Also gives what the user should be told. `clock` is that of the events."""
    pieces, notes = cut_into_pieces(sources), [source.notes() for source in sources]
    own_clock = Clock.of(pieces, join.time) if join.time else clock
    if own_clock.is_calendar != clock.is_calendar:
        kinds = ("times", "plain numbers") if own_clock.is_calendar else ("plain numbers", "times")
        raise InputError(
            f"{sources[0].name} has {kinds[0]} in {quoted(join.time)}, and the events {kinds[1]}. Write both alike."
        )
    reader = _Reader(join, names, own_clock, any(own != notes[0] for own in notes))
    types = defaultdict[str, set[pa.DataType]](set)
    for found in mapper(partial(_types_in, reader), pieces):
        for name, kind in found:
            types[name].add(kind)
    own_notes = {OWN_NOTES: ""} | ({} if reader.rewrites_plainly else notes[0])
    fields = [pa.field(new, _common_type(types[name]), metadata=own_notes) for name, new in names.items()]
    # Its own columns go by their places, since one of them may be named `key`.
    schema = pa.schema([*_RECORD, *((str(place), field.type) for place, field in enumerate(fields))])

    spilled = list(mapper(partial(_spill, reader, schema, scratch), list(enumerate(pieces))))
    spills = [one for own, _, _ in spilled for one in own]
    rows, size = shuffle.count_rows(spills), sum(size for _, size, _ in spilled)
    ranges = index.ranges_of(spills, max(-(-rows // index.PART_ROWS), -(-size // PART_BYTES), 1), mapper)
    parts = []
    for part in list(mapper(partial(_write_part, schema, fields, folder), ranges)):
        if isinstance(part, _Repeat):
            raise _refusal(reader, pieces, part)
        parts.append(SidePart(part))
    table = SideTable(list(join.keys), list(names.values()), bool(join.time), 2 * size // max(rows, 1), parts)
    if keyless := sum(count for _, _, count in spilled):
        return table, [f"{sources[0].name} has {counted(keyless, 'row')} without a key, which no event can match."]
    return table, []


def _types_in(reader: _Reader, piece: Piece) -> set[tuple[str, pa.DataType]]:
    found, source = set(), piece.source
    for chunk in reader.chunks(piece):
        if not reader.join.columns and (late := set(chunk.table.column_names).difference(source.columns)):
            raise InputError(
                f"{source.name} has the keys {listed(sorted(late))} only in later rows. List the ones to join in "
                "that entry of data.join, under columns."
            )
        found |= {(name, reader.array(chunk, name).type) for name in reader.names}
    return found


def _common_type(kinds: set[pa.DataType]) -> pa.DataType:
    kinds = kinds - {pa.null()}
    if len(kinds) == 1:
        return next(iter(kinds))
    if kinds and all(map(pa.types.is_nested, kinds)):
        with suppress(pa.ArrowException):
            schemas = [pa.schema({"": kind}) for kind in sorted(kinds, key=str)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return pa.large_string()


def _spill(
    reader: _Reader, schema: pa.Schema, scratch: Place, numbered: tuple[int, Piece]
) -> tuple[list[shuffle.Spill], int, int]:
    """Also gives their bytes, and the number of rows without a key."""
    (number, piece), join = numbered, reader.join
    spills, size, keyless = [], 0, 0
    for chunk in reader.chunks(piece):
        with chunk.blame():
            keys = index.keys_of(chunk.table, list(join.keys.values()))
            times = reader.clock.read_all(chunk.table, join.time) if join.time else np.zeros(len(chunk))
        arrays = [keys, times, np.full(len(chunk), number, np.int32), chunk.rows]
        for name, kind in zip(reader.names, schema.types[len(_RECORD) :], strict=True):
            array = reader.array(chunk, name)
            arrays.append(as_text(array) if kind == pa.large_string() else array.cast(kind))
        table = pa.table(arrays, schema=schema).filter(keys != index.NO_KEY)
        spills += shuffle.spill(scratch, table)
        size, keyless = size + table.nbytes, keyless + len(chunk) - len(table)
    return spills, size, keyless


class _Repeat(NamedTuple):
    """Two rows with the same key and time, each as its piece and its place there."""

    first: tuple[int, int]
    second: tuple[int, int]


def _write_part(
    schema: pa.Schema, fields: Sequence[pa.Field], folder: Place, part: shuffle.Range
) -> StoredFile | _Repeat:
    table = index.gathered(part, schema)
    keys, times, pieces, rows = (table[name].to_numpy() for name, _ in _RECORD)
    order = np.lexsort((rows, pieces, times, keys))
    if len(repeats := np.flatnonzero(~first_of_group(keys[order], times[order]))):
        at = repeats[np.lexsort((rows[order[repeats]], pieces[order[repeats]]))[0]]
        return _Repeat(*((int(pieces[row]), int(rows[row])) for row in order[at - 1 : at + 1]))
    columns = index.index_columns(keys[order], times[order])
    places = pa.array(np.append(0, order), mask=np.arange(len(order) + 1) == 0)
    arrays = [*columns.values(), *(pc.take(array, places) for array in table.columns[len(_RECORD) :])]
    stored = pa.schema([*(pa.field(name, array.type) for name, array in columns.items()), *fields])
    return StoredFile.write(folder, pa.Table.from_arrays(arrays, schema=stored))


def _refusal(reader: _Reader, pieces: Sequence[Piece], repeat: _Repeat) -> InputError:
    (number, row), join = repeat.second, reader.join
    chunk = next(chunk for chunk in reader.chunks(pieces[number]) if row in chunk.rows)
    key = described_key(chunk.select(chunk.rows == row).table, list(join.keys.values()))
    places = " and in ".join(pieces[number].locate(row) for number, row in repeat)
    if join.time:
        return InputError(f"A side table has {key} twice with the same {quoted(join.time)}: in {places}. Keep one.")
    return InputError(
        f"A side table has {key} twice: in {places}. Keep one row for each key or, if the rows are versions of it, "
        "name their time column in that entry of data.join, as in time: updated_at."
    )
