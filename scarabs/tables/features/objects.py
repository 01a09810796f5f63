"""JSON objects, structs and maps in a cell, read as their entries."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.errors import quoted
from scarabs.data import values
from scarabs.data.source import BadValue

WRITTEN_OBJECT = r"""^(\[\s*)?\{\s*("[^"]*"|'[^']*'|\d+)\s*:"""
HOLDS_A_NUMBER = "#"  # after a key, as an item of its own
NUMBER_MARK = f"^[^=]*{HOLDS_A_NUMBER}$"
_PYTHON_TOKEN = re.compile(r"""("(?:[^"\\]|\\.)*")|'((?:[^'\\]|\\.)*)'|\b(True|False|None|nan)\b|(\b\d+)(?=:)""")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null", "nan": "null"}


class Entries(NamedTuple):
    items: values.Lists  # such as `size=M` and `price#`
    numbers: np.ndarray  # (rows, keys), with NaN where a row has none


def holds_objects(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind.value_type if values.is_list(kind) else kind) or pa.types.is_map(kind)


def read_entries(array: pa.Array, keys: Sequence[str]) -> Entries:
    cells = array.to_pylist(maps_as_pydicts="lossy") if pa.types.is_nested(array.type) else array.to_pylist()
    places, numbers = {key: place for place, key in enumerate(keys)}, np.full((len(cells), len(keys)), np.nan)
    items, lengths = list[str](), np.zeros(len(cells), np.int64)
    for row, cell in enumerate(cells):
        before = len(items)
        try:
            leaves = list(_leaves("", _parsed(cell) if isinstance(cell, str) else cell))
        except (ValueError, RecursionError):
            raise BadValue(row, f"{quoted(cell)} is not a JSON object. Correct it, or leave the cell empty.") from None
        for key, value in leaves:
            if isinstance(value, bool) or not isinstance(value, int | float):
                items.append(f"{key}={json.dumps(value) if isinstance(value, bool) else value}")
            elif abs(value) < 1e300:
                items += [key + HOLDS_A_NUMBER, *([f"{key}={int(value)}"] if value == math.floor(value) else [])]
                if key in places:
                    numbers[row, places[key]] = value
        lengths[row] = len(items) - before
    return Entries(values.Lists(lengths, pa.array(items, pa.large_string())), numbers)


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    if values.is_gap_word(text.strip()):
        return None
    return json.loads(_PYTHON_TOKEN.sub(_as_json, text))  # pandas writes a dict as Python prints it


def _as_json(token: re.Match[str]) -> str:
    double_quoted, single_quoted, word, number = token.groups()
    if word:
        return _PYTHON_WORDS[word]
    return double_quoted or json.dumps(number or single_quoted.replace("\\'", "'"))


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """In the order of the keys, since a struct's own order depends on the other rows of its file."""
    if isinstance(value, dict):
        for name in sorted(value, key=str):
            yield from _leaves(f"{key}.{name}" if key else str(name), value[name])
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(key, item)
    elif value is not None:
        yield key, value
