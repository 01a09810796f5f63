"""Bringing files that name their classes to one numbering, and leaving out their unlabelled rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scarabs.core.console import warn_once
from scarabs.core.errors import InputError, counted, listed, quoted
from scarabs.data.class_columns import ClassColumn
from scarabs.data.labels.binary import is_binary
from scarabs.data.source import Piece, Source, column_of

Values = Mapping[str, Any]  # from a class's name to the value that a model knows it by
_NO_LABEL = ("", "?", "-1", "-1.0", "nan", "NA", "None")


def _cells(source: Source, column: str) -> Iterator[Any]:
    for chunk in Piece(source).chunks([column]):
        if column in chunk.table.column_names:
            for part in chunk.cut(256):
                yield from column_of(part.table, column).to_pylist()


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, dict | list):
        return all(map(_is_blank, cell.values() if isinstance(cell, dict) else cell))
    return str(cell).strip() in _NO_LABEL


def has_labels(sources: Sequence[Source], columns: Sequence[str]) -> bool:
    """GLUE's test splits have -1 in every row, and Kaggle's have no such column."""
    if not columns:
        return True
    if any(len(source.lacks(columns)) == len(columns) for source in sources):
        return False
    present = ((source, column) for source in sources for column in columns if not source.lacks([column]))
    return any(not _is_blank(cell) for source, column in present for cell in _cells(source, column))


def _holds_words(source: Source, column: str) -> bool:
    """Whether its labels are written as names, even if a README lists them by number."""
    first = next((cell for cell in _cells(source, column) if not _is_blank(cell)), None)
    first = first[0] if isinstance(first, list) else first
    if not isinstance(first, str):
        return False
    is_a_name = not source.is_delimited and first in source.own_classes(column)
    return is_a_name or not re.fullmatch(r"\s*\d+(\.0*)?\s*", first)


def holds_words(train: Sequence[Source], column: str, values: Values) -> bool:
    """Whether a model of these rows knows its classes by words. `values` are their `training_values`."""
    if values:
        return any(isinstance(value, str) for value in values.values())
    return not train[0].lacks([column]) and _holds_words(train[0], column)


def _numbered(sources: Sequence[Source], column: str) -> list[Source]:
    named = [source for source in sources if source.own_classes(column) and not source.lacks([column])]
    return [source for source in named if not _holds_words(source, column)]


def training_values(sources: Sequence[Source], column: str, is_binary_label: bool) -> Values:
    """The first training file's numbers decide, and names that only later files have follow them."""
    numbered = _numbered(sources, column)
    names = list(dict.fromkeys(name for source in numbered for name in source.own_classes(column)))
    others = [source for source in sources if source not in numbered and not source.lacks([column])]
    # Under the names [yes, no], 1 is not the positive.
    is_reversed = is_binary_label and is_binary(names) and bool(names) and names[0].lower() in ("yes", "true", "1")
    if is_reversed or (names and any(_holds_words(source, column) for source in others)):
        return {name: name for name in names}
    return {name: number for number, name in enumerate(names)}


def align_classes(sources: Sequence[Source], column: str, values: Values, takes_words: bool) -> None:
    """Have each source give a class as `values` does. A name that it lacks is given as a word, for the task to refuse.

    Where the model neither `takes_words` nor knows any of a source's names, that source's numbers stay as they are.
    """
    by_number = {value: name for name, value in values.items() if type(value) is int}
    is_named = any(name not in (str(number), f"LABEL_{number}") for number, name in by_number.items())
    in_any_case = {name.casefold(): value for name, value in values.items()}
    names = list(values) if list(by_number) == list(range(len(values))) else []
    for source in _numbered(sources, column):
        own = source.own_classes(column)
        if takes_words or is_named or any(name in values for name in own):
            translated = [values.get(name, in_any_case.get(name.casefold(), name)) for name in own]
        else:
            translated = list(range(len(own)))
        source.class_columns = {**source.class_columns, column: ClassColumn(translated, names)}


def leave_out_unlabelled(sources: Sequence[Source], columns: Sequence[str], what: str) -> None:
    for source in sources:
        source.skip_unlabelled([column for column in columns if column in source.class_columns])
    if affected := [source for source in sources if source.unlabelled_rows]:
        rows, column = sum(source.unlabelled_rows for source in affected), affected[0].required_labels[0]
        files = listed((source.name for source in affected), 2)
        warn_once(f"Leaving out {counted(rows, 'unlabelled row')} of {what}, with -1 in {quoted(column)} ({files}).")


def refuse_other_numbering(sources: Sequence[Source], features: Sequence[str]) -> None:
    """A model keeps no names for a feature's numbers, so it could not tell the two numberings apart later."""
    if len(sources) < 2:
        return
    first, *others = sources
    for column in features:
        names = first.own_classes(column)
        for source in others:
            if names and any(one != other for one, other in zip(names, source.own_classes(column), strict=False)):
                raise InputError(
                    f"{first.name} and {source.name} number the classes of {quoted(column)} differently. Write that "
                    "column as names, or give both the same ClassLabel."
                )
