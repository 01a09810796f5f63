"""The encoder of a whole table, used by preparation and prediction alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.data.source import in_column
from scarabs.features import settings
from scarabs.features.columns import COLUMNS, Column, Hashed
from scarabs.features.profile import feature_column
from scarabs.features.vocabulary import Vocabulary
from scarabs.storage import Place


class TableEncoder:
    """Gives each row its `ids`, which count from 0 within each table, and its dense `values`."""

    def __init__(self, columns: Sequence[Column[Any]], vocabularies: Mapping[str, Vocabulary]) -> None:
        self.columns, self.vocabularies = list(columns), dict(vocabularies)
        self.lookups: dict[str, Vocabulary | Hashed] = dict(vocabularies)
        for column in columns:
            if isinstance(column.feature, settings.Ids) and column.feature.hash_buckets:
                self.lookups[column.name] = Hashed(column.feature.hash_buckets)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def encode(self, table: pa.Table, fields: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        ids, dense = [], [np.zeros((0, len(table)))]
        for column in self.columns[fields]:
            with in_column(column.name):
                encoded = column.encode(feature_column(table, column.name, column.feature), self.lookups)
            ids += [part.T for part in encoded.ids]
            dense += [] if encoded.values is None else [encoded.values.T]
        # Stacked a column at a time and turned once, which is several times as fast as strided writes.
        return np.vstack(ids, dtype=np.int32).T.copy(), np.vstack(dense, dtype=np.float32).T.copy()

    def layout(self) -> dict[str, list[dict[str, Any]]]:
        """The `tables` and `fields` of a model's config."""
        sizes: dict[tuple[str, str], int] = {}
        fields = []
        for column in self.columns:
            used = {(column.owner, "values"): self.lookups[column.owner].rows} if column.owner else {}
            used |= {(column.name, role): rows for role, rows in column.own_tables().items()}
            sizes |= used
            field: dict[str, Any] = {"name": column.name, "tables": [list(sizes).index(key) for key in used]}
            if isinstance(column.feature, settings.Sequence):
                field |= {"length": column.feature.length, "pooling": column.feature.pooling}
            fields.append(field | ({"dense_size": column.dense_size} if column.dense_size else {}))
        tables = [{"column": name, "role": role, "rows": rows} for (name, role), rows in sizes.items()]
        return {"tables": tables, "fields": fields}

    def describe(self) -> list[dict[str, Any]]:
        """The columns as JSON values."""
        return [
            {"name": column.name, **column.feature.model_dump(exclude_none=True), "fitted": column.fitted}
            | ({"vocabulary": f"vocabularies/{index:03d}.parquet"} if column.name in self.vocabularies else {})
            for index, column in enumerate(self.columns)
        ]

    def save_vocabularies(self, folder: Place) -> None:
        for entry in self.describe():
            if "vocabulary" in entry:
                self.vocabularies[entry["name"]].save(folder / entry["vocabulary"])

    @staticmethod
    def load(described: list[dict[str, Any]], folder: Place) -> "TableEncoder":
        columns, vocabularies = [], {}
        for entry in map(dict, described):
            name, fitted = entry.pop("name"), entry.pop("fitted")
            if file := entry.pop("vocabulary", None):
                vocabularies[name] = Vocabulary.load(folder / file)
            columns.append(COLUMNS[entry["kind"]](name, settings.parse_feature(name, entry), fitted))
        return TableEncoder(columns, vocabularies)
