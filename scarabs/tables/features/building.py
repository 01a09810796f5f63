"""From the columns' counts to vocabularies: in this process, or in parallel passes where they are large.

Both ways give the same rows. A new vocabulary is built as one that grows from nothing. The passes are:

1. Each range of hashes drops its rare values, and tells the known ones from the new.
2. Each part of the old vocabulary takes in its counts, and retires values.
3. Each range of the new values' order is sorted.
4. What 2 and 3 gave is cut into equal parts, which gives each value its row.
5. Each range of hashes becomes a part of the index.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import InputError, quoted
from scarabs.core.hashing import hash_text
from scarabs.core.settings import features as settings
from scarabs.core.settings.features import Feature
from scarabs.core.storage import Place, partial_name
from scarabs.data import shuffle, values
from scarabs.data.shuffle import Range, Spill
from scarabs.data.source import column_of
from scarabs.data.splits import Mapper, map_in_threads
from scarabs.tables.features.counts import COUNTS, Counts
from scarabs.tables.features.parted_vocabulary import (
    INDEX,
    AnyVocabulary,
    PartedVocabulary,
    part_file,
    write_index,
)
from scarabs.tables.features.profile import Profile
from scarabs.tables.features.spilled_counts import keyed
from scarabs.tables.features.vocabulary import (
    STORED,
    UNKNOWN,
    Vocabulary,
    aged,
    most_frequent,
    store_table,
    stored_table,
)

PART_ROWS = 1 << 20  # a vocabulary with more values is stored in parts
MOST_VALUES = 2**31 - 2  # ids are 32-bit


class Built(NamedTuple):
    vocabulary: AnyVocabulary
    retired: int


@dataclass(frozen=True)
class _Recipe:
    owner: str
    features: dict[str, Any]  # of the columns that use the table, its owner among them
    old: AnyVocabulary
    retire_after: int | None

    @property
    def min_count(self) -> int:
        return int(self.features[self.owner].min_count)

    @property
    def max_size(self) -> int | None:
        return self.features[self.owner].max_size

    def countable(self, counts: Mapping[str, Counts]) -> Counts:
        first, *others = (_countable(self.features[name], own) for name, own in counts.items())
        return sum(others, first)


def _countable(feature: Feature, counts: Counts) -> Counts:
    """The values that may enter a vocabulary. Only a category treats a gap as one."""
    if isinstance(feature, settings.Integer):
        return counts.where(~values.gap_words(counts.values()))
    if isinstance(feature, settings.Items):
        return counts.where(~values.gaps(counts.values()))
    return counts


def build_vocabularies(
    olds: Mapping[str, AnyVocabulary | None],
    features: Mapping[str, Any],
    profiles: Mapping[str, Profile],
    scratch: Place | None,
    mapper: Mapper,
    retire_after: int | None = None,
) -> dict[str, Built]:
    """The vocabulary of each column in `olds`. One in parts lies in `scratch`, so save it before that is removed."""
    small, large = [], []
    users_of = defaultdict[str | None, dict[str, Any]](dict)
    for name, feature in features.items():
        users_of[name][name] = users_of[getattr(feature, "share", None)][name] = feature
    for owner, old in olds.items():
        users = users_of[owner]
        recipe = _Recipe(owner, users, old or Vocabulary(STORED.empty_table()), retire_after)
        most_rows = recipe.old.rows + sum(profiles[name].counts.held_rows for name in users)
        is_large = isinstance(old, PartedVocabulary) or most_rows > PART_ROWS
        if any(profiles[name].spills for name in users) or (scratch and is_large):
            large.append(recipe)
        else:
            small.append(recipe)
    built = dict(map_in_threads(partial(_build_here, profiles), small))
    if large:
        assert scratch
        built |= _build_in_passes(large, profiles, scratch, mapper)
    return {owner: built[owner] for owner in olds}


def _build_here(profiles: Mapping[str, Profile], recipe: _Recipe) -> tuple[str, Built]:
    assert isinstance(recipe.old, Vocabulary)
    counts = recipe.countable({name: profiles[name].counts for name in recipe.features})
    if recipe.old.rows == 1:
        return recipe.owner, Built(Vocabulary.fit(counts, recipe.min_count, recipe.max_size), 0)
    return recipe.owner, Built(*recipe.old.grown(counts, recipe.min_count, recipe.max_size, recipe.retire_after))


@dataclass
class _Filtered:
    known: list[Spill] = field(default_factory=list)  # the counts of the old values, by their rows
    new: list[Spill] = field(default_factory=list)  # those of the others that are kept, by their order


def _build_in_passes(
    recipes: Sequence[_Recipe], profiles: Mapping[str, Profile], scratch: Place, mapper: Mapper
) -> Iterator[tuple[str, Built]]:
    tasks = [(recipe, part) for recipe in recipes for part in _hash_ranges(recipe, profiles, scratch)]
    filtered = defaultdict[str, _Filtered](_Filtered)
    for (recipe, _), part in zip(tasks, mapper(partial(_filter, scratch), tasks), strict=True):
        filtered[recipe.owner].known += part.known
        filtered[recipe.owner].new += part.new
    shuffle.discard([one for profile in profiles.values() for one in profile.spills])
    for recipe in recipes:
        yield recipe.owner, _assemble(recipe, filtered[recipe.owner], scratch, mapper)


def _hash_ranges(recipe: _Recipe, profiles: Mapping[str, Profile], scratch: Place) -> Iterator[dict[str, Range]]:
    """The same range of each column that uses the table."""
    spills = {}
    for name in recipe.features:
        spills[name] = profiles[name].spills or shuffle.spill(scratch, keyed(profiles[name].counts))
    if everything := [one for own in spills.values() for one in own]:
        edges = shuffle.even_edges(everything)
        for ranges in zip(*(shuffle.ranges_between(own, edges) for own in spills.values()), strict=True):
            yield dict(zip(spills, ranges, strict=True))


def _filter(scratch: Place, task: tuple[_Recipe, dict[str, Range]]) -> _Filtered:
    recipe, ranges = task
    counts = recipe.countable({name: _summed_before(part) for name, part in ranges.items()})
    rows = recipe.old.lookup(counts.values())
    known = pa.table({"key": rows, "count": counts.counts()}).filter(rows != UNKNOWN)
    new = counts.where((rows == UNKNOWN) & (counts.counts() >= recipe.min_count))
    if recipe.max_size and len(new) > recipe.max_size:
        table = most_frequent(new, recipe.min_count, recipe.max_size)
    else:
        table = new.table()
    return _Filtered(shuffle.spill(scratch, known), shuffle.spill(scratch, _with_order_key(table)))


def _summed_before(part: Range) -> Counts:
    table = pa.concat_tables([COUNTS.empty_table(), *(one.select(COUNTS.names) for one in part.tables())])
    return Counts([table], len(table))


def _with_order_key(table: pa.Table) -> pa.Table:
    """Bytes that sort as `most_frequent` does: the count's complement, and then the value."""
    complements = pa.py_buffer((~table["count"].to_numpy()).astype(">i8"))
    starts = pa.Array.from_buffers(pa.binary(8), len(table), [None, complements]).cast(pa.large_binary())
    texts = table["value"].cast(pa.large_binary())
    keys = pc.binary_join_element_wise(starts, texts, pa.scalar(b"", pa.large_binary()))
    return pa.table({"key": keys, "count": table["count"]})


