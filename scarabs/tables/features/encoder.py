"""The encoder of a whole table, used by preparation and prediction alike."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.settings import features as settings
from scarabs.core.storage import Place
from scarabs.data.formats.memory import array_from_values
from scarabs.data.source import in_column
from scarabs.data.values import GAP
from scarabs.tables.features.columns import COLUMNS, PADDING, CategoryColumn, Column, Encoded, Hashed, Lookup
from scarabs.tables.features.parted_vocabulary import AnyVocabulary, load_vocabulary
from scarabs.tables.features.pretrained import Pretrained
from scarabs.tables.features.reading import feature_column

_ROWS_TURNED = 2048


class TableEncoder:
    """Gives each row its `ids`, which count from 0 within each table, and its dense `values`."""

    def __init__(
        self,
        columns: Sequence[Column[Any]],
        vocabularies: Mapping[str, AnyVocabulary],
        vectors: Mapping[str, Pretrained] | None = None,
    ) -> None:
        self.vocabularies, self.vectors = dict(vocabularies), dict(vectors or {})
        self.columns = [column.with_vectors(self.vectors) for column in columns]
        self.lookups: dict[str, Lookup] = dict(vocabularies)
        for column in columns:
            if isinstance(column.feature, settings.Ids) and column.feature.hash_buckets:
                self.lookups[column.name] = Hashed(column.feature.hash_buckets)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def input_names(self) -> list[str]:
        return [column.name for column in self.columns if column.is_read]

    @cached_property
    def slots(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each column starts among a row's ids, and the last ends; and for each id, the row that a gap takes."""
        starts, gap_rows = [0], []
        for column, field in zip(self.columns, self.layout()["fields"], strict=True):
            own = [0] * (len(field["tables"]) * field.get("length", 1))
            if isinstance(column, CategoryColumn):
                own[0] = self.lookups[column.owner].lookup(pa.array([GAP], pa.large_string()))[0]
            gap_rows += own
            starts.append(len(gap_rows))
        return np.array(starts), np.array(gap_rows, np.int32)

    @cached_property
    def starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each column starts, and the last ends, among a row's ids and among its values."""
        return self.slots[0], np.cumsum([0, *(column.dense_size for column in self.columns)])

    def encode(self, table: pa.Table, fields: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        parts = []
        for column in self.columns[fields]:
            with in_column(column.name):
                array = feature_column(table, column.name, column.feature) if column.is_read else pa.nulls(len(table))
                parts.append(column.encode(array, self.lookups))
        return _side_by_side(parts, len(table))

    def encode_few(self, rows: Sequence[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
        parts = []
        for column in self.columns:
            cells = [row[column.name] if column.is_read else None for row in rows]
            with in_column(column.name):
                plain = column.encode_plain(cells, self.lookups)
                parts.append(plain or column.encode(array_from_values(cells), self.lookups))
        return _side_by_side(parts, len(rows))

    def layout(self) -> dict[str, list[dict[str, Any]]]:
        """The embedding `tables`, and the `fields` of all columns."""
        sizes: dict[tuple[str, str], int] = {}
        numbers: dict[tuple[str, str], int] = {}
        fields = []
        for column in self.columns:
            used = {(column.owner, "values"): self.lookups[column.owner].rows} if column.owner else {}
            used |= {(column.name, role): rows for role, rows in column.own_tables().items()}
            sizes |= used
            own = [numbers.setdefault(key, len(numbers)) for key in used]
            field: dict[str, Any] = {"name": column.name, "tables": own}
            if column.pooling:
                field |= {"length": column.feature.length, "pooling": column.pooling}
            fields.append(field | ({"dense_size": column.dense_size} if column.dense_size else {}))
        tables = [{"column": name, "role": role, "rows": rows} for (name, role), rows in sizes.items()]
        for column, field in zip(self.columns, fields, strict=True):
            if "penalty" in column.fitted and column.owner == column.name:
                tables[field["tables"][0]]["penalty"] = column.fitted["penalty"]
        return {"tables": tables, "fields": fields}

    def vocabulary_of(self, table: Mapping[str, Any]) -> AnyVocabulary | None:
        """For one of the `tables` of a layout. Those of hashed ids, buckets and the calendar have none."""
        return self.vocabularies.get(table["column"]) if table["role"] == "values" else None

    def model_layout(self) -> dict[str, list[dict[str, Any]]]:
        """The same as a model's config has it, whose architecture knows only the fields that it was built for."""
        layout, count = self.layout(), sum("added" not in column.fitted for column in self.columns)
        own, added = layout["fields"][:count], layout["fields"][count:]
        return layout | {"fields": own, "added_fields": added} if added else layout

    def random_rows(self, count: int) -> dict[str, np.ndarray]:
        """Seeded `ids` and `values` that the model could be given, with sequences of every length."""
        random, layout, ids = np.random.default_rng(0), self.layout(), []
        for field in layout["fields"]:
            length = field.get("length", 1)
            for table in field["tables"]:
                drawn = random.integers(layout["tables"][table]["rows"], size=(count, length))
                kept = np.linspace(0, length, count).round()[:, None] if "length" in field else length
                ids.append(np.where(np.arange(length) < kept, drawn, PADDING))
        dense = random.normal(size=(count, sum(column.dense_size for column in self.columns)))
        return {"ids": np.hstack(ids, dtype=np.int32), "values": dense.astype(np.float32)}

    def describe(self) -> list[dict[str, Any]]:
        """The columns as JSON values."""
        entries = []
        for index, column in enumerate(self.columns):
            entry = {"name": column.name, **column.feature.model_dump(exclude_none=True), "fitted": column.fitted}
            if column.name in self.vocabularies:
                entry["vocabulary"] = f"vocabularies/{index:03d}.parquet"
            if column.name in self.vectors:
                entry["vectors"] = self.vectors[column.name].describe(f"vocabularies/{index:03d}-vectors.parquet")
            entries.append(entry)
        return entries

    def save_vocabularies(self, folder: Place) -> None:
        for entry in self.describe():
            if "vocabulary" in entry:
                self.vocabularies[entry["name"]].save(folder / entry["vocabulary"])
            if "vectors" in entry:
                self.vectors[entry["name"]].save(folder / entry["vectors"]["file"])

    @staticmethod
    def load(described: list[dict[str, Any]], folder: Place) -> "TableEncoder":
        columns, vocabularies, vectors = [], {}, {}
        for entry in map(dict, described):
            name, fitted = entry.pop("name"), entry.pop("fitted")
            if file := entry.pop("vocabulary", None):
                vocabularies[name] = load_vocabulary(folder / file)
            if stored := entry.pop("vectors", None):
                vectors[name] = Pretrained.load(stored, folder)
            columns.append(COLUMNS[entry["kind"]](name, settings.parse_feature(name, entry), fitted))
        return TableEncoder(columns, vocabularies, vectors)


def tables_of_slots(fields: Sequence[Mapping[str, Any]]) -> list[int]:
    """For each id in a row of these `fields` of a layout, the number of its table."""
    return [table for field in fields for table in field["tables"] * field.get("length", 1)]


def _side_by_side(parts: Sequence[Encoded], rows: int) -> tuple[np.ndarray, np.ndarray]:
    ids = [table.T for part in parts for table in part.ids]
    dense = [np.zeros((0, rows)), *(part.values.T for part in parts if part.values is not None)]
    return _turned(ids, rows, np.int32), _turned(dense, rows, np.float32)


def _turned(columns: Sequence[np.ndarray], rows: int, kind: type) -> np.ndarray:
    """Stacked and turned in blocks that fit in the processor's cache. Strided writes take several times as long."""
    matrix: np.ndarray = np.empty((rows, sum(len(column) if column.ndim > 1 else 1 for column in columns)), kind)
    for start in range(0, rows, _ROWS_TURNED):
        block = slice(start, start + _ROWS_TURNED)
        matrix[block] = np.vstack([column[..., block] for column in columns], dtype=kind).T
    return matrix
