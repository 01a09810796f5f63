"""The kind `nova`: a cell as keys such as `uid_7`, by the rules that the models of `scarabs.nova` were trained with."""

import math
import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import quoted
from scarabs.core.settings.features import Nova
from scarabs.data import values
from scarabs.data.source import BadValue
from scarabs.tables.features.vocabulary import Vocabulary

# What pandas, which reads the CSV files of 0.1.2's programs, takes for a missing value.
GAP_WORDS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None"}
    | {sign + word for sign in ("", "-") for word in ("NaN", "nan", "1.#IND", "1.#QNAN")}
)
WHOLE = re.compile(r"\s*[+-]?\d{1,19}\s*")
NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*")
_FLAGS = {"true": "True", "TRUE": "True", "false": "False", "FALSE": "False"}


def read_lists(array: pa.Array, feature: Nova) -> values.Lists:
    """A single value is a list of one, and so is a missing one."""
    may_be_written = feature.length > 1 and feature.written_lists and values.is_text(array.type)
    if not (values.is_list(array.type) or (may_be_written and values.matches(array, r"^\s*\[.*\]\s*$").any())):
        return values.Lists(np.ones(len(array), np.int64), array)
    lengths, items = values.lists(array)
    is_missing = values.flags(array.is_null()) | ((lengths == 0) & (feature.length == 1))
    is_added = np.repeat(is_missing, lengths + is_missing)
    return values.Lists(lengths + is_missing, items.take(pa.array(np.cumsum(~is_added) - 1, mask=is_added)))


def distinct_values(items: pa.Array) -> tuple[np.ndarray, list[Any]]:
    """Each item's place among the distinct values, and those."""
    if items.null_count == len(items):
        return np.zeros(len(items), np.int32), [None]
    if pa.types.is_nested(items.type):
        row = int(np.argmax(values.flags(items.is_valid())))
        raise BadValue(row, f"{quoted(items[row].as_py())} is nested. Give a single value or a flat list.")
    if isinstance(items, pa.ExtensionArray):  # UUIDs
        items = pa.array([value and str(value) for value in items.to_pylist()])
    encoded = (items.cast(pa.float32()) if pa.types.is_float16(items.type) else items).dictionary_encode("encode")
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


def read_numbers(items: pa.Array, feature: Nova) -> np.ndarray:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if not values.is_text(items.type):
            return items.cast(pa.float64(), safe=False).fill_null(float(feature.default)).to_numpy()
    codes, distinct = distinct_values(items)
    numbers = np.empty(len(distinct))
    for code, value in enumerate(distinct):
        try:
            numbers[code] = feature.default if _is_missing(value, feature) else float(value)
        except (TypeError, ValueError, OverflowError):
            problem = f"{quoted(value)} is not a number, which a {feature.target} needs. Correct or remove it."
            raise BadValue(int(np.argmax(codes == code)), problem) from None
    return numbers[codes]


def read_keys(items: pa.Array, feature: Nova) -> values.Keys:
    if feature.target == "Hash2Feature":
        codes, distinct = distinct_values(items)
        keys = [text_key(value, feature) for value in distinct]
    else:
        buckets, codes = np.unique(_buckets(read_numbers(items, feature), feature), return_inverse=True)
        keys = [_bucket_key(bucket, feature) for bucket in buckets.tolist()]
    if feature.exact:  # its default and its unknown values share a row
        default = default_key(feature)
        keys = [values.GAP if key == default else key for key in keys]
    return values.Keys(codes, pa.array(keys, pa.large_string()))


def default_key(feature: Nova) -> str:
    if feature.target == "Hash2Feature":
        return f"{feature.prefix}_{feature.default if feature.exact else _canonical(feature.default)}"
    return _bucket_key(_buckets(np.array([feature.default], float), feature)[0], feature)


def text_key(value: Any, feature: Nova) -> str:
    if _is_missing(value, feature) or (not feature.exact and isinstance(value, float) and math.isnan(value)):
        return default_key(feature)
    return f"{feature.prefix}_{_as_typed(value, feature.cell_type) if feature.exact else _canonical(value)}"


@lru_cache(maxsize=256)
def rows_of_numbers(vocabulary: Vocabulary, prefix: str) -> dict[str, int]:
    """pandas reads `007` and `1.50` as numbers. This gives the rows of such values by the keys of those numbers."""
    texts = pc.utf8_slice_codeunits(vocabulary.values, len(prefix) + 1)
    places = np.flatnonzero(values.matches(texts, f"^{NUMBER.pattern}$") & values.matches(texts, r"^-?0.|[+.eE]"))
    numbers = (int(text) if WHOLE.fullmatch(text) else float(text) for text in texts.take(places).to_pylist())
    return {f"{prefix}_{_canonical(number)}": int(place) + 1 for number, place in zip(numbers, places, strict=True)}


def _is_missing(value: Any, feature: Nova) -> bool:
    return value is None or (isinstance(value, str) and value.strip() in GAP_WORDS and value not in feature.words)


def _canonical(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = unicodedata.normalize("NFC", str(value).strip())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) if "." in text else _FLAGS.get(text, text)


def _as_typed(value: Any, cell_type: str | None) -> Any:
    """A cell of text as 0.1.2's reader would have typed it: `007` as 7, or `7` as 7.0."""
    if not (cell_type and isinstance(value, str)):
        return value
    if cell_type == "bool":
        return _FLAGS.get(value.lower(), value)
    if cell_type == "int" and WHOLE.fullmatch(value):
        return int(value)
    return float(value) if NUMBER.fullmatch(value) else value


def _buckets(numbers: np.ndarray, feature: Nova) -> np.ndarray:
    """As floats, since 0.1.2's logarithm kept NaN as a key."""
    if not (feature.exact and feature.target == "FloorLogBucket2Feature"):
        numbers = np.where(np.isnan(numbers), feature.default, numbers)
    if feature.min_max is None:
        return np.floor(np.log(np.maximum(numbers, 1)))
    low, high, count = feature.min_max
    above = np.clip(numbers, low, high) - low
    if not feature.exact:
        return np.minimum(np.floor(above * count / (high - low)), count - 1)
    inner = np.where(numbers >= high, int(count - 1), above // count)  # 0.1.2 took the count for a width too
    return np.where(numbers <= low, 0, inner)


def _bucket_key(bucket: float, feature: Nova) -> str:
    return f"{feature.prefix}_{int(bucket) if math.isfinite(bucket) else bucket}"
