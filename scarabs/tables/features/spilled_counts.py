"""Counts that are too many for one process. They are summed by ranges of their hashes, and stay in files.

The driver gets a sample of them, from which it infers what it would from all. The sample depends on the totals alone,
so it is the same however the rows were divided.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.hashing import hash_text, mix
from scarabs.core.settings import features as settings
from scarabs.core.settings.features import Feature
from scarabs.core.storage import Place
from scarabs.data import dates, shuffle, values
from scarabs.data.shuffle import Range, Spill
from scarabs.data.splits import Mapper
from scarabs.tables.features.counts import COUNTS, Counts
from scarabs.tables.features.forms import SAMPLE
from scarabs.tables.features.objects import NUMBER_MARK
from scarabs.tables.features.profile import Profile

# Of each stratum of a column's values. A column with no more than this is not sampled.
MOST_IN_A_PROFILE = 1 << 18
# `forms.sample` takes the values with the lowest hashes, other than gaps. They are kept too, with no weight.
_LOWEST_HASHES = SAMPLE + 200
_SPARE = 1000


def keyed(counts: Counts) -> pa.Table:
    return counts.table().append_column("key", pa.array(hash_text(counts.values())))


def summed(table: pa.Table) -> Counts:
    return Counts([table.select(COUNTS.names)])


def spill_counts(profile: Profile, scratch: Place) -> None:
    profile.spills = profile.spills + shuffle.spill(scratch, keyed(profile.counts))
    profile.counts = Counts()


class _Strata(NamedTuple):
    """Which kinds of value a column has. Each is sampled apart, since a few words among numbers decide its kind."""

    has_words: bool
    has_times: bool
    is_object: bool

    def of(self, texts: pa.Array) -> np.ndarray:
        strata = np.zeros(len(texts), np.int8)
        if self.is_object:
            strata += values.matches(texts, NUMBER_MARK)
        if self.has_words:
            strata += values.parse_quantities(texts)[1]
        if self.has_times:
            strata += 2 * (values.looks_like_time(texts) | dates.are_local(texts))
        return strata


class _Summed(NamedTuple):
    spills: list[Spill]
    candidates: dict[int, pa.Table]  # for the sample of each stratum
    distinct: Counter[int]


def sum_spills(
    profiles: Mapping[str, Profile], features: Mapping[str, Feature | None], scratch: Place, mapper: Mapper
) -> None:
    """Give each profile that has spilled all its counts back; or, if they are too many, a sample and their files."""
    tasks: list[tuple[str, _Strata, Range]] = []
    consumed: list[Spill] = []
    for name, profile in profiles.items():
        if profile.spills or (profile.counts.held_rows > MOST_IN_A_PROFILE and len(profile.counts) > MOST_IN_A_PROFILE):
            spill_counts(profile, scratch)
            spills = shuffle.consolidated(profile.spills, mapper, _combined)
            is_object = isinstance(features[name], settings.Object)
            strata = _Strata(bool(profile.tally["words"]), bool(profile.tally["times"]), is_object)
            tasks += [(name, strata, part) for part in shuffle.even_ranges(spills)]
            consumed += spills
    totals = {name: _Summed([], {}, Counter()) for name, _, _ in tasks}
    for (name, _, _), part in zip(tasks, mapper(partial(_sum_range, scratch), tasks), strict=True):
        total = totals[name]
        total.spills.extend(part.spills)
        total.distinct.update(part.distinct)
        for stratum, table in part.candidates.items():
            table = pa.concat_tables([total.candidates.get(stratum, table[:0]), table])
            is_backlog = len(table) > 2 * (MOST_IN_A_PROFILE + _LOWEST_HASHES)
            total.candidates[stratum] = _candidates(table, MOST_IN_A_PROFILE + 1) if is_backlog else table
    for name, total in totals.items():
        profile = profiles[name]
        has_all = sum(map(len, total.candidates.values())) == total.distinct.total()
        if max(total.distinct.values()) > MOST_IN_A_PROFILE or not has_all:
            strata_in_order = sorted(total.candidates.items())
            table = pa.concat_tables(_sample(found, total.distinct[stratum]) for stratum, found in strata_in_order)
            profile.spills = total.spills
        else:
            table, profile.spills = pa.concat_tables(total.candidates.values()), []
            consumed += total.spills
        profile.counts = Counts([table.drop_columns("key").combine_chunks()], len(table))
    shuffle.discard(consumed)


def _combined(table: pa.Table) -> pa.Table:
    return keyed(summed(table))


def _sum_range(scratch: Place, task: tuple[str, _Strata, Range]) -> _Summed:
    _, strata, part = task
    counts = summed(part.table())
    table, stratum_of = keyed(counts), strata.of(counts.values())
    # A range holds its share of the sample, give or take chance, which has less than e^-300 of exceeding this.
    share = ((2**64 if part.high is None else part.high) - (part.low or 0)) / 2**64
    most = min(int(2 * share * MOST_IN_A_PROFILE) + _SPARE, MOST_IN_A_PROFILE + 1)
    distinct = Counter({stratum: int(count) for stratum, count in enumerate(np.bincount(stratum_of)) if count})
    candidates = {stratum: _candidates(table.filter(stratum_of == stratum), most) for stratum in distinct}
    return _Summed(shuffle.spill(scratch, table), candidates, distinct)


def _priorities(table: pa.Table) -> np.ndarray:
    """Of priority sampling (Duffield, Lund and Thorup 2007): a count, divided by a random number up to 1."""
    return table["count"].to_numpy() * 2.0**64 / (mix(table["key"].to_numpy()) + 1.0)


def _candidates(table: pa.Table, most: int) -> pa.Table:
    """So many with the highest priorities, and those with the lowest hashes."""
    if len(table) <= max(most, _LOWEST_HASHES):
        return table
    priorities, hashes = _priorities(table), table["key"].to_numpy()
    is_chosen = priorities >= np.partition(priorities, -most)[-most]
    return table.filter(is_chosen | (hashes < np.partition(hashes, _LOWEST_HASHES)[_LOWEST_HASHES]))


def _sample(candidates: pa.Table, distinct: int) -> pa.Table:
    """Of one stratum. Every frequent value is in it, and the weights add up to the number of `distinct` ones."""
    table = _candidates(candidates, MOST_IN_A_PROFILE + 1).sort_by([("key", "ascending"), ("value", "ascending")])
    weights = np.ones(len(table))
    if distinct > MOST_IN_A_PROFILE:
        priorities, counts = _priorities(table), table["count"].to_numpy()
        threshold = np.sort(priorities)[-MOST_IN_A_PROFILE - 1]
        is_rare = counts <= threshold
        weights[is_rare] = (threshold / counts * (priorities >= threshold))[is_rare]
        weights[is_rare] *= (distinct - np.count_nonzero(~is_rare)) / weights[is_rare].sum()
    return table.append_column("weight", pa.array(weights))
