"""Which items each user chose in the training rows, so that they need not be recommended again."""

import hashlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scarabs.storage import Place


class Choices:
    def __init__(self, users: np.ndarray, items: np.ndarray) -> None:
        """Distinct pairs in order: the hash of a user's id, and an item's number in the catalogue."""
        self.users, self.items = users, items

    def __len__(self) -> int:
        return len(self.users)

    @staticmethod
    def merged(parts: Sequence["Choices"]) -> "Choices":
        users = np.concatenate([np.zeros(0, np.uint64), *(part.users for part in parts)])
        items = np.concatenate([np.zeros(0, np.int32), *(part.items for part in parts)])
        order = np.lexsort((items, users))
        users, items = users[order], items[order]
        is_new = np.ones(len(users), bool)
        is_new[1:] = (users[1:] != users[:-1]) | (items[1:] != items[:-1])
        return Choices(users[is_new], items[is_new])

    def of(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their choices, as places in `users` and items."""
        starts, ends = np.searchsorted(self.users, users), np.searchsorted(self.users, users, side="right")
        rows = np.repeat(np.arange(len(users)), ends - starts)
        return rows, self.items[np.arange(len(rows)) + (ends - np.cumsum(ends - starts))[rows]]

    def digest(self) -> str:
        return hashlib.sha256(self.users.tobytes() + self.items.tobytes()).hexdigest()

    def save(self, place: Place) -> None:
        with place.writing() as stream:
            pq.write_table(pa.table({"user": self.users, "item": self.items}), stream, write_page_checksum=True)

    @staticmethod
    def load(place: Place) -> "Choices":
        with place.open() as stream:
            table = pq.ParquetFile(stream, page_checksum_verification=True).read()
        return Choices(table["user"].to_numpy(), table["item"].to_numpy())
