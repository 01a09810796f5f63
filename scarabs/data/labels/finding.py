"""Finding out from the training rows which label a text or an image has."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, listed, quoted
from scarabs.data import values
from scarabs.data.cells import Cells, written
from scarabs.data.labels.classes import MOST_CLASSES, ClassLabel, ordered_classes
from scarabs.data.labels.number import NumberLabel
from scarabs.data.labels.reading import FLAGS, flag_in, key_of, number_in, several, single
from scarabs.data.labels.sets import ColumnsLabel, SetLabel, VectorLabel

RowLabel = ClassLabel | SetLabel | NumberLabel  # the kinds that are read a row at a time


def count_labels(roles: Sequence[str], stated: str | None, cells: Cells) -> None:
    """A missing label is left for the encoding to name, since only the kind tells whether it is a fault."""
    tally, is_typed = cells.tally, not cells.chunk.piece.source.is_delimited
    tally["rows"] += 1
    if len(roles) > 1:
        tally.update((role, flag_in(cells, role), cells.get(role), is_typed) for role in roles)
        return
    items = several(cells, roles[0], stated == "set") if stated in (None, "set") else None
    if items is not None:
        flags = [FLAGS.get(key_of(item), -1) for item in items]
        tally["list", -1 if -1 in flags else len(flags)] += 1
        tally.update(("hot", at) for at, flag in enumerate(flags) if flag == 1)
    elif (value := cells.get(roles[0])) is not None and (not isinstance(value, str) or value.strip()):
        items, number = [single(cells, roles[0])], number_in(cells, value)
        if number is not None and (stated == "number" or (number % 1 and not stated)):
            items, is_typed = [float(f"{number:.5g}")], True  # which bounds the tally
            tally["fractions"] += 1
    tally.update({("item", key_of(item), item, is_typed): 1 for item in items or ()})


def _as_written(spellings: Sequence[Counter[tuple[Any, bool]]]) -> list[Any]:
    """The commonest spelling of each, all of one type. A CSV file has no types, so its numbers become numbers."""
    chosen = [min(found, key=lambda spelling: (-found[spelling], str(spelling)))[0] for found in spellings]
    is_text = any(is_typed and isinstance(value, str) for found in spellings for value, is_typed in found)
    typed = values.typed(pa.array(list(map(key_of, chosen)), pa.string()))
    return [written(value).strip() for value in chosen] if is_text or typed.type == pa.string() else typed.to_pylist()


def _columns(tally: Counter[Any], columns: dict[str, str]) -> ColumnsLabel:
    found: dict[tuple[str, int], Counter[tuple[Any, bool]]] = defaultdict(Counter)
    for key, count in tally.items():
        if isinstance(key, tuple):
            found[key[:2]][key[2:]] += count
    for role, name in columns.items():
        if not (found[role, 0] and found[role, 1]):
            raise InputError(f"The label {quoted(name)} is the same in every training row. Leave it out.")
    spelt = [_as_written([found[role, 0], found[role, 1]]) for role in columns]
    counts = [found[role, 1].total() for role in columns]
    names = list(columns.values())
    return ColumnsLabel(names[0], names, counts, spelt, tally["rows"], roles=list(columns))


def found_label(tally: Counter[Any], columns: dict[str, str], stated: str | None, given_names: list[str]) -> RowLabel:
    """`columns` gives each role's column, and `given_names` what the file says that its class numbers stand for."""
    if len(columns) > 1:
        return _columns(tally, columns)
    ((role, name),) = columns.items()
    entries = [(key, count) for key, count in tally.items() if isinstance(key, tuple)]
    lists = [key[1] for key, _ in entries if key[0] == "list"]
    if len(lists) == 1 and (size := lists[0]) > 1 and len(given_names) <= 2:  # of one length, and only 0 and 1
        hot = [tally["hot", at] for at in range(size)]
        return VectorLabel(name, list(map(str, range(size))), hot, list(range(size)), tally["rows"], roles=[role])
    spellings: dict[str, Counter[tuple[Any, bool]]] = defaultdict(Counter)
    for key, count in entries:
        if key[0] == "item":
            spellings[key[1]][key[2:]] += count
    texts = pa.array(sorted(spellings, key=lambda text: (text.casefold(), text)), pa.large_string())
    numbers, is_word = values.parse_numbers(texts)
    counts = np.array([spellings[text].total() for text in texts.to_pylist()])
    has_scores = tally["fractions"] and counts[is_word].sum() < counts.sum() / 10
    if stated == "number" or (has_scores and not stated and not lists):
        is_number = ~np.isnan(numbers)
        if is_number.sum() < 2:
            raise InputError(
                f"The training rows have fewer than two different numbers in {quoted(name)}. Check the column, and for "
                "decimal commas set data.decimal=','."
            )
        return NumberLabel.of(name, numbers[is_number], counts[is_number], [role])
    if not stated and is_word.any() and all(re.fullmatch(r"-?\d+(,\d+)?", text) for text in spellings):
        raise InputError(
            f"The label {quoted(name)} has values such as {texts.filter(is_word)[0]}. For scores set data.decimal=',', "
            f"and for lists of classes data.label_kinds.{name}=set."
        )
    keys = ordered_classes(spellings)
    if not (1 if lists else 2) <= len(keys) <= MOST_CLASSES:
        raise InputError(
            f"The label {quoted(name)} has {len(keys):,} classes in the training rows ({listed(keys, 3)}), and needs "
            f"from 2 to {MOST_CLASSES:,}. For a quantity, set data.label_kinds.{name}=number."
        )
    kind = SetLabel if lists else ClassLabel
    if all(key.isdecimal() and int(key) < len(given_names) for key in keys):
        # Each name is a class, also if no training row has it, so that the model's numbers are the file's.
        numbered = list(range(len(given_names)))
        rows = [spellings[str(number)].total() for number in numbered]
        return kind(name, given_names, rows, numbered, tally["rows"], roles=[role], class_names=given_names)
    spelt = _as_written([spellings[key] for key in keys])
    rows = [spellings[key].total() for key in keys]
    return kind(name, list(map(written, spelt)), rows, spelt, tally["rows"], roles=[role])
