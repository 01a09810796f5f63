"""One input column as ids. An Arrow column is examined once for each distinct value, by the rule for single values."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import quoted
from scarabs.data import values
from scarabs.data.source import BadValue
from scarabs.nova.features import UNKNOWN, Feature

# What pandas, which read CSV files for 0.1.2 and still does for its programs' inference, takes for a gap.
GAP_WORDS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None"}
    | {sign + word for sign in ("", "-") for word in ("NaN", "nan", "1.#IND", "1.#QNAN")}
)
_WHOLE = re.compile(r"\s*[+-]?\d{1,19}\s*")
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*")


class Vocabulary:
    """A feature's ids. The same value may be text in a file and a number in memory, so a miss is tried as the other."""

    def __init__(self, feature: Feature, old: bool) -> None:
        self.feature, self.old, self.prefix = feature, old, f"{feature.name}_"
        fresh = [] if feature.is_raw else [feature.default_key(old)]
        fresh += [] if old and fresh else [UNKNOWN]
        self.ids: dict[str, int] = dict(feature.vocab or {key: at for at, key in enumerate(fresh)})
        self.default = self.ids.get(fresh[0], 0)
        self.unknown = self.ids.get(UNKNOWN, self.default)

    def _texts(self) -> list[str]:
        return [key.removeprefix(self.prefix) for key, at in self.ids.items() if at not in (self.default, self.unknown)]

    @cached_property
    def _csv_type(self) -> type | None:
        """The type of the column that 0.1.2 built this from, where `str` of it leaves no doubt."""
        texts = self._texts()
        if texts and all(text in ("True", "False") for text in texts):
            return bool
        if not texts or not all(map(_NUMBER.fullmatch, texts)):
            return None
        if all(str(float(text)) == text for text in texts):
            return float
        return int if all(str(int(text) if _WHOLE.fullmatch(text) else float(text)) == text for text in texts) else None

    @cached_property
    def _by_number(self) -> dict[float, int]:
        numeric = filter(_NUMBER.fullmatch, reversed(self._texts()))
        return {int(text) if _WHOLE.fullmatch(text) else float(text): self.ids[self.prefix + text] for text in numeric}

    @cached_property
    def takes_written_lists(self) -> bool:
        """0.1.2 took the text `[a, b]` for one value, and a vocabulary of such values must keep them."""
        return not (self.old and any(text.startswith("[") for text in self._texts()))

    def key(self, value: Any, is_cell: bool = False) -> str:
        """A cell of a file that misses is typed as 0.1.2's reader would have: `007` as 7, or `7` as 7.0."""
        key = self.prefix + self.feature.text(value, self.old)
        if key in self.ids or not (is_cell and isinstance(value, str)):
            return key
        if self.old and (kind := self._csv_type):
            if kind is bool:
                return self.prefix + value.capitalize() if value.lower() in ("true", "false") else key
            if _NUMBER.fullmatch(value):
                return self.prefix + str(kind(value) if _WHOLE.fullmatch(value) else float(value))
        return key

    def id_of(self, value: Any, is_cell: bool = False) -> int:
        if (found := self.ids.get(self.key(value, is_cell))) is not None:
            return found
        if isinstance(value, str):
            return self.default if value.strip() in GAP_WORDS else self.unknown
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return self._by_number.get(value, self.unknown) if is_number and not self.old else self.unknown

    def bucket_keys(self, buckets: np.ndarray) -> list[str]:
        return [self.prefix + self.feature.bucket_text(bucket) for bucket in buckets.tolist()]


