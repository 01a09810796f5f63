"""The items that a retrieval model chooses among: each one's name, its count and its encoded features."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scarabs.data import values
from scarabs.data.cache import column_matrix, matrix_column
from scarabs.data.source import column_of
from scarabs.features.vocabulary import Vocabulary
from scarabs.storage import Place

ABSENT = -1


class Catalogue:
    def __init__(self, names: pa.Array, counts: np.ndarray, ids: np.ndarray, dense: np.ndarray) -> None:
        """`counts` are of the rows that chose each item."""
        self.names, self.counts, self.ids, self.dense = names.cast(pa.large_string()), counts, ids, dense

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: np.ndarray) -> "Catalogue":
        return Catalogue(self.names.take(rows), self.counts[rows], self.ids[rows], self.dense[rows])

    @staticmethod
    def merged(parts: Sequence["Catalogue"]) -> "Catalogue":
        """Each item once, in the order of the names, with the features of its last mention."""
        names = pa.concat_arrays([part.names for part in parts]).dictionary_encode()
        codes, size = names.indices.to_numpy(), len(names.dictionary)
        last = np.zeros(size, np.intp)
        np.maximum.at(last, codes, np.arange(len(codes)))
        counts, ids, dense = (np.concatenate([vars(part)[key] for part in parts]) for key in ("counts", "ids", "dense"))
        whole = Catalogue(names.dictionary, np.bincount(codes, counts, size).astype(np.int64), ids[last], dense[last])
        return whole.take(pc.sort_indices(whole.names).to_numpy())

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(pa.table({"value": self.names, "count": self.counts, "idle_runs": self.counts * 0}))

    def numbers(self, texts: pa.Array) -> np.ndarray:
        """Each item's place in the catalogue, or `ABSENT`."""
        return self._vocabulary.lookup(texts) - 1

    @cached_property
    def typed_names(self) -> pa.Array:
        return values.typed(self.names)

    def digest(self) -> str:
        return hashlib.sha256(
            self._vocabulary.digest().encode() + self.ids.tobytes() + self.dense.tobytes()
        ).hexdigest()

    def save(self, place: Place) -> None:
        columns = {"item": self.names, "count": self.counts, "ids": matrix_column(self.ids)}
        table = pa.table(columns | ({"values": matrix_column(self.dense)} if self.dense.shape[1] else {}))
        with place.writing() as stream:
            pq.write_table(table, stream, write_page_checksum=True)

    @staticmethod
    def load(place: Place) -> "Catalogue":
        with place.open() as stream:
            table = pq.ParquetFile(stream, page_checksum_verification=True).read()
        has_dense = "values" in table.column_names
        dense = column_matrix(table, "values") if has_dense else np.zeros((len(table), 0), np.float32)
        return Catalogue(column_of(table, "item"), table["count"].to_numpy(), column_matrix(table, "ids"), dense)
