"""Looking up the rows of a whole job, in memory that grows with neither the log nor the store.

Each row's key and moment go to the part of the store that has the key, and the answer comes back under the row's
address. A share is then its own piece of input, with the answers beside it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.storage import Place
from scarabs.data import shuffle
from scarabs.data.source import Chunk, column_of
from scarabs.data.splits import Mapper, Share
from scarabs.tables.events import index
from scarabs.tables.events.index import TASK_BYTES, Lookup, Questions
from scarabs.tables.events.negatives import NegativeLookup, with_negatives
from scarabs.tables.events.side_table import beside
from scarabs.tables.events.store import Events

_ROW_BITS = 40  # of an address. The bit above them is set for a row that is not trained on
_FEW_FILES = 4  # which a share reads as they are


class _Both(NamedTuple):
    """One lookup, as training rows see it and as the others do."""

    trained: Lookup
    scored: Lookup


class Matches(NamedTuple):
    asked: int = 0
    unmatched: int = 0
    first: int | None = None  # the address of the first row that is unmatched

    def merged(self, other: "Matches") -> "Matches":
        first = min((own.first for own in (self, other) if own.first is not None), default=None)
        return Matches(self.asked + other.asked, self.unmatched + other.unmatched, first)


class _Answered(NamedTuple):
    columns: Sequence[str]
    schema: pa.Schema
    spills: Sequence[shuffle.Spill]

    def read(self, addresses: np.ndarray) -> pa.Table:
        """For neighbouring rows of one share and split."""
        part = shuffle.ranges_between(self.spills, np.array([addresses[0], addresses[-1] + 1]))[1].table()
        order = np.argsort(part["key"].to_numpy(), kind="stable")
        assert len(order) == len(addresses)
        return pa.Table.from_arrays(part.take(order).columns[1:], schema=self.schema)


@dataclass(frozen=True)
class EventShare(Share):
    number: int = 0
    negatives: _Answered | None = None
    answered: Sequence[_Answered] = ()

    def chunks(self, columns: Sequence[str], counted: Counter[str] | None = None) -> Iterator[tuple[str, Chunk]]:
        events, wanted = self.events, set(columns)
        own = [*columns, events.log.item, events.negatives.label] if self.negatives else columns
        for split, whole in super().chunks(own, counted):
            for chunk in whole.cut(events.rows_at_once):
                if self.negatives:
                    drawn = column_of(self.negatives.read(self.addresses(split, chunk)), "drawn")
                    chunk = with_negatives(chunk, drawn, events.log, events.negatives.label)
                addresses = self.addresses(split, chunk)
                found = [one.read(addresses) for one in self.answered if wanted.intersection(one.columns)]
                yield split, replace(chunk, table=beside(chunk.table, found)) if found else chunk

    def addresses(self, split: str, chunk: Chunk) -> np.ndarray:
        """They rise within a share and split, and leave room for the negatives that follow a row."""
        slots = np.arange(len(chunk)) - np.searchsorted(chunk.rows, chunk.rows)
        return ((2 * self.number + (split != "train")) << _ROW_BITS) + chunk.rows * self.events.room + slots


def row_at(address: int, shares: Sequence[EventShare], columns: Sequence[str]) -> Chunk:
    share = shares[address >> _ROW_BITS + 1]
    rows = (chunk.select(share.addresses(split, chunk) == address) for split, chunk in share.chunks(columns))
    return next(filter(len, rows))


def looked_up(
    events: Events, shares: Sequence[Share], scratch: Place, mapper: Mapper
) -> tuple[list[EventShare], list[Matches]]:
    """Shares with negatives and looked-up columns, and how the rows matched in each lookup."""
    kept = [field.name for field in fields(Share) if field.name != "events"]
    own = [EventShare(**{name: getattr(share, name) for name in kept}, events=events) for share in shares]
    own = [replace(share, number=number) for number, share in enumerate(own)]
    if events.negatives:
        both = _Both(*(events.negative_lookup(hides_held_out, mapper) for hides_held_out in (True, False)))
        (drawn,), _ = _answered([both], own, scratch, mapper)
        own = [replace(share, negatives=drawn) for share in own]
    lookups = [_Both(*pair) for pair in zip(events.trained().lookups, events.lookups, strict=True)]
    answered, tallies = _answered(lookups, own, scratch, mapper) if lookups else ([], [])
    return [replace(share, answered=answered) for share in own], tallies


def _answered(
    lookups: Sequence[_Both], shares: Sequence[EventShare], scratch: Place, mapper: Mapper
) -> tuple[list[_Answered], list[Matches]]:
    # A side table and the past may have the same key, and are then asked the same questions.
    keys = list(dict.fromkeys(tuple(both.scored.key_columns) for both in lookups))
    asked: dict[tuple[str, ...], list[shuffle.Spill]] = {key: [] for key in keys}
    with_items = isinstance(lookups[0].scored, NegativeLookup)
    for found in mapper(partial(_ask, keys, with_items, scratch), shares):
        for key, spills in zip(keys, found, strict=True):
            asked[key] += spills
    asked = {key: shuffle.consolidated(spills, mapper) for key, spills in asked.items()}
    answered, tallies = [], []
    for both in lookups:
        questions = asked[tuple(both.scored.key_columns)]
        rows = max(TASK_BYTES // max(both.scored.row_bytes, 1), 1)
        tasks = _tasks(questions, both.scored.part_count, min(rows, index.PART_ROWS))
        spills, tally, schema = [], Matches(), None
        for own, own_schema, counted in mapper(partial(_answer, both, rows, scratch), tasks):
            spills, schema, tally = spills + own, schema or own_schema, tally.merged(counted)
        if len(spills) > _FEW_FILES:  # or each share would read a little too much from every one of them
            spills = shuffle.in_order(spills, mapper, min(rows, index.PART_ROWS))
        answered.append(_Answered(both.scored.columns, schema, spills))
        tallies.append(tally)
    shuffle.discard([one for spills in asked.values() for one in spills])
    return answered, tallies


def _tasks(questions: Sequence[shuffle.Spill], parts: int, rows: int) -> list[shuffle.Range]:
    """Each asks one part. A small table has one part, and may be asked by very many rows."""
    if not questions:
        return []
    edges = np.union1d(shuffle.hash_edges(parts), shuffle.even_edges(questions, 2 * rows))
    return [part for part in shuffle.ranges_between(questions, edges) if part.stretches]


def _ask(
    keys: Sequence[Sequence[str]], with_items: bool, scratch: Place, share: EventShare
) -> list[list[shuffle.Spill]]:
    events, spills = share.events, [list[shuffle.Spill]() for _ in keys]
    held: list[list[pa.Table]] = [[] for _ in keys]
    for split, chunk in share.chunks(events.input_columns):
        addresses = share.addresses(split, chunk)
        for key, tables, own in zip(keys, held, spills, strict=True):
            with chunk.blame():
                found = events.questions(chunk.table, key, with_items)
            asked = {name: column for name, column in found._asdict().items() if column is not None}
            tables.append(pa.table({"key": events.routes(key, found), "address": addresses, **asked}))
            if sum(map(len, tables)) >= index.PART_ROWS:
                own.extend(shuffle.flushed(scratch, tables))
    return [own + shuffle.flushed(scratch, tables) for own, tables in zip(spills, held, strict=True)]


def _answer(
    both: _Both, rows: int, scratch: Place, part: shuffle.Range
) -> tuple[list[shuffle.Spill], pa.Schema | None, Matches]:
    both = deepcopy(both)  # so that what it maps is given back after this task
    spills, schema, tally = [], None, Matches()
    for batch in _batches(part, rows):
        # In the store's own order, the searches stay within the processor's cache.
        table = batch.take(index.order_by(batch["keys"].to_numpy(), batch["moments"].to_numpy()))
        addresses = table["address"].to_numpy()
        is_scored, answers = (addresses >> _ROW_BITS & 1).astype(bool), []
        for lookup, chosen in (both.trained, ~is_scored), (both.scored, is_scored):
            if chosen.any():
                asked = [table[name].to_numpy()[chosen] for name in Questions._fields if name in table.column_names]
                found, unmatched = lookup.answer(Questions(*asked))
                first = int(addresses[chosen][unmatched].min()) if len(unmatched) else None
                tally = tally.merged(Matches(len(found), len(unmatched), first))
                # The columns go by their places, since one of them may be named `key`.
                names, schema = ["key", *map(str, range(found.num_columns))], found.schema
                answers.append(pa.table([addresses[chosen], *found.columns], names=names))
        spills += shuffle.flushed(scratch, answers)
    return spills, schema, tally


def _batches(part: shuffle.Range, rows: int) -> Iterator[pa.Table]:
    """One key, such as a missing one, may have any number of questions."""
    held: list[pa.Table] = []
    for table in part.tables():
        held.append(table)
        while sum(map(len, held)) >= rows:
            whole = pa.concat_tables(held)
            yield whole[:rows]
            held = [whole[rows:]]
    if sum(map(len, held)):
        yield pa.concat_tables(held)
