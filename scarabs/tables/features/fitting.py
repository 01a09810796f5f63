"""From a scan of the training rows to a fitted encoder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.job import Data
from scarabs.core.settings import features as settings
from scarabs.core.settings.features import Feature
from scarabs.data import values
from scarabs.data.inputs import common_columns, require_columns
from scarabs.data.labels.scan import LabelFindings, LabelScan
from scarabs.data.source import Source, every_source
from scarabs.data.splits import Mapper, Share
from scarabs.tables.features import sizes
from scarabs.tables.features.building import build_vocabularies
from scarabs.tables.features.columns import COLUMNS
from scarabs.tables.features.diagnostics import is_unique_per_row
from scarabs.tables.features.encoder import TableEncoder
from scarabs.tables.features.evidence import behave_as_ids
from scarabs.tables.features.forms import with_form, words_among_numbers
from scarabs.tables.features.inference import infer_kind, infer_owner, may_start_with_year
from scarabs.tables.features.objects import NUMBER_MARK
from scarabs.tables.features.profile import TIMES, Profile, are_serial_days, profile_parts
from scarabs.tables.features.scan import scan
from scarabs.tables.features.vocabulary import Vocabulary
from scarabs.tables.features.with_vectors import with_vectors

SHORT_LIST, LONGEST_INFERRED_LIST = 50, 512
MOST_NUMERIC_KEYS = 64
MOST_PLACES = 128  # a longer vector is taken for an embedding, whose places are alike
DEFAULT_BUCKETS = 16
_UNNAMED = re.compile(r"Unnamed: \d+")


@dataclass(frozen=True)
class Fitted:
    encoder: TableEncoder
    labels: LabelFindings
    profiles: dict[str, Profile]
    notes: list[str]


def feature_columns(data: Data, sources: Sequence[Source]) -> list[str]:
    if _are_of_nova(data):
        return list(data.features)
    found = dict.fromkeys([*common_columns(sources, left_out(data, sources)), *data.features])
    if not found:
        raise InputError(f"{sources[0].name} has no column left to learn from. Check data.ignore and data.delimiter.")
    return list(found)


def _are_of_nova(data: Data) -> bool:
    """A config of `scarabs.nova` lists all of its model's features, in the order of the fields."""
    return any(isinstance(feature, settings.Nova) for feature in data.features.values())


def require_ignored(data: Data, sources: Mapping[str, Sequence[Source]]) -> None:
    """A misspelt name in `data.ignore` would leave in the very column that was meant to go."""
    everything = every_source(sources)
    absent = [name for name in data.ignore if all(source.lacks([name]) for source in everything)]
    require_columns(sources["train"], absent, "which data.ignore names")


def row_numbers(sources: Sequence[Source]) -> list[str]:
    """The columns of those that pandas writes, and of the nothing after a delimiter at the end of each line."""
    indexes = []
    for source in sources:
        indexes += [name for name in source.columns if name == "Unnamed: 0" or name.startswith("__index_level_")]
        indexes += takewhile(_UNNAMED.fullmatch, reversed(source.header))
    return indexes


def left_out(data: Data, sources: Sequence[Source]) -> list[str]:
    unless_listed = [*row_numbers(sources), *([data.weight] if data.weight else [])]
    return [*data.labels, *data.ignore, *(name for name in unless_listed if name not in data.features)]


def fit_table(
    data: Data, labels: LabelScan, shares: Sequence[Share], mapper: Mapper, only: Sequence[str] | None = None
) -> Fitted:
    """An encoder of every column that is not left out, or of those in `only`, in their order."""
    sources = list({id(share.piece.source): share.piece.source for share in shares}.values())
    names = only or feature_columns(data, sources)
    known = {name: kind for name, kind in sources[0].additions.kinds.items() if name in names}
    data = data.model_copy(update={"features": known | data.features})
    sizes.check_encoded_rows(data.features, 1)
    found = scan(shares, labels, {name: data.features.get(name) for name in names}, mapper)
    profiles = found.profiles
    may_gain_columns = not only and not _are_of_nova(data)
    accounted_for = {*names, *left_out(data, sources)}
    if may_gain_columns and (late := [name for name in found.met if name not in accounted_for]):
        profiles |= scan(shares, labels, dict.fromkeys(late), mapper).profiles

    kinds = {name: data.features.get(name) or infer_kind(name, own, data.decimal) for name, own in profiles.items()}
    # A column that lends its table, or has pretrained vectors, holds ids, whatever it looks like.
    lenders = {*data.vectors, *(getattr(feature, "share", None) for feature in data.features.values())}
    for name, kind in kinds.items():
        if name in lenders and name not in data.features and not isinstance(kind, settings.Ids):
            kinds[name] = settings.Category()
    again = {name: kind for name, kind in kinds.items() if name not in data.features}
    again = {name: kind for name, kind in again.items() if not profiles[name].suffices_for(kind)}
    for name in data.features.keys() & kinds.keys():
        if (detected := with_form(name, kinds[name], profiles[name], data.decimal)) != kinds[name]:
            kinds[name] = again[name] = detected
    if again:
        for name, profile in scan(shares, labels, again, mapper).profiles.items():
            profile.tally = profiles[name].tally
            profiles[name] = profile

    _share_tables(kinds, data.features)
    features = {name: _completed(name, kind, profiles[name], data) for name, kind in kinds.items()}
    sizes.check_encoded_rows(features, found.rows)
    if parted := {name: f for name, f in features.items() if _lacks_parts(f, profiles[name], name in data.features)}:
        for name, profile in scan(shares, labels, parted, mapper, profile_parts).profiles.items():
            profiles[name].parts = profile.parts
    for profile in profiles.values():
        profile.has_binary_label = list(labels.kinds.values()) == ["binary"]
    columns = [COLUMNS[f.kind](name, f, COLUMNS[f.kind].fit(f, profiles[name])) for name, f in features.items()]
    owners = [name for name, feature in features.items() if getattr(feature, "min_count", None)]
    built = build_vocabularies(dict.fromkeys(owners), features, profiles, shares[0].scratch, mapper)
    encoder = TableEncoder(columns, {owner: built[owner].vocabulary for owner in owners})
    encoder, notes = with_vectors(encoder, data.vectors)
    return Fitted(encoder, found.labels, profiles, notes)


