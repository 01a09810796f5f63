"""Which items each user chose in `data.train`, so that they need not be recommended again."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scarabs.core.arrays import first_of_group, owners_of, ranges
from scarabs.core.errors import InputError
from scarabs.core.storage import Place
from scarabs.tables.features.vocabulary import stored_table
from scarabs.training.model_folder import find_beside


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
        is_new = first_of_group(users, items)
        return Choices(users[is_new], items[is_new])

    def of(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their choices, as places in `users` and items."""
        starts, ends = np.searchsorted(self.users, users), np.searchsorted(self.users, users, side="right")
        return owners_of(ends - starts), self.items[ranges(starts, ends - starts)]

    def has(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """For each of these pairs, whether it is a choice."""
        rows, chosen = self.of(users)
        return np.bincount(rows[chosen == items[rows]], minlength=len(users)) > 0

    def digest(self) -> str:
        return hashlib.sha256(self.users.tobytes() + self.items.tobytes()).hexdigest()


@dataclass(frozen=True)
class Earlier:
    """All that users chose in `data.train`. A model can open without these, but not pass over them."""

    trained: Choices
    held_out: Choices
    digest: str
    is_absent: bool = False

    @staticmethod
    def of(trained: Choices | None = None, held_out: Choices | None = None) -> "Earlier":
        trained, held_out = trained or Choices.merged([]), held_out or Choices.merged([])
        both = hashlib.sha256((trained.digest() + held_out.digest()).encode()).hexdigest()
        return Earlier(trained, held_out, both if held_out else trained.digest())

    def __bool__(self) -> bool:
        return self.is_absent or bool(self.trained or self.held_out)

    @property
    def file_name(self) -> str:
        """Named by their content, so that those of a new model can lie beside those of the one that it replaces."""
        return f"choices-{self.digest[:8]}.parquet"

    def barred(self, users: np.ndarray, chosen: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """As `Choices.of`. A scored row that is itself a held-out choice is ranked as it was in validation."""
        rows, items = self.trained.of(users)
        later_rows, later_items = self.held_out.of(users)
        kept = slice(None) if chosen is None else ~self.held_out.has(users, chosen)[later_rows]
        return np.append(rows, later_rows[kept]), np.append(items, later_items[kept])

    def save(self, folder: Place) -> None:
        parts = self.trained, self.held_out
        columns = {
            "user": np.concatenate([part.users for part in parts]),
            "item": np.concatenate([part.items for part in parts]),
            "held_out": np.repeat([False, True], list(map(len, parts))),
        }
        with (folder / self.file_name).writing() as stream:
            pq.write_table(pa.table(columns), stream, write_page_checksum=True)

    @staticmethod
    def load(model: Place, digest: str) -> "Earlier":
        nothing = Earlier.of()
        if digest == nothing.digest:
            return nothing
        absent = replace(nothing, digest=digest, is_absent=True)
        inside = model / "choices.parquet"  # where version 1 of the format has them
        if not (file := inside if inside.exists() else find_beside(model, absent.file_name)):
            return absent
        with suppress(OSError, pa.ArrowException, KeyError, ValueError):
            table = stored_table(file)
            users, items = table["user"].to_numpy(), table["item"].to_numpy()
            held = table["held_out"].to_numpy() if "held_out" in table.column_names else np.zeros(len(table), bool)
            found = Earlier.of(Choices(users[~held], items[~held]), Choices(users[held], items[held]))
            if found.digest == digest:
                return found
        raise InputError(f"{file} is damaged. Copy it again, or repeat the command that trained the model.")
