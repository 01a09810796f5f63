"""The entries of a config's `features`, and the key that each gives a value in its vocabulary."""

import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.settings.base import Count, Settings, parse

# Only vocabularies built since 0.1.2 have this key. Every other key starts with its feature's name and "_".
UNKNOWN = "<unknown>"
_FLAGS = {"true": "True", "TRUE": "True", "false": "False", "FALSE": "False"}
_WHOLE_DECIMAL = re.compile(r"(-?\d+)\.0+")


class Feature(Settings):
    target: Literal["Hash2Feature", "MinMaxBucket2Feature", "FloorLogBucket2Feature", "RawFeature"]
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
    vocab: Any = None

    @property
    def is_text(self) -> bool:
        return self.target == "Hash2Feature"

    @property
    def is_raw(self) -> bool:
        return self.target == "RawFeature"

    def text(self, value: Any, old: bool) -> str:
        """What follows the name in the key of a `Hash2Feature`'s value."""
        if value is None:
            return self.default
        if old or isinstance(value, bool | np.bool_):
            return str(value)
        if isinstance(value, float):
            return str(int(value)) if value.is_integer() else self.default if math.isnan(value) else str(value)
        text = unicodedata.normalize("NFC", str(value).strip())
        whole = "." in text and _WHOLE_DECIMAL.fullmatch(text)
        return whole[1] if whole else _FLAGS.get(text, text) or self.default

    def buckets(self, numbers: np.ndarray, old: bool) -> np.ndarray:
        """The bucket of each number, as a float. NaN stands for a gap, but 0.1.2's logarithm kept it as a key."""
        if not (old and self.target == "FloorLogBucket2Feature"):
            numbers = np.where(np.isnan(numbers), self.default, numbers)
        if self.minv is None or self.maxv is None or self.sep is None or self.target != "MinMaxBucket2Feature":
            return np.floor(np.log(np.maximum(numbers, 1)))
        above = np.clip(numbers, self.minv, self.maxv) - self.minv
        if not old:
            return np.minimum(np.floor(above * self.sep / (self.maxv - self.minv)), self.sep - 1)
        inner = np.where(numbers >= self.maxv, int(self.sep - 1), above // self.sep)  # `sep` served as a width too
        return np.where(numbers <= self.minv, 0, inner)

    def bucket_text(self, bucket: float) -> str:
        return str(int(bucket)) if math.isfinite(bucket) else str(bucket)

    def default_key(self, old: bool) -> str:
        if self.is_text:
            return f"{self.name}_{self.text(self.default, old)}"
        return f"{self.name}_{self.bucket_text(self.buckets(np.array([float(self.default)]), old)[0])}"


def has_old_encoding(features: Mapping[str, Any]) -> bool:
    """Whether 0.1.2 built these vocabularies. They tell it themselves, so that copying `features` changes nothing."""
    built = [entry["vocab"] for entry in features.values() if isinstance(entry, Mapping) and entry.get("vocab")]
    return bool(built) and not any(isinstance(vocab, Mapping) and UNKNOWN in vocab for vocab in built)


def parse_features(given: Any) -> dict[str, Feature]:
    """In the order of the model's fields: alphabetical, unless 0.1.2 has already fixed another."""
    if not isinstance(given, Mapping) or not given:
        raise InputError("The config needs `features`, which maps each column to its target, name, length and default.")
    old = has_old_encoding(given)
    features = {str(column): _parse(str(column), entry, old) for column, entry in given.items()}
    for column, feature in features.items():
        if (owner := feature.share_embed_name or feature.shared_embed_name) is None:
            continue
        if owner not in features:
            hint = suggestion(owner, features, "features")
            raise InputError(f"features.{column} shares the table of {quoted(owner)}, which is not a feature. {hint}")
        other = features[owner]
        if other.share_embed_name or other.shared_embed_name or other.is_raw or feature.is_raw:
            raise InputError(
                f"features.{column} cannot share the table of {quoted(owner)}. Name a feature that shares none "
                "itself, and share no RawFeature."
            )
    return features if old else dict(sorted(features.items()))


def _parse(column: str, entry: Any, old: bool) -> Feature:
    at = f"features.{column}"
    if isinstance(entry, Mapping):
        absent = [key for key in ("target", "name", "length", "default") if entry.get(key) is None]
        if absent and entry.keys() <= Feature.model_fields.keys():
            raise InputError(f"{at} has no {absent[0]!r}. Give each feature a target, name, length and default.")
    feature = parse(Feature, entry, at)
    if feature.is_text and not isinstance(feature.default, str):
        raise InputError(f'{at}.default is {quoted(feature.default)}, but a Hash2Feature needs text, such as "".')
    if not feature.is_text and not (isinstance(feature.default, int | float) and math.isfinite(feature.default)):
        raise InputError(f"{at}.default is {quoted(feature.default)}, but a {feature.target} needs a number.")
    if feature.target == "MinMaxBucket2Feature":
        low, high, count = feature.minv, feature.maxv, feature.sep
        if low is None or high is None or count is None or low >= high or count <= 0 or (count % 1 and not old):
            raise InputError(f"{at} needs minv below maxv, and in sep the whole number of buckets between them.")
    vocab = feature.vocab
    if vocab is not None and not (isinstance(vocab, Mapping) and set(map(type, vocab.values())) == {int}):
        raise InputError(f"{at}.vocab must map keys to ids. Restore the file, or remove every vocab to start afresh.")
    if vocab is not None and set(vocab.values()) != set(range(len(vocab))):
        raise InputError(f"{at}.vocab must use each id from 0 to {len(vocab) - 1} once. Restore the file.")
    return feature
