"""A config's features together: rows as ids, and the growth of the vocabularies."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.data import values
from scarabs.data.source import BadValue, column_of, in_column
from scarabs.data.splits import Mapper, Share
from scarabs.nova.columns import Column, Vocabulary
from scarabs.nova.features import has_old_encoding, parse_features


class Encoder:
    """0.1.2's `FeatureMeta`, with its `handle` and `feature2meta`."""

    def __init__(self, features: Any) -> None:
        self.feature2meta, self.old = parse_features(features), has_old_encoding(features)
        self.vocabularies = {name: Vocabulary(feature, self.old) for name, feature in self.feature2meta.items()}
        self.columns = [self._column(name) for name in self.feature2meta]
        # The features that own rows, in the order of the model's fused table.
        self.tables = {
            column.name: len(column.vocabulary.ids) for column in self.columns if column.table == column.name
        }

    def _column(self, name: str) -> Column:
        feature = self.feature2meta[name]
        table = feature.share_embed_name or feature.shared_embed_name or name
        if self.old and table != name and not feature.share_embed_name:
            # 0.1.2 lost the sharing on the way to the encoder, so its models were trained on the owner's row 0.
            return Column(name, self.vocabularies[name], table, feature.length, grows=False)
        length = self.feature2meta[table if self.old else name].length
        return Column(name, self.vocabularies[table], table, length, grows=not feature.is_raw)

    @property
    def is_built(self) -> bool:
        return all(self.feature2meta[name].vocab for name in self.tables)

    def warnings(self) -> list[str]:
        return [
            f"{quoted(column.name)} has no effect: 0.1.2 trained this model with zeros in place of a shared feature. "
            "A model trained from a config without vocabularies does use it."
            for column in self.columns
            if column.table != column.name and column.is_constant
        ]

    def describe(self) -> dict[str, dict[str, Any]]:
        """The `features` of a config.json."""
        described = {}
        for column in self.columns:
            feature = self.feature2meta[column.name]
            entry = feature.model_dump(exclude={"vocab", "step", "share_embed_name"})
            entry["shared_embed_name"] = None if column.table == column.name else column.table
            if self.old and feature.share_embed_name:
                entry["share_embed_name"] = column.table
            described[column.name] = entry | {"vocab": dict(self.vocabularies[column.name].ids)}
        return described

    def layout(self) -> dict[str, Any]:
        """The `tables` and `fields` of a `TabularConfig`. A raw field adds its numbers to its table's only row."""
        numbers, fields = {name: at for at, name in enumerate(self.tables)}, []
        for column in self.columns:
            field: dict[str, Any] = {"name": column.name, "tables": [numbers[column.table]]}
            if column.feature.is_raw:
                field["dense_size"] = column.length
            elif column.length > 1:
                field |= {"length": column.length, "pooling": "mean"}
            fields.append(field)
        return {"tables": [{"name": name, "rows": rows} for name, rows in self.tables.items()], "fields": fields}

    def handle(self, example: Mapping[str, Any], selected_columns: Collection[str] | None = None) -> dict[str, Any]:
        """One raw row as a list of ids for each feature."""
        if not hasattr(example, "get"):
            raise InputError(f"A row must map columns to values, but this one is {quoted(example)}.")
        tokens = {}
        for column in self.columns:
            if selected_columns is None or column.name in selected_columns:
                try:
                    tokens[column.name] = column.encode_value(example.get(column.name))
                except BadValue as bad:
                    raise InputError(f"Column {quoted(column.name)}: {bad.problem}") from None
        return tokens

    def encode(self, table: pa.Table) -> dict[str, np.ndarray]:
        matrices = []
        for column in self.columns:
            if column.is_constant:
                matrices.append(np.zeros((len(table), column.length), np.int32))
                continue
            with in_column(column.name):
                matrices.append(column.encode(_cells(table, column)))
        return self.joined(matrices)

    def joined(self, matrices: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The columns' matrices as the `ids` and `values` of a tabular model."""
        ids, numbers = [], []
        for column, matrix in zip(self.columns, matrices, strict=True):
            ids.append(np.zeros((len(matrix), 1), np.int32) if column.feature.is_raw else matrix)
            numbers += [matrix] if column.feature.is_raw else []
        return {"ids": np.hstack(ids)} | ({"values": np.hstack(numbers, dtype=np.float32)} if numbers else {})

    def grown(self, shares: Sequence[Share], mapper: Mapper) -> "Encoder":
        """Known values keep their ids, and the others follow in the order of their first rows."""
        features, found = self.describe(), list(mapper(self._new_keys, shares))
        for column in self.columns:
            ids = features[column.table]["vocab"]
            for key in (key for keys in found for key in keys[column.name]):
                ids.setdefault(key, len(ids))
        return Encoder(features)

    def _new_keys(self, share: Share) -> dict[str, list[str]]:
        source, found = share.piece.source, {column.name: list[str]() for column in self.columns}
        growing = [column for column in self.columns if column.grows and not source.lacks([column.name])]
        for split, chunk in share.chunks([column.name for column in growing]):
            for column in growing if split == "train" else ():
                with chunk.blame(), in_column(column.name):
                    keys = column.keys(_cells(chunk.table, column), source.is_delimited)
                found[column.name] += [key for key in keys if key not in column.vocabulary.ids]
        return found

    def origins(self, earlier: "Encoder") -> dict[str, np.ndarray]:
        """For each table, the id that each of its rows had in `earlier`, or -1."""
        found = {}
        for name in self.tables:
            ids, before = self.vocabularies[name].ids, earlier.vocabularies[name].ids
            found[name] = np.empty(len(ids), np.int64)
            found[name][list(ids.values())] = [before.get(key, -1) for key in ids]
        return found


def _cells(table: pa.Table, column: Column) -> pa.Array:
    return (column_of if column.feature.is_text else values.number_column)(table, column.name)
