"""Finding out from the training rows which `Outputs` a text or an image has."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, listed, quoted
from scarabs.data import values
from scarabs.data.cells import Cells, written
from scarabs.data.labels.classes import MOST_CLASSES
from scarabs.data.labels.outputs import AnyOf, Columns, OneOf, Outputs, Score, Vector
from scarabs.data.labels.reading import FLAGS, flag_in, key_of, number_in, several, single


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


def _columns(tally: Counter[Any], columns: dict[str, str]) -> Columns:
    found: dict[tuple[str, int], Counter[tuple[Any, bool]]] = defaultdict(Counter)
    for key, count in tally.items():
        if isinstance(key, tuple):
            found[key[:2]][key[2:]] += count
    for role, name in columns.items():
        if not (found[role, 0] and found[role, 1]):
            raise InputError(f"The label {quoted(name)} is the same in every training row. Leave it out.")
    spelt = [_as_written([found[role, 0], found[role, 1]]) for role in columns]
    counts = [found[role, 1].total() for role in columns]
    return Columns(list(columns), list(columns.values()), spelt, counts, tally["rows"])


def _score(role: str, name: str, numbers: np.ndarray, counts: np.ndarray) -> Score:
    if len(numbers) < 2:
        raise InputError(
            f"The training rows have fewer than two different numbers in {quoted(name)}. Check the column, and for "
            "decimal commas set data.decimal=','."
        )
    mean = np.average(numbers, weights=counts)
    deviation = np.average((numbers - mean) ** 2, weights=counts) ** 0.5
    return Score([role], [name], *map(float, (mean, deviation, numbers.min(), numbers.max())))


def found_outputs(tally: Counter[Any], columns: dict[str, str], stated: str | None, given_names: list[str]) -> Outputs:
    """`columns` gives each role's column, and `given_names` what the file says that its class numbers stand for."""
    if len(columns) > 1:
        return _columns(tally, columns)
    ((role, name),), entries = columns.items(), [(key, n) for key, n in tally.items() if isinstance(key, tuple)]
    lists = [key[1] for key, _ in entries if key[0] == "list"]
    if len(lists) == 1 and (size := lists[0]) > 1 and len(given_names) <= 2:  # of one length, and only 0 and 1
        hot = [tally["hot", at] for at in range(size)]
        return Vector([role], list(map(str, range(size))), list(range(size)), hot, tally["rows"])
    spellings: dict[str, Counter[tuple[Any, bool]]] = defaultdict(Counter)
    for key, count in entries:
        if key[0] == "item":
            spellings[key[1]][key[2:]] += count
    texts = pa.array(sorted(spellings, key=lambda text: (text.casefold(), text)), pa.large_string())
    numbers, is_word = values.parse_numbers(texts)
    counts, is_number = np.array([spellings[text].total() for text in texts.to_pylist()]), ~np.isnan(numbers)
    has_scores = tally["fractions"] and counts[is_word].sum() < counts.sum() / 10
    if stated == "number" or (has_scores and not stated and not lists):
        return _score(role, name, numbers[is_number], counts[is_number])
    if not stated and is_word.any() and all(re.fullmatch(r"-?\d+(,\d+)?", text) for text in spellings):
        raise InputError(
            f"The label {quoted(name)} has values such as {texts.filter(is_word)[0]}. For scores set data.decimal=',', "
            f"and for lists of classes data.label_kinds.{name}=set."
        )
    if is_number.any() and not is_word.any():  # among numbers, `NA` is a gap
        texts = texts.take(np.argsort(numbers, kind="stable")[: is_number.sum()])
    keys = texts.to_pylist()
    if not 2 - bool(lists) <= len(keys) <= MOST_CLASSES:
        raise InputError(
            f"The label {quoted(name)} has {len(keys):,} classes in the training rows ({listed(keys, 3)}), and needs "
            f"from 2 to {MOST_CLASSES:,}. For a quantity, set data.label_kinds.{name}=number."
        )
    kind = AnyOf if lists else OneOf
    if all(key.isdecimal() and int(key) < len(given_names) for key in keys):
        # Each name is a class, also if no training row has it, so that the model's numbers are the file's.
        numbered = list(range(len(given_names)))
        rows = [spellings[str(number)].total() for number in numbered]
        return kind([role], given_names, numbered, rows, tally["rows"], are_named=True)
    spelt = _as_written([spellings[key] for key in keys])
    return kind([role], list(map(written, spelt)), spelt, [spellings[key].total() for key in keys], tally["rows"])


def doubts(outputs: Outputs) -> list[str]:
    if not isinstance(outputs, OneOf):
        return []
    alike, found = Counter(name.casefold() for name in outputs.names), []
    if twice := [name for name in outputs.names if alike[name.casefold()] > 1]:
        found.append(f"{listed(twice, 4)} are separate classes. If some are one, spell them alike.")
    known = set(outputs.names)
    if joined := [name for name in outputs.names if len(known & {*map(str.strip, re.split("[,;|]", name))}) > 1]:
        found.append(
            f"{quoted(joined[0])} is a class of its own. If it lists several, set its data.label_kinds to set."
        )
    if len(outputs.names) > 20 and all(isinstance(value, int) for value in outputs.values) and min(outputs.values) > 1:
        found.append("Each whole number is a class of its own. For a quantity, set its data.label_kinds to number.")
    return found
