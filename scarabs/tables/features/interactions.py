"""Rows in which a user chose an item: which columns describe each side, and how the rows are encoded."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.hashing import hash_text
from scarabs.core.job import Data
from scarabs.data import values
from scarabs.data.labels.binary import sides
from scarabs.data.labels.targets import hashed_keys
from scarabs.data.source import BadValue, Source, column_of, in_column
from scarabs.data.splits import Mapper, Share
from scarabs.tables.features import growth
from scarabs.tables.features.catalogue import Catalogue
from scarabs.tables.features.choices import Choices
from scarabs.tables.features.columns import CategoryColumn, ItemsColumn, SequenceColumn
from scarabs.tables.features.encoder import TableEncoder, tables_of_slots
from scarabs.tables.features.vocabulary import UNKNOWN


def id_column(data: Data, source: Source, side: str) -> str | None:
    usual = (name for name in (side, f"{side}_id") if name in source.columns and name not in data.ignore)
    return data.columns.get(side) or next(usual, None)


def side_columns(data: Data, source: Source) -> tuple[list[str], list[str]]:
    """The user's columns and the item's, each with its id first. A user may be known by its features alone."""
    sides = []
    for side, others in ("user", data.user_features), ("item", data.item_features):
        own = list(filter(None, [id_column(data, source, side)]))
        looked_up = [name for name, of in source.additions.columns.items() if of == side]
        others = [*others, *(name for name in looked_up if name not in (*data.ignore, data.weight))]
        if not own and not (side == "user" and others):
            raise InputError(
                f"{source.name} has no column {side!r} or '{side}_id'. Name the {side}'s id with "
                f"data.columns.{side}=COLUMN. It has {listed(source.columns)}."
            )
        sides.append(list(dict.fromkeys([*own, *others])))
    users, items = sides
    if both := [name for name in users if name in items]:
        raise InputError(f"Column {quoted(both[0])} describes both the user and the item. Keep it on one side.")
    if odd := [name for name in data.features if name not in (*users, *items, data.columns.get("time"))]:
        raise InputError(f"data.features names {quoted(odd[0])}. Add it to data.user_features or data.item_features.")
    return users, items


@dataclass(frozen=True)
class Interactions:
    encoder: TableEncoder  # the user's columns, and then the item's
    user_fields: int
    user: str | None  # the column of the user's id

    @property
    def sides(self) -> dict[str, slice]:
        return {"user": slice(self.user_fields), "item": slice(self.user_fields, None)}

    @property
    def item(self) -> str:
        return self.encoder.names[self.user_fields]

    @property
    def histories(self) -> list[SequenceColumn]:
        columns, owner = self.encoder.columns, self.encoder.columns[self.user_fields].owner
        return [own for own in columns[: self.user_fields] if isinstance(own, SequenceColumn) and own.owner == owner]

    def normalizes(self, name: str | None) -> bool:
        """Whether spellings that look the same are one value of this column."""
        return any(own.name == name and getattr(own.feature, "normalize", None) for own in self.encoder.columns)

    def user_keys(self, table: pa.Table) -> np.ndarray:
        return hashed_keys(table, self.user, self.normalizes(self.user))

    def item_names(self, table: pa.Table) -> pa.Array:
        with in_column(self.item):
            found = values.keys(column_of(table, self.item))
            if (gaps := values.gaps(found.texts)).any():
                raise BadValue(found.first_row(gaps)[0], "the item is missing. Fill it in, or remove such rows.")
        return found.by_row()

    def earlier_items(self, table: pa.Table, catalogue: Catalogue) -> np.ndarray:
        """The catalogue's numbers of each row's histories, with negative ones for padding and other items."""
        found = [own.encode(column_of(table, own.name), {own.owner: catalogue.vocabulary}) for own in self.histories]
        return np.hstack([np.zeros((len(table), 0), np.int32), *(encoded.ids[0] - 1 for encoded in found)])

    def are_unknown(self, table: pa.Table, ids: np.ndarray, statistics: Collection[str]) -> np.ndarray:
        """Whether nothing is known of each row's user: no id or item that the model has learnt, and no other value.

        The `statistics` of the past do not count, since a stranger has them too.
        """
        starts, gap_rows = self.encoder.slots
        is_known = np.zeros(len(table), bool)
        for at, column in enumerate(self.encoder.columns[: self.user_fields]):
            if column.name in statistics:
                continue
            if isinstance(column, CategoryColumn | ItemsColumn):
                own = slice(starts[at], starts[at + 1])
                is_known |= ((ids[:, own] > UNKNOWN) & (ids[:, own] != gap_rows[own])).any(1)
            elif pa.types.is_nested((cells := column_of(table, column.name)).type):
                is_known |= values.flags(cells.is_valid())
            else:
                found = values.keys(cells)
                is_known |= ~values.gaps(found.texts)[found.codes]
        return ~is_known

    def catalogue(self, shares: Sequence[Share], mapper: Mapper, earlier: Sequence[Catalogue] = ()) -> Catalogue:
        parts = list(earlier)
        for found in mapper(partial(_items_of, self), shares):
            parts += found
            if parts and sum(map(len, parts[1:])) > 2 * len(parts[0]):  # keeps the time linear
                parts = [Catalogue.merged(parts)]
        return Catalogue.merged(parts)

    def choices(
        self, shares: Sequence[Share], mapper: Mapper, catalogue: Catalogue, label: str | None
    ) -> tuple[Choices, Choices, int]:
        """Those of the training rows and of the held-out rows, and the number of training rows that made the former."""
        parts = [part for found in mapper(partial(_choices_of, self, catalogue, label), shares) for part in found]
        trained, held_out = ([part for name, part in parts if name == split] for split in ("train", "valid"))
        return Choices.merged(trained), Choices.merged(held_out), sum(map(len, trained))

    def carried(self, catalogue: Catalogue, old: TableEncoder, retires: bool) -> Catalogue:
        """An earlier catalogue in this encoder's ids. If the run `retires`, without the items that have no row."""
        tables = old.layout()["tables"]
        fields = old.layout()["fields"][self.user_fields :]
        slots = tables_of_slots(fields)
        ids = catalogue.ids.copy()
        for table in set(slots):
            if (rows := growth.rows_in(self.encoder, old, tables[table])) is not None:
                own = np.equal(slots, table)
                ids[:, own] = np.append(rows, -1)[ids[:, own]]  # padding stays -1
        whole = replace(catalogue, counts=np.zeros_like(catalogue.counts), ids=ids)
        return whole.take(np.flatnonzero(ids[:, 0] != UNKNOWN)) if retires else whole

    def carried_choices(self, choices: Choices, old: Catalogue, new: Catalogue, retires: bool) -> Choices:
        items, users = new.numbers(old.names)[choices.items], self.encoder.vocabularies.get(str(self.user))
        kept = items >= 0
        if retires and users:
            hashes = [np.zeros(0, np.uint64), *map(hash_text, users.parts("value"))]
            kept &= np.isin(choices.users, np.concatenate(hashes))
        return Choices(choices.users[kept], items[kept])