class _Excerpt(NamedTuple):
    """Neighbouring values of the vocabulary, in a file whose keys are their places among them."""

    file: Spill
    start: int
    end: int

    def read(self) -> pa.Table:
        (part,) = shuffle.ranges_between([self.file], np.array([self.start, self.end]))[1:2]
        return part.table().drop_columns("key")


def _assemble(recipe: _Recipe, filtered: _Filtered, scratch: Place, mapper: Mapper) -> Built:
    old_size = recipe.old.rows - 1
    is_small = old_size + shuffle.count_rows(filtered.new) <= PART_ROWS
    each: Any = map if is_small else mapper  # starting a pass would take longer than the work
    sizes = recipe.old.sizes if isinstance(recipe.old, PartedVocabulary) else [old_size]
    first_rows = np.cumsum([1, *sizes[:-1]])
    seen = shuffle.ranges_between(shuffle.consolidated(filtered.known, mapper), first_rows[1:])
    kept = [one for found in each(partial(_age, recipe, scratch), list(enumerate(seen))) for one in found]
    in_order = shuffle.even_ranges(shuffle.consolidated(filtered.new, mapper))
    files = kept + [one for found in each(partial(_sort, scratch), in_order) for one in found]

    size, kept_size = shuffle.count_rows(files), shuffle.count_rows(kept)
    size = min(size, max(recipe.max_size, kept_size)) if recipe.max_size else size
    if size > MOST_VALUES:
        raise InputError(
            f"Column {quoted(recipe.owner)} has {size:,} values, and a table holds at most {MOST_VALUES:,}. Set "
            f"data.features.{recipe.owner}.min_count, max_size or hash_buckets."
        )
    parts = _cut(files, size)
    # A config of `scarabs.nova` lists every value, so parts would spare it nothing.
    if size > PART_ROWS and not isinstance(recipe.features[recipe.owner], settings.Nova):
        return Built(_write_parts(parts, scratch, mapper), old_size - kept_size)
    tables = [excerpt.read() for part in parts for excerpt in part]
    return Built(Vocabulary(pa.concat_tables([STORED.empty_table(), *tables])), old_size - kept_size)


