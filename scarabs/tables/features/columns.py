"""One encoder for each kind of column. Each turns an Arrow array into table rows and dense values."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import copy
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.arrays import owners_of, places_of, starts_of
from scarabs.core.hashing import hash_text
from scarabs.core.settings import features as settings
from scarabs.data import values
from scarabs.data.histogram import Histogram
from scarabs.data.source import BadValue
from scarabs.tables.features import nova_keys, scales
from scarabs.tables.features.evidence import are_decisive_ids, start_of_last_period, words_are_noise
from scarabs.tables.features.objects import read_entries
from scarabs.tables.features.pretrained import Pretrained
from scarabs.tables.features.profile import TIMES, Profile
from scarabs.tables.features.reading import read_items, read_quantities, read_times, read_vectors
from scarabs.tables.features.vocabulary import UNKNOWN, Vocabulary

PADDING = -1
_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,14}")
F = TypeVar("F", bound=settings.Feature)


class Lookup(Protocol):
    """A vocabulary, or what stands in for one."""

    @property
    def rows(self) -> int: ...

    def lookup(self, texts: pa.Array) -> np.ndarray: ...


class Hashed(NamedTuple):
    """Stands in for a vocabulary. Row 0 is for gaps."""

    buckets: int

    @property
    def rows(self) -> int:
        return self.buckets + 1

    def lookup(self, texts: pa.Array) -> np.ndarray:
        rows = (hash_text(texts) % np.uint64(self.buckets)).astype(np.int32) + 1
        return np.where(values.gaps(texts), UNKNOWN, rows)


Lookups = Mapping[str, Lookup]


class Encoded(NamedTuple):
    ids: list[np.ndarray]  # for each of the column's tables: (rows,), or (rows, length) for a sequence
    values: np.ndarray | None = None  # (rows, dense_size)


class Column(ABC, Generic[F]):
    """`fitted` holds the column's statistics as JSON values.

    A `penalty` there is a factor on `train.embedding_l2` for the table of its values.
    """

    dense_size: int = 0
    pooling: str | None = None  # where a row has several ids
    is_read = True  # whether the input must have this column
    has_one_row = False  # whether every value takes row 0, which then does not mean an unknown one
    vectors: Pretrained | None = None  # of its values, which are then its dense values

    def __init__(self, name: str, feature: F, fitted: dict[str, Any]) -> None:
        self.name, self.feature, self.fitted = name, feature, fitted

    @staticmethod
    def fit(feature: Any, profile: Profile) -> dict[str, Any]:
        return {}

    @property
    def owner(self) -> str | None:
        """The column whose vocabulary this one looks values up in. That table comes first."""
        return None

    def own_tables(self) -> dict[str, int]:
        """The rows of each table that needs no vocabulary."""
        return {}

    def with_vectors(self, vectors: Mapping[str, Pretrained]) -> Self:
        """With its own, or else with those of the column whose table it shares."""
        found = vectors.get(self.name) or vectors.get(self.owner or "")
        if not found or not isinstance(self.feature, settings.Category | settings.Sequence | settings.Text):
            return self
        column = copy(self)
        column.vectors, column.dense_size = found, found.size
        return column

    @abstractmethod
    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded: ...

    def encode_plain(self, cells: list[Any], lookups: Lookups) -> Encoded | None:
        """The same for a few Python values, without the fixed cost of Arrow's calls. `None` unless they are plain."""
        return None


def _plain_rows(cells: list[Any], lookup: Lookup) -> np.ndarray | None:
    keys = values.plain_keys(cells)
    return lookup.lookup_few(keys) if keys is not None and isinstance(lookup, Vocabulary) else None


class CategoryColumn(Column[settings.Category]):
    @property
    def owner(self) -> str:
        return self.feature.share or self.name

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        found = values.keys(array, self.feature.normalize)
        dense = self.vectors.lookup(found.texts)[found.codes] if self.vectors else None
        return Encoded([lookups[self.owner].lookup(found.texts)[found.codes]], dense)

    def encode_plain(self, cells: list[Any], lookups: Lookups) -> Encoded | None:
        rows = None if self.vectors else _plain_rows(cells, lookups[self.owner])
        return None if rows is None else Encoded([rows])


