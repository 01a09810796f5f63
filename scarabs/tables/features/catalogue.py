"""The items that a retrieval model chooses among: each one's name, its count and its encoded features."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scarabs.core.storage import Place
from scarabs.data import values
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.source import column_of
from scarabs.tables.features.vocabulary import Vocabulary, stored_table


@dataclass(eq=False)
class Catalogue:
    names: pa.Array
    counts: np.ndarray  # of the rows that chose each item
    ids: np.ndarray
    dense: np.ndarray
    is_text: bool  # if not, numeric names are given as numbers
    normalize: bool = False  # whether an item is found in any spelling that looks the same

    def __post_init__(self) -> None:
        self.names = self.names.cast(pa.large_string())

    def _keys(self, texts: pa.Array) -> pa.Array:
        return values.normalized(texts) if self.normalize else texts

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: np.ndarray) -> "Catalogue":
        columns = self.names.take(rows), self.counts[rows], self.ids[rows], self.dense[rows]
        return Catalogue(*columns, self.is_text, self.normalize)

    @staticmethod
    def merged(parts: Sequence["Catalogue"]) -> "Catalogue":
        """Each item once, in the order of the names, with the features of its last mention."""
        names = pa.concat_arrays([part.names for part in parts])
        keys = parts[0]._keys(names).dictionary_encode()
        codes, size = keys.indices.to_numpy(), len(keys.dictionary)
        last = np.zeros(size, np.intp)
        np.maximum.at(last, codes, np.arange(len(codes)))
        counts, ids, dense = (np.concatenate([vars(part)[key] for part in parts]) for key in ("counts", "ids", "dense"))
        counts, is_text = np.bincount(codes, counts, size).astype(np.int64), any(part.is_text for part in parts)
        whole = Catalogue(names.take(last), counts, ids[last], dense[last], is_text, parts[0].normalize)
        return whole.take(pc.sort_indices(whole.names).to_numpy())

    @cached_property
    def vocabulary(self) -> Vocabulary:
        keys = self._keys(self.names)
        return Vocabulary(pa.table({"value": keys, "count": self.counts, "idle_runs": self.counts * 0}))

    def numbers(self, texts: pa.Array) -> np.ndarray:
        """Each item's place in the catalogue, or -1."""
        return self.vocabulary.lookup(self._keys(texts)) - 1

    @cached_property
    def typed_names(self) -> pa.Array:
        return self.names.cast(pa.string()) if self.is_text else values.typed(self.names)

    @cached_property
    def by_popularity(self) -> np.ndarray:
        return np.argsort(-self.counts, kind="stable")

    @cached_property
    def shares(self) -> np.ndarray:
        """Of all choices."""
        return self.counts / max(self.counts.sum(), 1)

    def digest(self) -> str:
        digest = hashlib.sha256(self.vocabulary.digest().encode())
        for matrix in self.ids, self.dense:
            digest.update(np.ravel(matrix).data)
        return digest.hexdigest()

    def save(self, place: Place) -> None:
        columns = {"item": self.typed_names, "count": self.counts, "ids": matrix_column(self.ids)}
        table = pa.table(columns | ({"values": matrix_column(self.dense)} if self.dense.shape[1] else {}))
        with place.writing() as stream:
            pq.write_table(table, stream, write_page_checksum=True)

    @staticmethod
    def load(place: Place, normalize: bool) -> "Catalogue":
        table = stored_table(place)
        has_dense = "values" in table.column_names
        dense = column_matrix(table, "values") if has_dense else np.zeros((len(table), 0), np.float32)
        names = values.keys(column_of(table, "item"))
        counts, is_text = table["count"].to_numpy(), table["item"].type == pa.string()
        return Catalogue(names.by_row(), counts, column_matrix(table, "ids"), dense, is_text, normalize)
