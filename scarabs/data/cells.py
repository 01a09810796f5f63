"""One row's cells by their role, for the tasks that read a row at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from scarabs.core.errors import quoted
from scarabs.data.source import BadValue, Chunk, column_of, python_values

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# The parts of a list or dict as Python and NumPy print them, which is what pandas writes into a CSV file.
_PRINTED = re.compile(rf"({_QUOTED})|(,\s*dtype=[^)]*\)|array\(|np\.\w+\(|\))|\b(None|nan|True|False)\b", re.DOTALL)
_CONSTANTS = {"None": "null", "nan": "null", "True": "true", "False": "false"}


def _as_json(part: re.Match[str]) -> str:
    if part[1]:
        return json.dumps(part[1][1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape"))
    return _CONSTANTS.get(part[3], "")


def parsed(text: str) -> Any:
    """A list or mapping that was written as JSON, or printed. Any other text as it is."""
    if text.lstrip()[:1] not in ("[", "{"):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, RecursionError):
        # NumPy prints no commas.
        gaps = rf"({_QUOTED}|[\w.+-]+|[}}\]])(\s+(?=[\"{{\[\w-]))?"
        return json.loads(
            re.sub(gaps, lambda item: f"{item[1]}," if item[2] else item[1], _PRINTED.sub(_as_json, text))
        )
    return text


def written(value: Any) -> str:
    """A number among texts. One fraction in a column makes floats of all."""
    if isinstance(value, str):
        return value
    is_whole = value % 1 == 0 and not isinstance(value, bool)
    return json.dumps(int(value) if is_whole else value)


@dataclass
class Cells:
    values: dict[str, Any]
    names: Mapping[str, str]
    chunk: Chunk
    row: int
    tally: Counter[Any]  # added to the chunk's if the row is kept

    def bad(self, role: str | None, problem: str) -> BadValue:
        return BadValue(self.row, problem, role and self.names[role])

    def get(self, role: str) -> Any:
        value = self.values.get(role)
        return None if isinstance(value, float) and value != value else value

    def text(self, role: str) -> str:
        """A missing text is an empty one, and is counted."""
        value = self.get(role)
        if not isinstance(value, str | int | float | None):
            raise self.bad(role, f"{quoted(value)} is not text. Store it as text, or name another in data.columns.")
        text = "" if value is None else written(value)
        self.tally["empty"] += not text.strip()
        return text

    def nested(self, role: str) -> Any:
        value = self.get(role)
        value = parsed(value) if isinstance(value, str) else value
        if isinstance(value, list):  # objects that had no type in common
            return [parsed(item) if isinstance(item, str) and item.startswith('{"') else item for item in value]
        return value

    def words(self, role: str) -> list[str]:
        """A list of single values, or a text with spaces between them."""
        value = self.get(role)
        value = parsed(value) if isinstance(value, str) else value
        if value is None:
            return []
        value = value.split() if isinstance(value, str) else value
        if not (isinstance(value, list) and all(isinstance(item, str | int | float) for item in value)):
            raise self.bad(role, f"{quoted(value)} is not a list of words without missing values. Write it as one.")
        return list(map(written, value))

    def objects(self, role: str, form: str) -> list[dict[str, Any]]:
        """A list of mappings, or one mapping of lists, as Hugging Face's `datasets` stores them."""
        value = self.nested(role) or []
        if isinstance(value, dict):
            lists = {key: cell if isinstance(cell, list) else [cell] for key, cell in value.items() if cell is not None}
            with suppress(ValueError):
                value = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
            raise self.bad(role, f"{quoted(value)} is not a list such as [{form}]. Write it so.")
        return value

    def offset(self, role: str, value: Any) -> int | None:
        if value is None:
            return None
        if not re.fullmatch(r"\d{1,9}(\.0)?", str(value)):
            raise self.bad(role, f"{quoted(value)} is not an offset. Count characters from 0.")
        return int(float(value))


def cells_of(chunk: Chunk, names: Mapping[str, str]) -> Iterator[Cells]:
    present = {role: name for role, name in names.items() if name in chunk.table.column_names}
    columns = {role: _as_python(chunk, name) for role, name in present.items()}
    for row in range(len(chunk)):
        yield Cells({role: cells[row] for role, cells in columns.items()}, names, chunk, row, Counter())


def _as_python(chunk: Chunk, name: str) -> list[Any]:
    array = column_of(chunk.table, name)
    try:
        return python_values(array)
    except UnicodeDecodeError:  # Parquet's reader does not check
        with chunk.blame():
            for row, cell in enumerate(array):
                try:
                    cell.as_py()
                except UnicodeDecodeError:
                    raise BadValue(row, "the text is not UTF-8. Save it again, decoded.", name) from None
        raise
