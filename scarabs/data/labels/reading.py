"""The label in one row of texts or images: a single value, a number, a flag or a list."""

import math
import re
import unicodedata
from typing import Any

import pyarrow as pa

from scarabs.core.errors import quoted
from scarabs.data import values
from scarabs.data.cells import Cells, parsed, written

FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}


def key_of(value: Any) -> str:
    """As `values.keys` spells it: 7, 7.0 and " 7" are one class."""
    text = unicodedata.normalize("NFC", written(value).strip())
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def number_in(cells: Cells, value: Any) -> float | None:
    if isinstance(value, str) and (mark := values.decimal_mark(cells.chunk.table)):
        value = values.plainly_written(pa.array([value]), mark)[0].as_py()
    try:
        return number if "_" not in str(value) and math.isfinite(number := float(value)) else None
    except (TypeError, ValueError):
        return None


def single(cells: Cells, role: str) -> Any:
    value = cells.get(role)
    if not isinstance(value, str | int | float | None):
        raise cells.bad(role, f"{quoted(value)} is not a single label. Write a word or a number.")
    if value is None or not key_of(value):
        raise cells.bad(role, "the label is missing. Fill it in.")
    return value


def several(cells: Cells, role: str, is_set: bool) -> list[Any] | None:
    """The cell as a list. Where it need not be one, `None` unless it is written as one."""
    value = cells.get(role)
    value = parsed(value.strip()) if isinstance(value, str) else value
    if isinstance(value, str) and (is_set or re.fullmatch(r"\[.*,.*\]", value)):
        value = [item.strip() for item in re.split(r"[,;|]", value.strip("[]")) if item.strip()]
    if not isinstance(value, list):
        if not is_set:
            return None
        return [] if value is None else [single(cells, role)]
    if not all(isinstance(item, str | int | float) for item in value):
        raise cells.bad(role, f"{quoted(value)} has a missing or nested label. Write words or numbers.")
    return value


def flag_in(cells: Cells, role: str) -> int:
    if (flag := FLAGS.get(key_of(value := single(cells, role)).lower())) is None:
        raise cells.bad(role, f"{quoted(value)} is not 0 or 1, as each of several label columns must be.")
    return flag