def _items_of(interactions: Interactions, share: Share) -> list[Catalogue]:
    parts = []
    for split, chunk in share.chunks(interactions.encoder.names):
        if split == "train":
            with chunk.blame():
                names = interactions.item_names(chunk.table)
                ids, dense = interactions.encoder.encode(chunk.table, interactions.sides["item"])
            is_text = chunk.is_text(column_of(chunk.table, interactions.item))
            normalize = interactions.normalizes(interactions.item)
            parts.append(Catalogue.merged([Catalogue(names, np.ones(len(names)), ids, dense, is_text, normalize)]))
    return parts


def _choices_of(
    interactions: Interactions, catalogue: Catalogue, label: str | None, share: Share
) -> list[tuple[str, Choices]]:
    parts = []
    for split, chunk in share.chunks([str(interactions.user), interactions.item, *filter(None, [label])]):
        if split == "train" or not share.learns_held_out:
            with chunk.blame():
                users = interactions.user_keys(chunk.table)
                items = catalogue.numbers(interactions.item_names(chunk.table))
                kept = (users != 0) & (items >= 0)
                if label:
                    with in_column(label):
                        kept &= sides(values.keys(column_of(chunk.table, label))) == 1
            parts.append((split, Choices(users[kept], items[kept])))
    return parts
