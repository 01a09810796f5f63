"""From a job's rows, and the store of the model that it starts from, to timelines, a part at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.arrays import first_of_group
from scarabs.core.errors import counted, quoted
from scarabs.core.job import SPLITS
from scarabs.core.settings.events import window_length
from scarabs.core.storage import Place
from scarabs.data import shuffle
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.source import column_of
from scarabs.data.splits import Mapper, Share
from scarabs.tables.events import index
from scarabs.tables.events.files import StoredFile
from scarabs.tables.events.log import CHOSEN, FIRST_LABEL, Clock
from scarabs.tables.events.past import by_tick
from scarabs.tables.events.present import Activity, Newest
from scarabs.tables.events.slices import Slices, Summary, sliced, with_own_keys
from scarabs.tables.events.store import Events
from scarabs.tables.events.timeline import FOLDED, HELD_OUT, TRAINED, Rows, Timeline, TimelinePart, no_names
from scarabs.training.tasks.encoder import Findings

# An event that several origins have counts only in the first: data.train, data.valid, data.test, the earlier store.
_CARRIED = len(SPLITS)


@dataclass
class _Spilled:
    sides: dict[str, list[shuffle.Spill]] = field(default_factory=dict)
    start: float = np.inf
    activity: Activity = field(default_factory=Activity)

    def add(self, other: "_Spilled", clock: Clock) -> None:
        for side, spills in other.sides.items():
            self.sides.setdefault(side, []).extend(spills)
        self.start = min(self.start, other.start)
        self.activity = self.activity.merged(other.activity, clock)


class _Folding(NamedTuple):
    start: float
    before: float  # the start of the longest window of the first row
    kept: int | None  # of each key's chosen events before `start`. `None` is all of them


def with_timelines(
    events: Events, earlier: Events | None, shares: Sequence[Share], folder: Place, mapper: Mapper, findings: Findings
) -> Events:
    spilled, clock, scratch = _Spilled(), events.log.clock, shares[0].scratch
    assert scratch
    for part in mapper(partial(_spill_share, events, earlier, scratch), shares):
        spilled.add(part, clock)
    start = spilled.start if np.isfinite(spilled.start) else 0.0
    longest = max(map(window_length, (events.past and events.past.windows) or ()), default=0.0)
    built: dict[str, Any] = {}
    has_folded = False
    for side in events.sides:
        spills = spilled.sides.get(side, [])
        if earlier:
            carried = mapper(partial(_spill_carried, scratch), earlier.timeline(side).parts)
            spills += [one for own in carried for one in own]
        # Negatives are drawn from the items that these events name, however long ago.
        kept = 0 if side == "item" else None if events.negatives else events.kept_history
        ranges = index.ranges_of(spills, max(-(-shuffle.count_rows(spills) // index.PART_ROWS), 1), mapper)
        schema = _as_table(_no_rows(events), 0).schema
        ranges, starts = sliced(ranges, scratch, mapper)
        ticks, parts, summaries = _earlier_ticks(events, earlier), [], []
        write = partial(_write_part, schema, _Folding(start, start - longest, kept), clock, folder)
        for written in mapper(write, ranges):
            parts.append(TimelinePart(written.file))
            summaries.append(written.summaries)
            ticks, has_folded = by_tick(Rows.joined([ticks, written.ticks]), clock), has_folded or written.has_folded
        count = len(starts.keys)
        built[f"{side}s"] = Timeline(parts, Slices.write(folder, starts, summaries[-count:]) if count else None)
        if events.past and side == events.sides[-1]:  # more events lack their user than their item
            built["whole_log"] = Timeline([TimelinePart(StoredFile.write(folder, ticks.as_timeline()))])
        shuffle.discard(spills)
    exact_from = max(start, earlier.exact_from or start) if earlier and has_folded else None
    ends = [earlier.newest if earlier else None, _newest(events, spilled.activity, findings)]
    newest = max(filter(None, ends), default=None)
    has_dates_only = spilled.activity.has_dates_only(clock) and (not earlier or earlier.has_dates_only)
    return replace(events, start=start, newest=newest, exact_from=exact_from, has_dates_only=has_dates_only, **built)


def _newest(events: Events, activity: Activity, findings: Findings) -> Newest | None:
    if not len(activity.counts):
        return None
    newest, strays = activity.end(events.log.clock)
    if strays:
        findings.warnings.append(
            f"Column {quoted(events.log.time)} ends at {quoted(newest[1])}, but for {counted(strays, 'event')} up to "
            f"{quoted(activity.texts[-1].as_py())}. A row to predict without a time is placed at that end. If a clock "
            "was wrong, correct or remove those events."
        )
    return newest


def _no_rows(events: Events) -> Rows:
    hashes, counts = np.zeros(0, np.uint64), np.zeros((0, FIRST_LABEL + 2 * len(events.log.labels)), np.int64)
    return Rows(hashes, np.zeros(0), hashes, np.zeros(0, np.int8), counts, no_names(0))


def _earlier_ticks(events: Events, earlier: Events | None) -> Rows:
    return _carried(earlier.whole_log.parts[0]) if earlier and earlier.whole_log else _no_rows(events)


def _carried(part: TimelinePart) -> Rows:
    """What the earlier run held out is the past of this one."""
    rows = TimelinePart(part.content).rows()  # a part of its own, which does not stay mapped
    return rows._replace(kind=np.minimum(rows.kind, TRAINED))


def _as_table(rows: Rows, origin: int) -> pa.Table:
    origins = np.full(len(rows.key), origin, np.int8)
    return pa.table(rows._asdict() | {"counts": matrix_column(rows.counts), "origin": origins})


def _spill_carried(scratch: Place, part: TimelinePart) -> list[shuffle.Spill]:
    return shuffle.spill(scratch, _as_table(_carried(part), _CARRIED))


def _spill_share(events: Events, earlier: Events | None, scratch: Place, share: Share) -> _Spilled:
    """Every row is an event, also one that is not sampled for training."""
    log, spilled = events.log, _Spilled({side: [] for side in events.sides})
    held: dict[str, list[pa.Table]] = {side: [] for side in events.sides}
    columns = [*log.columns, *log.labels] if events.sides else [str(log.time)]
    for split, chunk in replace(share, sampler=None).chunks(columns):
        if share.learns_held_out and split != share.split:  # it has come as a training row too
            continue
        with chunk.blame():
            times = events.times_of_events(chunk.table)
            activity = Activity.of(log.clock, times, log.clock.cells(chunk.table, log.time)) if log.time else Activity()
            spilled.add(_Spilled({}, float(times.min()), activity), log.clock)
            records = events.records(chunk.table, times) if events.sides else None
            for side, tables in held.items():
                assert records
                if earlier:
                    earlier.refuse_too_early(side, records.users if side == "user" else records.items, times)
                rows = Rows.of(records, side, TRAINED if split == "train" else HELD_OUT)
                tables.append(_as_table(rows, SPLITS.index(share.split)))
                if sum(map(len, tables)) >= index.PART_ROWS // 2:
                    spilled.sides[side] += shuffle.flushed(scratch, tables)
    for side, tables in held.items():
        spilled.sides[side] += shuffle.flushed(scratch, tables)
    return spilled


class _Written(NamedTuple):
    file: StoredFile
    ticks: Rows  # what it adds to the counts of the whole log
    has_folded: bool
    summaries: list[Summary]  # of all its events, and of those that are trained on


def _write_part(schema: pa.Schema, folding: _Folding, clock: Clock, folder: Place, part: shuffle.Range) -> _Written:
    table = pa.concat_tables([schema.empty_table(), *map(with_own_keys, part.tables())]).combine_chunks()
    key, time, other, kind = (table[name].to_numpy() for name in Rows._fields[:4])
    rows = Rows(key, time, other, kind, column_matrix(table, "counts"), column_of(table, "item"))
    order = rows.order()
    rows, origins = rows.take(order), table["origin"].to_numpy()[order]

    is_first = first_of_group(rows.key, rows.time, rows.other)
    first_origins = np.minimum.reduceat(origins, np.flatnonzero(is_first))[np.cumsum(is_first) - 1]
    is_kept, is_carried = (origins == first_origins) | (rows.kind == FOLDED), origins == _CARRIED
    signs = np.where(is_carried, is_kept - 1, is_kept)  # the earlier store has counted its own
    ticks = by_tick(rows._replace(counts=rows.counts * signs[:, None]), clock)
    if not is_kept.all():
        rows, is_carried = rows.take(np.flatnonzero(is_kept)), is_carried[is_kept]
    rows = _folded(rows, is_carried, folding)
    views = slice(None), rows.kind != HELD_OUT
    summaries = [Summary(rows.counts[view].sum(0), rows.time[view].max(initial=-np.inf)) for view in views]
    return _Written(StoredFile.write(folder, rows.as_timeline()), ticks, bool((rows.kind == FOLDED).any()), summaries)


def _folded(rows: Rows, is_carried: np.ndarray, folding: _Folding) -> Rows:
    """Carried events that no window or history of this run can reach become one row for each key."""
    if not (is_old := is_carried & (rows.time < folding.before)).any():
        return rows
    is_chosen = (rows.counts[:, CHOSEN] > 0) & (rows.time < folding.start)
    if folding.kept is not None:
        is_first, so_far = first_of_group(rows.key), np.cumsum(is_chosen)
        at_the_end = so_far[np.append(np.flatnonzero(is_first)[1:], len(so_far)) - 1]
        is_chosen &= at_the_end[np.cumsum(is_first) - 1] - so_far < folding.kept
    if not (is_old := is_old & ~is_chosen).any():
        return rows
    old = rows.take(np.flatnonzero(is_old))
    starts = np.flatnonzero(first_of_group(old.key))
    counts, lasts = np.add.reduceat(old.counts, starts), np.append(starts[1:], len(old.key)) - 1
    counts[:, CHOSEN] = 0
    others, kinds = np.zeros(len(starts), np.uint64), np.full(len(starts), FOLDED, np.int8)
    totals = Rows(old.key[lasts], old.time[lasts], others, kinds, counts, no_names(len(starts)))
    joined = Rows.joined([rows.take(np.flatnonzero(~is_old)), totals])
    return joined.take(joined.order())