def _in_this_order(scratch: Place, table: pa.Table) -> list[Spill]:
    return shuffle.spill(scratch, table.append_column("key", pa.array(np.arange(len(table)))))


def _age(recipe: _Recipe, scratch: Place, numbered: tuple[int, Range]) -> list[Spill]:
    (number, part), old = numbered, recipe.old
    known = stored_table(old.folder / part_file(number)) if isinstance(old, PartedVocabulary) else old.table
    seen = np.zeros(len(known), np.int64)
    for table in part.tables():
        seen[table["key"].to_numpy() - (part.low or 1)] = table["count"].to_numpy()
    return _in_this_order(scratch, aged(known, seen, recipe.retire_after))


def _sort(scratch: Place, part: Range) -> list[Spill]:
    table = part.table().sort_by("key")
    texts = pc.binary_replace_slice(table["key"], 0, 8, b"").cast(pa.large_string())
    return _in_this_order(scratch, pa.table([texts, table["count"], np.zeros(len(table), np.int32)], schema=STORED))


def _cut(files: Sequence[Spill], size: int) -> list[list[_Excerpt]]:
    """The first `size` values in parts of `PART_ROWS`, so that the parts do not show how the work was divided."""
    parts: list[list[_Excerpt]] = [[] for _ in range(0, size, PART_ROWS)]
    for file, first in zip(files, accumulate((file.rows for file in files), initial=0), strict=False):
        start, last = first, min(first + file.rows, size)
        while start < last:
            end = min((start // PART_ROWS + 1) * PART_ROWS, last)
            parts[start // PART_ROWS].append(_Excerpt(file, start - first, end - first))
            start = end
    return parts


def _write_parts(parts: Sequence[list[_Excerpt]], scratch: Place, mapper: Mapper) -> PartedVocabulary:
    folder, digest = scratch / partial_name("vocabulary"), hashlib.sha256()
    sizes, entries = [], []
    for hashes, spills in mapper(partial(_write_part, folder, scratch), list(enumerate(parts))):
        digest.update(hashes.data)
        sizes.append(len(hashes))
        entries += spills
    for column in ("count", "idle_runs"):  # as in `Vocabulary.digest`
        for numbers in PartedVocabulary(folder, sizes, "").parts(column):
            digest.update(numbers.to_numpy())
    ranges = shuffle.ranges_between(shuffle.consolidated(entries, mapper), shuffle.hash_edges(len(parts)))
    list(mapper(partial(_write_index, folder, digest.hexdigest()), list(enumerate(ranges))))
    return PartedVocabulary(folder, sizes, digest.hexdigest())


def _write_part(folder: Place, scratch: Place, numbered: tuple[int, list[_Excerpt]]) -> tuple[np.ndarray, list[Spill]]:
    number, excerpts = numbered
    table = pa.concat_tables(excerpt.read() for excerpt in excerpts).combine_chunks()
    store_table(folder / part_file(number), table)
    hashes = hash_text(column_of(table, "value"))
    rows = number * PART_ROWS + 1 + np.arange(len(table), dtype=np.int32)
    return hashes, shuffle.spill(scratch, pa.table([hashes, table["value"], rows], schema=INDEX))


def _write_index(folder: Place, digest: str, numbered: tuple[int, Range]) -> None:
    number, part = numbered
    write_index(folder, number, pa.concat_tables([INDEX.empty_table(), *part.tables()]), digest)
