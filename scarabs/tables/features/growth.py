"""Carrying an earlier model's preprocessing over to new data, with or without new values."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.job import Data
from scarabs.core.settings import features as settings
from scarabs.data.labels.scan import LabelScan
from scarabs.data.splits import Mapper, Share
from scarabs.tables.features.building import build_vocabularies
from scarabs.tables.features.columns import Column
from scarabs.tables.features.encoder import TableEncoder
from scarabs.tables.features.row_arrays import row_array
from scarabs.tables.features.scan import scan
from scarabs.tables.features.vocabulary import UNKNOWN

# These only decide which new values get a row, so a later run may change them.
_LIMITS = ("min_count", "max_size")
# The penalty on a new row is worth about so many examples. The bound lets even the best-known row follow a change.
_EXAMPLES_IN_PENALTY, _MOST_FIRMNESS = 2, 1000
# Nothing counts them, and most rows of a large table may be unused, so their mean would be too low.
_EXAMPLES_OF_HASHED_ROW = 6
_BLOCK_ROWS = 1 << 20
RowsAndNew = tuple[np.ndarray, np.ndarray]


def check_features(old: TableEncoder, data: Data, model: object) -> None:
    """The daily job may repeat its features, but the model's tables were learnt with the old ones."""
    known = {column.name: column.feature.model_dump() for column in old.columns}
    for name in (*data.ignore, *data.labels):
        if name in known:
            raise InputError(f"{model} was trained with {quoted(name)} as a feature, so it must stay one.")
    for name in data.vectors:
        if name in known and name not in old.vectors:
            raise InputError(
                f"data.vectors names {quoted(name)}, but {model} has learnt that column without any. Leave it out, or "
                "train a new model."
            )
    for name, feature in data.features.items():
        if name in data.add_columns and name not in known:
            continue
        if name not in known:
            raise InputError(
                f"data.features names {quoted(name)}, but {model} was trained without it. "
                f"{suggestion(name, known, 'columns')} Name it in data.add_columns too, if the model is to gain it."
            )
        stated = feature.model_dump(exclude_defaults=True) | {"kind": feature.kind}
        for key, value in sorted(stated.items(), key=lambda item: item[0] != "kind"):
            if value != known[name].get(key) and not (key in _LIMITS and name in old.vocabularies):
                raise InputError(
                    f"data.features.{name}.{key} is {quoted(value)}, but {model} was trained with "
                    f"{quoted(known[name].get(key))}. Leave it out, or train a new model."
                )


def grow(old: TableEncoder, data: Data, shares: Sequence[Share], mapper: Mapper) -> tuple[TableEncoder, list[str]]:
    """The encoder with the new training rows' values appended, and a line on each table's growth."""
    columns = [_with_limits(column, data) if column.name in old.vocabularies else column for column in old.columns]
    counted = [column for column in columns if column.owner in old.vocabularies and column.is_read]
    features = {column.name: _as_encoded(column.feature) for column in counted}
    profiles = scan(shares, LabelScan({}), features, mapper).profiles
    olds = {name: vocabulary for name, vocabulary in old.vocabularies.items() if name in features}
    built = build_vocabularies(olds, features, profiles, shares[0].scratch, mapper, data.retire_after)
    vocabularies, lines = dict(old.vocabularies), []
    for name, (after, retired) in built.items():
        before, vocabularies[name] = olds[name], after
        new = after.rows - before.rows + retired
        change = f"{new:,} new" + (f", {retired:,} retired" if data.retire_after else "")
        lines.append(f"Table {quoted(name)}: {before.rows - 1:,} -> {after.rows - 1:,} values ({change}).")
    return TableEncoder(columns, vocabularies, old.vectors), lines


def _as_encoded(feature: Any) -> Any:
    """A profile normalizes spellings unless told not to, and a model of version 0.2 does not."""
    is_unset = isinstance(feature, settings.Ids) and feature.normalize is None
    return feature.model_copy(update={"normalize": False}) if is_unset else feature


def _with_limits(column: Column[Any], data: Data) -> Column[Any]:
    stated = {key: getattr(data.features.get(column.name), key, None) for key in _LIMITS}
    if data.min_count and not stated["min_count"]:
        floor = column.feature.min_count if column.feature.kind == "integer" else 1
        stated["min_count"] = max(data.min_count, floor)
    feature = column.feature.model_copy(update={key: value for key, value in stated.items() if value})
    return type(column)(column.name, feature, column.fitted)