class ItemsColumn(Column[Any]):
    """Items stand in their own order from the left, and padding follows."""

    pooling: str = "mean"
    keep = "first"

    @property
    def owner(self) -> str:
        return str(self.feature.share or self.name)

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        return self.encode_items(read_items(array, self.feature), lookups)

    def encode_items(self, lists: values.Lists, lookups: Lookups) -> Encoded:
        length, rows = self.feature.length or 1, len(lists.lengths)
        with lists.blame_rows():
            found = values.keys(lists.items, self.feature.normalize)
        present = ~values.gaps(found.texts)[found.codes]
        row = owners_of(lists.lengths)[present]
        lengths = np.bincount(row, minlength=rows)
        place = places_of(lengths)
        if self.keep == "last":
            place -= np.maximum(lengths - length, 0)[row]
        kept = (place >= 0) & (place < length)
        ids = np.full((rows, length), PADDING, np.int32)
        codes = found.codes[present][kept]
        ids[row[kept], place[kept]] = lookups[self.owner].lookup(found.texts)[codes]
        return Encoded([ids], self.vectors.means(found.texts, codes, row[kept], rows) if self.vectors else None)


class SequenceColumn(ItemsColumn):
    def __init__(self, name: str, feature: settings.Sequence, fitted: dict[str, Any]) -> None:
        super().__init__(name, feature, fitted)
        self.pooling, self.keep = feature.pooling, feature.keep

    def encode_plain(self, cells: list[Any], lookups: Lookups) -> Encoded | None:
        length = self.feature.length or 1
        ids = np.full((len(cells), length), PADDING, np.int32)
        for row, items in zip(ids, cells, strict=True):
            if type(items) is not list or None in items or (found := _plain_rows(items, lookups[self.owner])) is None:
                return None
            row[: len(found)] = found[-length:] if self.keep == "last" else found[:length]
        return Encoded([ids])


class TextColumn(ItemsColumn):
    SHORT: ClassVar[int] = 64  # words. The sum of a longer text is divided by the root of their number.

    def __init__(self, name: str, feature: settings.Text, fitted: dict[str, Any]) -> None:
        super().__init__(name, feature, fitted)
        self.pooling = fitted["pooling"]

    @staticmethod
    def fit(feature: settings.Text, profile: Profile) -> dict[str, Any]:
        if words_are_noise(profile):  # unchecked, they would memorise the labels before other columns are learnt
            return {"pooling": "mean"}
        # A word is one of many, so a mean and the penalty that suits an id would leave little of it.
        return {"pooling": "sum" if (feature.length or 1) <= TextColumn.SHORT else "root", "penalty": 0.0}


class ObjectColumn(ItemsColumn):
    """A row for each entry, and the rank and magnitude of each number."""

    pooling = "sum"

    def __init__(self, name: str, feature: settings.Object, fitted: dict[str, Any]) -> None:
        super().__init__(name, feature, fitted)
        self.dense_size = 2 * len(feature.numbers or ())

    @staticmethod
    def fit(feature: settings.Object, profile: Profile) -> dict[str, Any]:
        return {"scales": [scales.fit_scale(profile.parts.get(key, Histogram()), 1) for key in feature.numbers or ()]}

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        items, numbers = read_entries(array, self.feature.numbers or ())
        pairs = zip(numbers.T, self.fitted["scales"], strict=True)
        dense = [scales.dense_values(scales.rounded(own, scale), scale) for own, scale in pairs]
        return Encoded(self.encode_items(items, lookups).ids, np.hstack(dense) if dense else None)


