"""What `data.features` may say about a column."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.settings.base import Count, Settings, parse

TimePart = Literal["hour", "weekday", "day", "month"]
NovaTarget = Literal["Hash2Feature", "MinMaxBucket2Feature", "FloorLogBucket2Feature", "RawFeature"]

# A rarer whole number is read as a quantity alone.
INTEGER_MIN_COUNT = 10


class Feature(Settings):
    kind: str
    """[How the column is encoded](features.md#kinds)."""


class Ids(Feature):
    """A column whose values each get an embedding row."""

    min_count: Count | None = None
    """Rarer values are treated as unknown. Unset: `data.min_count`, or else 1; but 2 for an inferred column that is
    unique in every row."""
    max_size: Count | None = None
    """The maximum size of the vocabulary. The most frequent values are kept."""
    hash_buckets: Annotated[Count, Field(lt=2**31 - 1)] | None = None  # ids are 32-bit
    """Hashes values into this many embeddings, with no vocabulary. Excludes `min_count` and `max_size`."""
    share: str | None = None
    """Another column, whose vocabulary and embeddings this one uses."""
    normalize: bool | None = None
    """Whether [spellings that look alike](features.md#categories) count as one value. Unset: they do."""

    @model_validator(mode="after")
    def _one_source_of_rows(self) -> Self:
        limits = self.min_count or self.max_size
        if self.share and (limits or self.hash_buckets):
            raise ValueError("a shared table takes min_count, max_size and hash_buckets from its owner; set them there")
        if self.hash_buckets and limits:
            raise ValueError("hash_buckets keeps no vocabulary, so leave out min_count and max_size")
        return self


class Category(Ids):
    kind: Literal["category"] = "category"


class Items(Ids):
    """A column with several ids in a row."""

    length: Count | None = None
    """The maximum number of items in a row. Unset: that of the longest training row; or if that is over 50, enough for
    99% of the rows, up to 512."""


class Sequence(Items):
    kind: Literal["sequence"] = "sequence"
    keep: Literal["last", "first"] = "last"
    """Which end of a longer list is kept."""
    pooling: Literal["mean", "sum"] = "mean"
    """How the items' embeddings are pooled."""
    separator: str | None = Field(None, min_length=1)
    """The separator in strings such as `a|b`, or `whitespace`. Unset: [detected](features.md#lists)."""
    wrapped: bool | None = None
    """Whether lists are also written as `(a, b)`, `{a,b}` or `array([1, 2])`. Unset: detected."""


class Text(Items):
    """Free text, read as its words."""

    kind: Literal["text"] = "text"


class Object(Items):
    """A JSON object, struct or map, read as its entries."""

    kind: Literal["object"] = "object"
    numbers: list[str] | None = None
    """The keys to read as numbers, with dots between nested keys. Unset: the 64 that most often hold a number."""


class Quantity(Feature):
    unit: str | None = Field(None, min_length=1)
    """[The unit or currency](features.md#numbers) that cells may carry, such as `kg`, `$` or `%`. `seconds` reads
    durations, and `clock` times of day. Unset: detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of text such as `1,234.50`. Unset: detected."""
    words: list[str] | None = None
    """Words among the numbers, such as `unknown`. Each gets an embedding, and any other word is a missing value. Unset:
    detected."""


class Number(Quantity):
    kind: Literal["number"] = "number"
    bins: Count = 16
    """The number of quantile buckets."""


class Integer(Quantity):
    """Whole numbers, read both as ids and as quantities."""

    kind: Literal["integer"] = "integer"
    bins: Count = 16
    """The number of quantile buckets."""
    min_count: Count | None = None
    """Rarer values get no embedding of their own. Unset: 10, or 1 if the values behave as ids; or `data.min_count` if
    that is higher."""
    max_size: Count | None = None
    """The maximum size of the vocabulary. The most frequent values are kept."""


class Bucket(Quantity):
    kind: Literal["bucket"] = "bucket"
    bins: Count | None = None
    """The number of quantile buckets. Unset: 16, unless there are `boundaries`."""
    boundaries: list[float] | None = Field(None, min_length=1)
    """Bucket edges in ascending order, in place of `bins`. A number on an edge goes into the higher bucket."""

    @model_validator(mode="after")
    def _one_way_to_cut(self) -> Self:
        if self.bins and self.boundaries:
            raise ValueError("give bins or boundaries, not both")
        if self.boundaries and self.boundaries != sorted(set(self.boundaries)):
            raise ValueError("boundaries must rise")
        return self


class Timestamp(Feature):
    kind: Literal["timestamp"] = "timestamp"
    parts: list[TimePart] = Field(["hour", "weekday"], min_length=1)
    """The calendar parts that get embeddings."""
    timeline: bool | None = None
    """`false` uses only `parts`, without [the absolute time and the season](features.md#times). Unset: they are
    used."""
    words: list[str] | None = None
    """Words among the dates that count as missing, such as `never`. Unset: detected, where the kind is inferred."""
    format: str | None = None
    """A `strptime` format. Unset: [detected](formats.md#values)."""
    day_first: bool | None = None
    """`data.day_first` for this column."""
    serial_days: bool | None = None
    """Whether a number such as 45688 is a spreadsheet's serial date. Unset: detected."""


class Vector(Feature):
    kind: Literal["vector"] = "vector"
    size: Count | None = None
    """The length of the vector. Unset: the most common length."""
    separator: str | None = Field(None, min_length=1)
    """As for a `sequence`."""
    wrapped: bool | None = None
    """As for a `sequence`."""


class Nova(Ids):
    """A feature of a `scarabs.nova` config. Only that package writes these, so the kind is not among `KINDS`."""

    kind: Literal["nova"] = "nova"
    target: NovaTarget
    prefix: str  # of its keys
    length: Count
    default: Any
    min_max: list[int | float] | None = None  # minv, maxv and sep
    # The rest describes a vocabulary that was stored. As in 0.1.2, an `exact` feature tells 1 from 1.0, and its
    # missing values, unknown values and padding all take row 0.
    exact: bool = False
    is_read: bool = True  # if not, it always takes row 0
    cell_type: Literal["int", "float", "bool"] | None = None  # what 0.1.2's reader made of the column's cells
    words: list[str] = Field(default_factory=list)  # values such as `NA`, which would otherwise count as missing
    written_lists: bool = True  # whether the text `[a, b]` is a list


QUANTITIES = (Number, Integer, Bucket)
KINDS: dict[str, type[Feature]] = {
    kind.model_fields["kind"].default: kind
    for kind in (Category, Sequence, Text, Object, Number, Integer, Bucket, Timestamp, Vector)
}


def parse_feature(column: str, given: Any) -> Feature:
    at = f"data.features.{column}"
    if isinstance(given, Feature):
        return given
    if isinstance(given, str):
        given = {"kind": given}
    if not isinstance(given, Mapping):
        raise InputError(f"{at} is {quoted(given)}, but must be a kind or a mapping such as {{kind: category}}.")
    if "kind" not in given:
        raise InputError(f"{at} has the keys {listed(given)} but no 'kind'. Add one of {listed(KINDS)}.")
    kind = str(given["kind"])
    if kind == "nova":
        return parse(Nova, dict(given), at)
    if kind not in KINDS:
        raise InputError(f"{at}.kind cannot be {quoted(kind)}. {suggestion(kind, KINDS, 'kinds')}")
    return parse(KINDS[kind], dict(given), at)