def rows_in(other: TableEncoder, own: TableEncoder, table: dict[str, Any]) -> np.ndarray | None:
    """For each row of one of `own`'s tables, the row that its value has in `other`; `None` if it has no vocabulary."""
    if not (vocabulary := own.vocabulary_of(table)):
        return None
    return np.concatenate([[UNKNOWN], *map(other.vocabularies[table["column"]].lookup, vocabulary.parts("value"))])


def row_origins(old: TableEncoder, new: TableEncoder) -> RowsAndNew:
    """For each row of the new fused table: the old row that it starts from, and whether its value is new.

    A new value starts from its table's unknown row, which is what the old model used for it. The tables of added
    columns come last, and all their rows start from the padding's.
    """
    origins = row_array(_origins(old, new), np.int64, [old, new], "origins")
    return origins, row_array(_are_new(old, new, origins), bool, [old, new], "new rows")


def _blocks(rows: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + _BLOCK_ROWS, rows)) for start in range(0, rows, _BLOCK_ROWS))


def _origins(old: TableEncoder, new: TableEncoder) -> Iterator[np.ndarray]:
    yield np.zeros(1)  # row 0 is for padding
    start = 1
    for table in old.layout()["tables"]:
        if vocabulary := new.vocabulary_of(table):
            yield np.array([start + UNKNOWN])
            for values in vocabulary.parts("value"):
                yield start + old.vocabularies[table["column"]].lookup(values).astype(np.int64)
        else:
            yield from (start + rows for rows in _blocks(table["rows"]))
        start += table["rows"]
    yield from (np.zeros(len(rows)) for rows in _blocks(_added_rows(old, new)))


def _added_rows(old: TableEncoder, new: TableEncoder) -> int:
    return sum(table["rows"] for table in new.layout()["tables"][len(old.layout()["tables"]) :])


def _are_new(old: TableEncoder, new: TableEncoder, origins: np.ndarray) -> Iterator[np.ndarray]:
    yield np.zeros(1, bool)
    old_start = new_start = 1
    for before, after in zip(old.layout()["tables"], new.layout()["tables"], strict=False):
        for rows in _blocks(after["rows"]):
            yield (origins[new_start + rows] == old_start + UNKNOWN) & (rows != UNKNOWN)
        old_start, new_start = old_start + before["rows"], new_start + after["rows"]
    yield from (np.ones(len(rows), bool) for rows in _blocks(_added_rows(old, new)))


def examples_in(encoder: TableEncoder) -> int:
    """The rows that a model has learnt from over all its runs, as far as its vocabularies show."""
    lenders = {getattr(column.feature, "share", None) for column in encoder.columns}
    names = [column.name for column in encoder.columns if column.feature.kind == "category"]
    counted = [name for name in names if name in encoder.vocabularies and name not in lenders]
    totals = (sum(int(part.to_numpy().sum()) for part in encoder.vocabularies[name].parts("count")) for name in counted)
    return max(totals, default=0)


def shared_rate(examples: int, earlier_examples: int) -> float:
    """The shared layers also serve the ids that a run never sees, whose rows cannot follow them.

    So they learn slowly, unless the run has far more rows than the model has learnt from.
    """
    return float(f"{min(max(examples / earlier_examples / 20, 0.02), 1):.2g}")


def row_firmness(old: TableEncoder, new: TableEncoder, origins: RowsAndNew, examples: int) -> np.ndarray:
    """For each row of the new fused table, how much better the old model knows it than a new one."""
    rows, is_new = origins
    of_old = row_array(_firmness(old, examples), np.float32, [old], f"firmness {examples}")
    blocks = (np.where(is_new[block], 1, of_old[rows[block]]) for block in _blocks(len(rows)))
    return row_array(blocks, np.float32, [old, new], f"firmness {examples}")


def _firmness(old: TableEncoder, examples: int) -> Iterator[np.ndarray]:
    yield np.ones(1)
    for table in old.layout()["tables"]:
        for counts in _examples_of_rows(old, table, examples):
            yield np.minimum(1 + counts / _EXAMPLES_IN_PENALTY, _MOST_FIRMNESS)


def _examples_of_rows(old: TableEncoder, table: dict[str, Any], examples: int) -> Iterator[np.ndarray]:
    mean = examples / table["rows"]
    if vocabulary := old.vocabulary_of(table):
        yield np.array([mean])  # for the unknown row
        yield from (part.to_numpy() for part in vocabulary.parts("count"))
    else:
        each = max(mean, _EXAMPLES_OF_HASHED_ROW) if table["role"] == "values" else mean
        yield from (np.full(len(rows), each) for rows in _blocks(table["rows"]))
