"""One encoder for each kind of column. Each turns an Arrow array into table rows and dense values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data import values
from scarabs.data.histogram import Histogram
from scarabs.data.source import BadValue
from scarabs.features.profile import Profile, quantities
from scarabs.features.vocabulary import UNKNOWN, Vocabulary
from scarabs.hashing import hash_text
from scarabs.settings import features as settings

PADDING = -1
F = TypeVar("F", bound=settings.Feature)


class Hashed(NamedTuple):
    """Stands in for a vocabulary. Row 0 is for gaps."""

    buckets: int

    @property
    def rows(self) -> int:
        return self.buckets + 1

    def lookup(self, texts: pa.Array) -> np.ndarray:
        rows = (hash_text(texts) % np.uint64(self.buckets)).astype(np.int32) + 1
        return np.where(values.flags(pc.equal(texts, values.GAP)), UNKNOWN, rows)


Lookups = Mapping[str, Vocabulary | Hashed]


class Encoded(NamedTuple):
    ids: list[np.ndarray]  # for each of the column's tables: (rows,), or (rows, length) for a sequence
    values: np.ndarray | None = None  # (rows, dense_size)


class Column(ABC, Generic[F]):
    """`fitted` holds the column's statistics as JSON values."""

    dense_size: int = 0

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

    @abstractmethod
    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded: ...

    def encode_plain(self, cells: list[Any], lookups: Lookups) -> Encoded | None:
        """The same for a few Python values, without the fixed cost of Arrow's calls. `None` unless they are plain."""
        return None


def _plain_rows(cells: list[Any], lookup: Vocabulary | Hashed) -> np.ndarray | None:
    keys: list[Any] = list(map(values.plain_key, cells))
    return None if None in keys or isinstance(lookup, Hashed) else lookup.lookup_few(keys)


def _look_up(array: pa.Array, lookup: Vocabulary | Hashed) -> np.ndarray:
    found = values.keys(array)
    return lookup.lookup(found.texts)[found.codes]


class CategoryColumn(Column[settings.Category]):
    @property
    def owner(self) -> str:
        return self.feature.share or self.name

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        return Encoded([_look_up(array, lookups[self.owner])])

    def encode_plain(self, cells: list[Any], lookups: Lookups) -> Encoded | None:
        rows = _plain_rows(cells, lookups[self.owner])
        return None if rows is None else Encoded([rows])


class SequenceColumn(Column[settings.Sequence]):
    """Items stand in their own order from the left, and padding follows."""

    @property
    def owner(self) -> str:
        return self.feature.share or self.name

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        length = self.feature.length or 1
        lists = values.lists(array, self.feature.separator)
        with lists.blame_rows():
            found = values.keys(lists.items)
        present = ~values.flags(pc.equal(found.texts, values.GAP))[found.codes]
        row = np.repeat(np.arange(len(array)), lists.lengths)[present]
        lengths = np.bincount(row, minlength=len(array))
        place = np.arange(len(row)) - (np.cumsum(lengths) - lengths)[row]
        if self.feature.keep == "last":
            place -= np.maximum(lengths - length, 0)[row]
        kept = (place >= 0) & (place < length)
        ids = np.full((len(array), length), PADDING, np.int32)
        ids[row[kept], place[kept]] = lookups[self.owner].lookup(found.texts)[found.codes[present][kept]]
        return Encoded([ids])


def _quantile_edges(histogram: Histogram, bins: int) -> list[float]:
    """Where each bucket but the first starts. A value that fills a bucket gets one to itself."""
    if not histogram.total:
        return []
    if len(histogram.bins) <= bins:
        return histogram.values[1:].tolist()
    starts = histogram.quantiles(np.arange(1, bins) / bins)
    heavy = starts[histogram.counts[starts] >= histogram.total / bins]
    edges = np.union1d(starts, heavy + 1)
    return histogram.values[edges[(edges > 0) & (edges < len(histogram.bins))]].tolist()


class BucketColumn(Column[Any]):
    """Row 0 is for gaps. A number on an edge belongs to the bucket above it."""

    @staticmethod
    def fit(feature: settings.Bucket, profile: Profile) -> dict[str, Any]:
        if feature.boundaries:
            return {"edges": quantities(np.array(feature.boundaries)).tolist()}
        return {"edges": _quantile_edges(profile.histogram, feature.bins or 1)}

    def own_tables(self) -> dict[str, int]:
        return {"buckets": len(self.fitted["edges"]) + 2}

    def buckets(self, numbers: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(numbers), 0, np.searchsorted(self.fitted["edges"], numbers, side="right") + 1)

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        return Encoded([self.buckets(quantities(values.numbers(array)))])


