"""Labels that are numbers with names, as `ClassLabel` of `datasets` has them. -1 marks a row without a label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def class_names_of(feature: Any) -> list[str]:
    """From a feature as `datasets` writes it in JSON or in a README: a `ClassLabel`, or a list of them."""
    for _ in range(4):
        if isinstance(feature, list) and len(feature) == 1:
            feature = feature[0]
        if not isinstance(feature, Mapping):
            break
        names = feature.get("names")
        if isinstance(names, Mapping) and all(str(number).isdecimal() for number in names):
            names = [names[number] for number in sorted(names, key=int)]
        if isinstance(names, list):
            return list(map(str, names))
        inner = ("feature", "dtype", "sequence", "list", "large_list", "class_label")
        feature = next((feature[key] for key in inner if isinstance(feature.get(key), Mapping | list)), None)
    return []


def _is_list(array: pa.Array) -> bool:
    return isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def class_numbers(array: pa.Array) -> pa.Array:
    """A CSV file holds them as text, and a column with missing values as floats. Anything else becomes a null."""
    if pa.types.is_integer(array.type):
        return array.cast(pa.int64())
    texts = pc.utf8_trim_whitespace(array.cast(pa.large_string()))
    is_whole = pc.match_substring_regex(texts, r"^-?\d{1,9}(\.0*)?$")
    return pc.if_else(is_whole, texts, None).cast(pa.float64()).cast(pa.int64())


def is_unlabelled(array: pa.Array) -> np.ndarray:
    """For each row: whether its label, or any in its list, is negative."""
    if not _is_list(array):
        return np.asarray(pc.less(class_numbers(array), 0).fill_null(False))
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    rows = np.repeat(np.arange(len(array)), lengths)
    return np.bincount(rows[is_unlabelled(array.flatten())], minlength=len(array)) > 0


@dataclass(frozen=True)
class ClassColumn:
    """How one source's numbers become those that the model learns."""

    values: Sequence[int | str]  # for each of the source's own numbers
    names: Sequence[str]  # by the model's numbers. Empty where the model learns the names themselves.

    def translated(self, array: pa.Array) -> pa.Array:
        if _is_list(array):
            lengths = pc.list_value_length(array).fill_null(0).to_numpy()
            offsets = np.append(0, np.cumsum(lengths)).astype(np.int64)
            return pa.LargeListArray.from_arrays(offsets, self.translated(array.flatten()), mask=array.is_null())
        numbers = class_numbers(array)
        is_named = pc.and_(pc.greater_equal(numbers, 0), pc.less(numbers, len(self.values)))
        is_stray = pc.and_kleene(array.is_valid(), pc.greater_equal(numbers, len(self.values)).fill_null(True))
        are_numbers = all(isinstance(value, int) for value in self.values) and not pc.any(is_stray).as_py()
        values = pa.array(self.values if are_numbers else list(map(str, self.values)))
        found = values.take(pc.if_else(is_named, numbers, None))
        # What has no name stays as it is written, for the task to refuse by its row.
        return found if are_numbers else pc.if_else(is_stray, array.cast(pa.string()), found)
