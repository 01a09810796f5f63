"""A config's `features` as a table's encoder, and back."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.settings.base import Count, Settings, parse
from scarabs.core.settings.features import Nova, NovaTarget
from scarabs.tables.features.columns import NovaColumn
from scarabs.tables.features.encoder import TableEncoder
from scarabs.tables.features.nova_keys import GAP_WORDS, NUMBER, WHOLE, default_key
from scarabs.tables.features.vocabulary import Vocabulary

UNKNOWN_KEY = "<unknown>"  # every vocabulary but those of 0.1.2 has it
# A config has no counts, by which a later run would judge how well a value is known. This takes it for a rare one.
_ASSUMED_COUNT = 6


class Entry(Settings):
    target: NovaTarget
    name: str
    length: Count
    default: Any
    share_embed_name: str | None = None
    shared_embed_name: str | None = None
    embed_size: Count | None = None
    minv: int | float | None = None
    maxv: int | float | None = None
    sep: int | float | None = None
    step: float | None = None
    vocab: dict[str, int] | None = None

    @property
    def owner(self) -> str | None:
        return self.share_embed_name or self.shared_embed_name


def are_of_first_release(features: Any) -> bool:
    """Whether 0.1.2 built these vocabularies. They tell it themselves, so that copying `features` changes nothing."""
    entries = features.values() if isinstance(features, Mapping) else ()
    built = [entry["vocab"] for entry in entries if isinstance(entry, Mapping) and isinstance(entry.get("vocab"), dict)]
    return bool(built) and not any(UNKNOWN_KEY in vocab for vocab in built)


def job_features(features: Any, exact: bool = False) -> dict[str, Nova]:
    """`data.features`. With `exact`, they are encoded as 0.1.2 did."""
    if not isinstance(features, Mapping) or not features:
        raise InputError("The config needs `features`, which maps each column to its target, name, length and default.")
    entries = {column: _parse(f"features.{column}", entry, exact) for column, entry in features.items()}
    return {column: _feature(column, entries, exact) for column in entries}


def _parse(at: str, given: Any, exact: bool) -> Entry:
    if isinstance(given, Mapping) and given.keys() <= Entry.model_fields.keys():
        for key in ("target", "name", "length", "default"):
            if given.get(key) is None:
                raise InputError(f"{at} has no {key!r}. Give each feature a target, name, length and default.")
    entry = parse(Entry, given, at)
    if entry.target == "Hash2Feature" and not isinstance(entry.default, str):
        raise InputError(f'{at}.default is {quoted(entry.default)}, but a Hash2Feature needs text, such as "".')
    if entry.target != "Hash2Feature" and not (isinstance(entry.default, int | float) and math.isfinite(entry.default)):
        raise InputError(f"{at}.default is {quoted(entry.default)}, but a {entry.target} needs a number.")
    if entry.target == "MinMaxBucket2Feature":
        low, high, count = entry.minv, entry.maxv, entry.sep
        if low is None or high is None or count is None or low >= high or count <= 0 or (count % 1 and not exact):
            raise InputError(f"{at} needs minv below maxv, and in sep the whole number of buckets between them.")
    if entry.vocab and sorted(entry.vocab.values()) != list(range(len(entry.vocab))):
        raise InputError(f"{at}.vocab must use each id from 0 to {len(entry.vocab) - 1} once. Restore the file.")
    return entry


def _feature(column: str, entries: Mapping[str, Entry], exact: bool) -> Nova:
    entry = entries[column]
    if entry.owner and entry.owner not in entries:
        hint = suggestion(entry.owner, entries, "features")
        raise InputError(f"features.{column} shares the table of {quoted(entry.owner)}, which is not a feature. {hint}")
    rule = entries[entry.owner or column]
    if entry.owner and (rule.owner or "RawFeature" in (entry.target, rule.target)):
        raise InputError(
            f"features.{column} cannot share the table of {quoted(entry.owner)}. Name a feature that shares none "
            "itself, and share no RawFeature."
        )
    keys = {"target": rule.target, "prefix": rule.name, "default": rule.default, "length": entry.length}
    if rule.target == "MinMaxBucket2Feature":
        keys["min_max"] = [rule.minv, rule.maxv, rule.sep]
    texts = [key.removeprefix(f"{rule.name}_") for key, number in (rule.vocab or {}).items() if number]
    keys["words"] = sorted(GAP_WORDS.intersection(texts))
    if exact:
        # 0.1.2 saved sharing under a key that it did not read back, and then trained the feature on row 0.
        has_lost_sharing = entry.owner and not entry.share_embed_name
        keys |= {"exact": True, "is_read": bool(texts) and not has_lost_sharing}
        keys["length"] = entry.length if has_lost_sharing else rule.length
        keys |= {"cell_type": _cell_type(texts), "written_lists": not any(text.startswith("[") for text in texts)}
    return Nova(**keys, share=entry.owner, min_count=None if entry.owner else 1)


def _cell_type(texts: list[str]) -> str | None:
    """The type of the column that 0.1.2 built a vocabulary from, where `str` of its values leaves no doubt."""
    if texts and all(text in ("True", "False") for text in texts):
        return "bool"
    if not texts or not all(map(NUMBER.fullmatch, texts)):
        return None
    if all(str(float(text)) == text for text in texts):
        return "float"
    return "int" if all(str(int(text) if WHOLE.fullmatch(text) else float(text)) == text for text in texts) else None


def keys_by_row(vocab: Mapping[str, int] | None) -> list[str]:
    """Row 0 is for unknown values, for which 0.1.2 took the default's id. The others follow by their ids."""
    ids = vocab or {UNKNOWN_KEY: 0}
    return sorted(ids, key=lambda key: (key != UNKNOWN_KEY, ids[key]))


def encoder_of(features: Any) -> TableEncoder:
    typed = job_features(features, are_of_first_release(features))
    vocabularies = {}
    for name in (name for name, feature in typed.items() if not feature.share):
        keys = pa.array(keys_by_row(features[name].get("vocab"))[1:], pa.large_string())
        counts = {"count": np.full(len(keys), _ASSUMED_COUNT), "idle_runs": np.zeros(len(keys), np.int32)}
        vocabularies[name] = Vocabulary(pa.table({"value": keys, **counts}))
    return TableEncoder([NovaColumn(name, feature, {}) for name, feature in typed.items()], vocabularies)


def features_of(encoder: TableEncoder) -> dict[str, dict[str, Any]]:
    """The `features` of a config, with their vocabularies."""
    features = {}
    for column in encoder.columns:
        feature = column.feature
        if not isinstance(feature, Nova):
            raise InputError(f"{quoted(column.name)} is of the kind {feature.kind}. Open this model with scarabs.load.")
        entry = {"target": feature.target, "name": feature.prefix, "length": feature.length, "default": feature.default}
        entry |= dict(zip(("minv", "maxv", "sep"), feature.min_max or (), strict=False))
        if feature.share:
            entry["share_embed_name" if feature.is_read else "shared_embed_name"] = feature.share
        else:
            first = default_key(feature) if feature.exact else UNKNOWN_KEY
            parts = encoder.vocabularies[column.name].parts("value")
            keys = [first, *(key for part in parts for key in part.to_pylist())]
            if keys[1:2] == [default_key(feature)]:  # the ids of 0.2.0
                keys[:2] = keys[1], keys[0]
            entry["vocab"] = {key: row for row, key in enumerate(keys)}
        features[column.name] = entry
    return features