class NumberColumn(BucketColumn):
    """A bucket, and the number's rank in the training data scaled to unit variance, which no skew can upset."""

    dense_size = 1
    KNOTS: ClassVar[int] = 64

    @staticmethod
    def fit(feature: Any, profile: Profile) -> dict[str, Any]:
        histogram = profile.histogram
        if not histogram.total:
            return {"edges": [], "knots": [0.0], "ranks": [0.0]}
        knots = np.unique(histogram.quantiles(np.linspace(0, 1, NumberColumn.KNOTS + 1)))
        shares = (np.cumsum(histogram.counts) - histogram.counts / 2) / histogram.total
        return {
            "edges": _quantile_edges(histogram, feature.bins),
            "knots": histogram.values[knots].tolist(),
            "ranks": ((shares[knots] - 0.5) * 12**0.5).tolist(),
        }

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        return self.encode_numbers(values.numbers(array))

    def encode_plain(self, cells: list[Any], lookups: Lookups) -> Encoded | None:
        if not all(cell is None or (type(cell) in (int, float) and abs(cell) < 2**53) for cell in cells):
            return None
        encoded = self.encode_numbers(np.array(cells, np.float64))
        if not self.owner:
            return encoded
        rows = _plain_rows(cells, lookups[self.owner])
        return None if rows is None else Encoded([rows, *encoded.ids], encoded.values)

    def encode_numbers(self, numbers: np.ndarray) -> Encoded:
        numbers = quantities(numbers)
        ranks = np.where(np.isnan(numbers), 0, np.interp(numbers, self.fitted["knots"], self.fitted["ranks"]))
        return Encoded([self.buckets(numbers)], ranks[:, None])


class IntegerColumn(NumberColumn):
    @property
    def owner(self) -> str:
        return self.name

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        found = values.keys(array)
        (buckets,), ranks = self.encode_numbers(values.numbers_of(found))
        assert ranks is not None
        ids = lookups[self.name].lookup(found.texts)
        return Encoded([ids[found.codes], buckets[found.codes]], ranks[found.codes])


class TimestampColumn(Column[settings.Timestamp]):
    """Places in the calendar. Row 0 is for gaps."""

    SIZES: ClassVar[dict[str, int]] = {"hour": 24, "weekday": 7, "day": 31, "month": 12}

    def _from_number(self, counts: np.ndarray) -> np.ndarray:
        """A spreadsheet counts days from the end of 1899. As seconds, those would all lie on one day of 1970."""
        is_serial = (counts > 20_000) & (counts < 80_000) & bool(self.feature.serial_days)
        return np.where(is_serial, np.round((counts - 25_569) * 86_400), values.epoch_seconds(counts))

    def own_tables(self) -> dict[str, int]:
        return {part: self.SIZES[part] + 1 for part in self.feature.parts}

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        seconds = values.instants(array, self.feature.format, self._from_number, self.feature.day_first)
        hours = np.floor(np.clip(np.nan_to_num(seconds), -1e12, 1e12) / 3600).astype(np.int64)
        days = hours // 24
        months = days.astype("datetime64[D]").astype("datetime64[M]")
        parts = {
            "hour": hours % 24,
            "weekday": (days + 3) % 7,  # 1970 began on a Thursday; Monday is 0
            "day": days - months.astype("datetime64[D]").astype(np.int64),
            "month": months.astype(np.int64) % 12,
        }
        return Encoded([np.where(np.isnan(seconds), 0, parts[part] + 1) for part in self.own_tables()])


class VectorColumn(Column[settings.Vector]):
    """Standardised as a whole, which keeps an embedding's geometry. Row 0 of its table is for gaps."""

    LIMIT: ClassVar[float] = 10.0  # standard deviations

    def __init__(self, name: str, feature: settings.Vector, fitted: dict[str, Any]) -> None:
        super().__init__(name, feature, fitted)
        self.dense_size = feature.size or 1

    @staticmethod
    def fit(feature: settings.Vector, profile: Profile) -> dict[str, Any]:
        histogram = profile.histogram
        if not histogram.total:
            return {"mean": 0.0, "deviation": 1.0}
        mean = np.average(histogram.values, weights=histogram.counts)
        deviation = np.average((histogram.values - mean) ** 2, weights=histogram.counts) ** 0.5
        return {"mean": float(mean), "deviation": float(deviation) or 1.0}

    def own_tables(self) -> dict[str, int]:
        return {"present": 2}

    def encode(self, array: pa.Array, lookups: Lookups) -> Encoded:
        lists = values.lists(array, self.feature.separator)
        present = lists.lengths > 0
        if (odd := present & (lists.lengths != self.dense_size)).any():
            row = int(np.argmax(odd))
            raise BadValue(
                row,
                f"the vector has {lists.lengths[row]} numbers, not {self.dense_size}. Give every row as many or "
                "none, or add the column to data.ignore.",
            )
        with lists.blame_rows():
            numbers = quantities(values.numbers(lists.items))
        scaled = np.clip((numbers - self.fitted["mean"]) / self.fitted["deviation"], -self.LIMIT, self.LIMIT)
        dense = np.zeros((len(array), self.dense_size), np.float32)
        dense[present] = np.nan_to_num(scaled).reshape(-1, self.dense_size)
        return Encoded([present], dense)


COLUMNS: dict[str, type[Column[Any]]] = {
    "category": CategoryColumn,
    "sequence": SequenceColumn,
    "number": NumberColumn,
    "integer": IntegerColumn,
    "bucket": BucketColumn,
    "timestamp": TimestampColumn,
    "vector": VectorColumn,
}