@dataclass(frozen=True)
class Column:
    name: str
    vocabulary: Vocabulary  # its own, or that of the feature which it shares with
    table: str  # the column whose rows its ids look up
    length: int
    grows: bool

    @property
    def feature(self) -> Feature:
        return self.vocabulary.feature

    @property
    def is_constant(self) -> bool:
        """Whether every value has the same id, as in a feature that 0.1.2 shared or never saw."""
        return len(self.vocabulary.ids) == 1 and not self.feature.is_raw

    @property
    def padding(self) -> float:
        if self.feature.is_raw:
            return self.feature.default
        return 0 if self.vocabulary.old else -1 if self.length > 1 else self.vocabulary.default

    def encode_value(self, value: Any) -> list[Any]:
        """One row's ids, or for a `RawFeature` its numbers."""
        if isinstance(value, str) and self._reads_written_lists and value.strip().startswith("["):
            return self.encode(pa.array([value]))[0].tolist()
        value = _plain(value)
        items = [_plain(item) for item in (value if isinstance(value, list | tuple) else [value])[: self.length]]
        if self.feature.is_text:
            found = [self.vocabulary.id_of(item) for item in items]
        else:
            found = self._from_numbers(np.array([self._number(item) for item in items], float)).tolist()
        return found + [self.padding] * (self.length - len(found))

    def encode(self, array: pa.Array) -> np.ndarray:
        """(rows, length)."""
        lists = self._lists(array)
        with lists.blame_rows():
            if self.feature.is_text:
                codes, distinct = _distinct(lists.items)
                found = np.array([self.vocabulary.id_of(value, True) for value in distinct], np.int32)[codes]
            else:
                found = self._from_numbers(self._numbers(lists.items))
        places = np.arange(self.length)
        present = places < lists.lengths[:, None]
        matrix = np.full(present.shape, self.padding, found.dtype)
        matrix[present] = found[((np.cumsum(lists.lengths) - lists.lengths)[:, None] + places)[present]]
        return matrix

    def keys(self, array: pa.Array, is_delimited: bool) -> list[str]:
        """The keys of all values, those past `length` too, in the order of their first rows."""
        lists = self._lists(array)
        with lists.blame_rows():
            if not self.feature.is_text:
                buckets = pa.array(self.feature.buckets(self._numbers(lists.items), self.vocabulary.old))
                return self.vocabulary.bucket_keys(buckets.unique().to_numpy())
            distinct = _distinct(lists.items)[1]
        gaps = GAP_WORDS if is_delimited else ()
        return [self.vocabulary.key(value, is_delimited) for value in distinct if value not in gaps]

    @property
    def _reads_written_lists(self) -> bool:
        return self.length > 1 and self.vocabulary.takes_written_lists

    def _lists(self, array: pa.Array) -> values.Lists:
        """A gap, like any single value, is a list of one."""
        is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
        is_written = is_text and self._reads_written_lists and values.matches(array, r"^\s*\[.*\]\s*$").any()
        if not (is_written or values.is_list(array.type)):
            return values.Lists(np.ones(len(array), np.int64), array)
        lengths, items = values.lists(array)
        if not array.null_count:
            return values.Lists(lengths, items)
        is_gap = values.flags(array.is_null())
        lengths = lengths + is_gap
        is_added = np.repeat(is_gap, lengths)
        return values.Lists(lengths, items.take(pa.array(np.cumsum(~is_added) - 1, mask=is_added)))

    def _number(self, value: Any, row: int = 0) -> float:
        if value is None or (isinstance(value, str) and value.strip() in GAP_WORDS):
            return self.feature.default
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)
        raise BadValue(row, f"{quoted(value)} is not a number, which a {self.feature.target} needs. {_PLAINLY}")

    def _numbers(self, items: pa.Array) -> np.ndarray:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            numbers = items.cast(pa.float64(), safe=False).fill_null(float(self.feature.default)).to_numpy()
            is_text = pa.types.is_string(items.type) or pa.types.is_large_string(items.type)
            return np.where(np.isnan(numbers), self.feature.default, numbers) if is_text else numbers
        codes, distinct = _distinct(items)
        first_rows = np.unique(codes, return_index=True)[1]
        return np.array([self._number(*pair) for pair in zip(distinct, first_rows, strict=True)], float)[codes]

    def _from_numbers(self, numbers: np.ndarray) -> np.ndarray:
        vocabulary = self.vocabulary
        if self.feature.is_raw:
            if (is_huge := np.abs(numbers) > np.finfo(np.float32).max).any():
                raise BadValue(int(np.argmax(is_huge)), f"the number is too large for a RawFeature. {_PLAINLY}")
            return np.where(np.isnan(numbers), self.feature.default, numbers).astype(np.float32)
        buckets, codes = np.unique(self.feature.buckets(numbers, vocabulary.old), return_inverse=True)
        ids = [vocabulary.ids.get(key, vocabulary.unknown) for key in vocabulary.bucket_keys(buckets)]
        return np.array(ids, np.int32)[codes]


_PLAINLY = "Write a plain number, or leave the cell empty."


def _plain(value: Any) -> Any:
    """NumPy's and pandas' values as Python's, which is what a file's rows become."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.tolist() if hasattr(value, "tolist") else value


def _distinct(items: pa.Array) -> tuple[np.ndarray, Sequence[Any]]:
    if pa.types.is_nested(items.type) and items.null_count < len(items):
        row = int(np.argmax(values.flags(items.is_valid())))
        raise BadValue(row, f"{quoted(items[row].as_py())} is nested. Give a single value or a flat list.")
    if items.null_count == len(items):
        return np.zeros(len(items), np.int32), [None]
    if isinstance(items, pa.ExtensionArray):  # UUIDs
        items = pa.array([value and str(value) for value in items.to_pylist()])
    encoded = (items.cast(pa.float32()) if pa.types.is_float16(items.type) else items).dictionary_encode("encode")
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