def _lacks_parts(feature: Feature, profile: Profile, is_stated: bool) -> bool:
    if isinstance(feature, settings.Timestamp):
        is_placed = profile.tally["placed"] == profile.tally["rows"] and (is_stated or not feature.format)
        return bool(feature.timeline) and not (is_placed and TIMES in profile.parts)
    if isinstance(feature, settings.Vector):
        return 1 < (feature.size or 1) <= MOST_PLACES
    return isinstance(feature, settings.Object) and bool(feature.numbers)


def _share_tables(kinds: dict[str, Feature], listed: Mapping[str, Feature]) -> None:
    owners = [name for name, kind in kinds.items() if isinstance(kind, settings.Ids) and not kind.share]
    for name, kind in kinds.items():
        if isinstance(kind, settings.Sequence) and name not in listed:
            categories = [owner for owner in owners if isinstance(kinds[owner], settings.Category)]
            is_shared = any(getattr(feature, "share", None) == name for feature in listed.values())
            kind.share = None if is_shared else infer_owner(name, categories)
        elif isinstance(kind, settings.Ids) and kind.share and kind.share not in owners:
            raise InputError(
                f"data.features.{name}.share is {quoted(kind.share)}, which is not a category or sequence with a "
                f"table of its own. {suggestion(kind.share, owners, 'columns with one')}"
            )


def _completed(name: str, given: Feature, profile: Profile, data: Data) -> Feature:
    """The feature with every value that depends on the data filled in."""
    feature = given.model_copy()
    if isinstance(feature, settings.Items):
        feature.length = feature.length or _length(profile)
    if isinstance(feature, settings.Object) and feature.numbers is None:
        feature.numbers = _numeric_keys(profile)
    if isinstance(feature, settings.Vector):
        lengths = (length for length in profile.lengths if length)
        feature.size = feature.size or max(lengths, key=lambda length: (profile.lengths[length], length), default=1)
    if isinstance(feature, settings.Timestamp):
        _complete_times(name, feature, profile, data)
    if isinstance(feature, settings.Quantity) and feature.words is None:
        feature.words = words_among_numbers(profile)
    if isinstance(feature, settings.Bucket) and not feature.boundaries:
        feature.bins = feature.bins or DEFAULT_BUCKETS
    if isinstance(feature, settings.Integer):
        least = 1 if behave_as_ids(profile) else settings.INTEGER_MIN_COUNT
        feature.min_count = feature.min_count or max(data.min_count or 1, least)
    if isinstance(feature, settings.Ids) and feature.normalize is None:
        feature.normalize = True
    if isinstance(feature, settings.Ids) and not (feature.share or feature.hash_buckets):
        # A row of its own for every example could only memorise the label.
        is_sparse = isinstance(feature, settings.Text | settings.Object)
        least = 2 if is_sparse or (name not in data.features and is_unique_per_row(profile)) else 1
        feature.min_count = feature.min_count or data.min_count or least
    return feature


def _length(profile: Profile) -> int:
    """Every row is padded to this, so a few very long ones must not decide it."""
    lengths = sorted(length for length in profile.lengths if length)
    if not lengths:
        return 1
    rows = np.cumsum([profile.lengths[length] for length in lengths])
    usual = lengths[int(np.searchsorted(rows, 0.99 * rows[-1]))]
    return min(lengths[-1], max(usual, SHORT_LIST), LONGEST_INFERRED_LIST)


def _numeric_keys(profile: Profile) -> list[str]:
    marks = profile.counts.where(values.matches(profile.counts.values(), NUMBER_MARK))
    return [mark[:-1] for mark in Vocabulary.fit(marks, 2, MOST_NUMERIC_KEYS).values.to_pylist()]


def _complete_times(name: str, feature: settings.Timestamp, profile: Profile, data: Data) -> None:
    feature.timeline = feature.timeline is not False
    if feature.format:
        return
    day, month = profile.tally["day_first"], profile.tally["month_first"]
    if feature.day_first is None and data.day_first is None and may_start_with_year(profile):
        raise InputError(
            f"The dates in column {quoted(name)} could start or end with their year. Set data.day_first to true or "
            f"false if they end with it, or else data.features.{name}={{kind: timestamp, format: '%y/%m/%d'}}."
        )
    orders = feature.day_first, data.day_first, day > month if day or month else None
    feature.day_first = next((order for order in orders if order is not None), None)
    if feature.serial_days is None and are_serial_days(name, profile.histogram):
        feature.serial_days = True