class BucketColumn(Column[Any]):
    """Its table has a row for gaps, one for each bucket, and then one for each of the feature's words."""

    @staticmethod
    def fit(feature: settings.Bucket, profile: Profile) -> dict[str, Any]:
        if not feature.boundaries:
            return scales.fit_buckets(profile.histogram, feature.bins or 1)
        edges = np.array(feature.boundaries)
        if scales.needs_double(profile.histogram) or scales.needs_double(Histogram.of(edges)):
            return {"edges": feature.boundaries, "double": True}
        return {"edges": scales.single(edges).tolist()}

    def own_tables(self) -> dict[str, int]:
        return {"buckets": len(self.fitted["edges"]) + 2 + len(self.feature.words or ())}

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        array = read_quantities(array, self.feature)
        if values.is_numeric(array.type) and not self.owner:
            return self.encode_numbers(values.numbers(array))
        if not (self.owner or self.feature.words) and (plain := values.few_plain_numbers(array)) is not None:
            return self.encode_numbers(plain)
        found = values.keys(array, normalize=True)
        ids, dense = self.encode_keys(found)
        if self.owner:
            ids.insert(0, lookups[self.owner].lookup(found.texts))
        return Encoded([rows[found.codes] for rows in ids], None if dense is None else dense[found.codes])

    def encode_keys(self, found: values.Keys) -> Encoded:
        if not (words := self.feature.words):
            return self.encode_numbers(values.numbers_of(found))
        encoded = self.encode_numbers(values.parse_quantities(found.texts)[0])
        word = pc.index_in(found.texts, pa.array(words, found.texts.type)).fill_null(-1).to_numpy()
        encoded.ids[0][word >= 0] = len(self.fitted["edges"]) + 2 + word[word >= 0]
        return encoded

    def encode_numbers(self, numbers: np.ndarray) -> Encoded:
        return Encoded([scales.buckets(scales.rounded(numbers, self.fitted), self.fitted)])


class NumberColumn(BucketColumn):
    """A bucket, the number's rank in the training data, which no skew can upset, and its magnitude."""

    def __init__(self, name: str, feature: Any, fitted: dict[str, Any]) -> None:
        super().__init__(name, feature, fitted)
        self.dense_size = 2 if "magnitude" in fitted else 1

    @staticmethod
    def fit(feature: Any, profile: Profile) -> dict[str, Any]:
        return scales.fit_scale(profile.histogram, feature.bins)

    def encode_plain(self, cells: list[Any], lookups: Lookups) -> Encoded | None:
        if not (self.feature.unit or self.feature.words):
            cells = [int(cell) if type(cell) is str and _WHOLE_NUMBER.fullmatch(cell) else cell for cell in cells]
        if not all(cell is None or (type(cell) in (int, float) and abs(cell) < 2**53) for cell in cells):
            return None
        encoded = self.encode_numbers(np.array(cells, np.float64))
        if not self.owner:
            return encoded
        rows = _plain_rows(cells, lookups[self.owner])
        return None if rows is None else Encoded([rows, *encoded.ids], encoded.values)

    def encode_numbers(self, numbers: np.ndarray) -> Encoded:
        numbers = scales.rounded(numbers, self.fitted)
        return Encoded([scales.buckets(numbers, self.fitted)], scales.dense_values(numbers, self.fitted))


class IntegerColumn(NumberColumn):
    # Rare ids that decide much of the label need large rows, which the usual penalty lets them reach only by luck.
    PENALTY_IF_DECISIVE: ClassVar[float] = 0.03

    @staticmethod
    def fit(feature: Any, profile: Profile) -> dict[str, Any]:
        fitted = NumberColumn.fit(feature, profile)
        if feature.min_count == 1 and are_decisive_ids(profile):
            fitted["penalty"] = IntegerColumn.PENALTY_IF_DECISIVE
        return fitted

    @property
    def owner(self) -> str:
        return self.name


class TimestampColumn(Column[settings.Timestamp]):
    """Places in the calendar, and on the time line. Row 0 of each table is for gaps."""

    SIZES: ClassVar[dict[str, int]] = {"hour": 24, "weekday": 7, "day": 31, "month": 12, "week": 52}
    PERIODS: ClassVar[int] = 16
    # The days that the training times must span before a part is learnt. A later time must find its row trained.
    SPANS: ClassVar[dict[str, int]] = {"day": 90, "month": 350, "week": 360}

    def __init__(self, name: str, feature: settings.Timestamp, fitted: dict[str, Any]) -> None:
        super().__init__(name, feature, fitted)
        self.parts: list[str] = list(dict.fromkeys([*feature.parts, *fitted.get("parts", ())]))
        self.dense_size = 2 if feature.timeline else 0

    @staticmethod
    def fit(feature: settings.Timestamp, profile: Profile) -> dict[str, Any]:
        if not feature.timeline:
            return {}
        times = profile.parts.get(TIMES, Histogram())
        fitted = scales.fit_scale(times, TimestampColumn.PERIODS)
        scale = fitted["magnitude"]
        # A later time than any in training counts as the latest, since a trend need not go on.
        scale["high"] = min(scale["high"], fitted["knots"][-1])
        days = (scale["high"] - max(scale["low"], fitted["knots"][0])) / 86_400
        if profile.has_binary_label and (until := start_of_last_period(times, TimestampColumn.PERIODS)) is not None:
            stopped = Histogram.of(np.minimum(times.values, until), times.counts)
            fitted = scales.fit_scale(stopped, TimestampColumn.PERIODS) | {"until": until}
        return fitted | {"parts": [part for part, span in TimestampColumn.SPANS.items() if days >= span]}

    def own_tables(self) -> dict[str, int]:
        timeline = {"buckets": len(self.fitted["edges"]) + 2} if self.feature.timeline else {}
        return {part: self.SIZES[part] + 1 for part in self.parts} | timeline

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        seconds = read_times(array, self.feature)
        hours = np.floor(np.nan_to_num(seconds) / 3600).astype(np.int64)
        days = hours // 24
        months = days.astype("datetime64[D]").astype("datetime64[M]")
        day_of_year = days - months.astype("datetime64[Y]").astype("datetime64[D]").astype(np.int64)
        parts = {
            "hour": hours % 24,
            "weekday": (days + 3) % 7,  # 1970 began on a Thursday; Monday is 0
            "day": days - months.astype("datetime64[D]").astype(np.int64),
            "month": months.astype(np.int64) % 12,
            "week": np.minimum(day_of_year // 7, 51),
        }
        ids = [np.where(np.isnan(seconds), 0, parts[part] + 1) for part in self.parts]
        if not self.feature.timeline:
            return Encoded(ids)
        seconds = np.minimum(seconds, self.fitted.get("until", np.inf))
        return Encoded([*ids, scales.buckets(seconds, self.fitted)], scales.dense_values(seconds, self.fitted))


class VectorColumn(Column[settings.Vector]):
    """Standardised as a whole, which keeps an embedding's geometry, unless its places are unlike one another.

    Row 0 of its table is for gaps.
    """

    LIMIT: ClassVar[float] = 10.0  # standard deviations
    UNLIKE: ClassVar[float] = 5.0  # the ratio of the whole's deviation to a place's

    def __init__(self, name: str, feature: settings.Vector, fitted: dict[str, Any]) -> None:
        super().__init__(name, feature, fitted)
        self.dense_size = feature.size or 1

    @staticmethod
    def fit(feature: settings.Vector, profile: Profile) -> dict[str, Any]:
        whole = scales.in_single(profile.histogram)
        mean, deviation = scales.moments(whole.values, whole.counts)
        places = [scales.moments(place.values, place.counts) for place in profile.parts.values()]
        if any(0 < own * VectorColumn.UNLIKE < deviation for _, own in places) and len(whole.bins) > 2:
            return {"mean": [own for own, _ in places], "deviation": [own or 1.0 for _, own in places], "double": True}
        return {"mean": mean, "deviation": deviation or 1.0}

    def own_tables(self) -> dict[str, int]:
        return {"present": 2}

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        present, numbers = read_vectors(array, self.feature)
        scaled = (scales.rounded(numbers, self.fitted) - self.fitted["mean"]) / self.fitted["deviation"]
        dense = np.zeros((len(array), self.dense_size), np.float32)
        dense[present] = np.nan_to_num(np.clip(scaled, -self.LIMIT, self.LIMIT))
        return Encoded([present], dense)


class NovaColumn(Column[settings.Nova]):
    """The mean of a row for each of its first keys. A `RawFeature` has one row, and its numbers as they are."""

    def __init__(self, name: str, feature: settings.Nova, fitted: dict[str, Any]) -> None:
        super().__init__(name, feature, fitted)
        self.is_read = feature.is_read
        self.has_one_row = not feature.is_read or feature.target == "RawFeature"
        if feature.target == "RawFeature":
            self.dense_size = feature.length
        elif feature.length > 1:
            self.pooling = "mean"

    @property
    def owner(self) -> str:
        return self.feature.share or self.name

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        feature, lists = self.feature, nova_keys.read_lists(array, self.feature)
        with lists.blame_rows():
            if self.dense_size:
                return Encoded([np.zeros(len(array), np.int32)], self._padded(self._raw(lists), lists, feature.default))
            found = nova_keys.read_keys(lists.items, feature)
        vocabulary = lookups[self.owner]
        rows = vocabulary.lookup(found.texts)
        if values.is_numeric(lists.items.type):
            self._look_up_as_numbers(rows, found.texts, vocabulary)
        padding = PADDING if self.pooling and not feature.exact else UNKNOWN
        return Encoded([self._padded(rows[found.codes], lists, padding)])

    def encode_plain(self, cells: list[Any], lookups: Lookups) -> Encoded | None:
        feature, vocabulary = self.feature, lookups[self.owner]
        is_plain = all(cell is None or type(cell) in (str, int, float) for cell in cells)
        if not is_plain or feature.target != "Hash2Feature" or self.pooling or not isinstance(vocabulary, Vocabulary):
            return None
        rows = vocabulary.lookup_few([nova_keys.text_key(cell, feature) for cell in cells])
        return Encoded([rows]) if feature.exact or rows.all() else None

    def _look_up_as_numbers(self, rows: np.ndarray, keys: pa.Array, vocabulary: Lookup) -> None:
        unknown = np.flatnonzero(rows == UNKNOWN)
        if len(unknown) and not self.feature.exact and isinstance(vocabulary, Vocabulary):
            by_number = nova_keys.rows_of_numbers(vocabulary, self.feature.prefix)
            rows[unknown] = [by_number.get(key, UNKNOWN) for key in keys.take(unknown).to_pylist()]

    def _raw(self, lists: values.Lists) -> np.ndarray:
        numbers = nova_keys.read_numbers(lists.items, self.feature)
        if (is_huge := np.abs(numbers) > scales.LARGEST).any():
            raise BadValue(int(np.argmax(is_huge)), "the number is too large for a RawFeature. Correct or remove it.")
        return np.where(np.isnan(numbers), self.feature.default, numbers)

    def _padded(self, items: np.ndarray, lists: values.Lists, padding: float) -> np.ndarray:
        places = np.arange(self.feature.length)
        present = places < lists.lengths[:, None]
        matrix = np.full(present.shape, padding, items.dtype)
        matrix[present] = items[(starts_of(lists.lengths)[:, None] + places)[present]]
        return matrix


COLUMNS: dict[str, type[Column[Any]]] = {
    "category": CategoryColumn,
    "sequence": SequenceColumn,
    "text": TextColumn,
    "object": ObjectColumn,
    "number": NumberColumn,
    "integer": IntegerColumn,
    "bucket": BucketColumn,
    "timestamp": TimestampColumn,
    "vector": VectorColumn,
    "nova": NovaColumn,
}
