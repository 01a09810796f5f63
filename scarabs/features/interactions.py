"""Rows in which a user chose an item: which columns describe each side, and how the rows are encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data import values
from scarabs.data.source import BadValue, Source, column_of, in_column
from scarabs.data.splits import Mapper, Share
from scarabs.errors import InputError, listed, quoted
from scarabs.features import growth
from scarabs.features.catalogue import Catalogue
from scarabs.features.encoder import TableEncoder
from scarabs.features.vocabulary import UNKNOWN
from scarabs.job import Data
from scarabs.labels.targets import Targets


def side_columns(data: Data, source: Source) -> tuple[list[str], list[str]]:
    """The user's columns and the item's, each with its id first. A user may be known by its features alone."""
    sides = []
    for side, others in ("user", data.user_features), ("item", data.item_features):
        usual = [name for name in (side, f"{side}_id") if name in source.columns and name not in data.ignore]
        own = [data.columns[side]] if side in data.columns else usual[:1]
        if not own and not (side == "user" and others):
            raise InputError(
                f"{source.name} has no column {side!r} or '{side}_id'. Name the {side}'s id with "
                f"data.columns.{side}=COLUMN. It has {listed(source.columns)}."
            )
        sides.append(list(dict.fromkeys([*own, *others])))
    users, items = sides
    if both := [name for name in users if name in items]:
        raise InputError(f"Column {quoted(both[0])} describes both the user and the item. Keep it on one side.")
    if odd := [name for name in data.features if name not in (*users, *items)]:
        raise InputError(f"data.features names {quoted(odd[0])}. Add it to data.user_features or data.item_features.")
    return users, items


@dataclass(frozen=True)
class Interactions:
    encoder: TableEncoder  # the user's columns, and then the item's
    user_fields: int
    targets: Targets  # with a label, only its positive rows are choices

    @property
    def sides(self) -> dict[str, slice]:
        return {"user": slice(self.user_fields), "item": slice(self.user_fields, None)}

    @property
    def item(self) -> str:
        return self.encoder.names[self.user_fields]

    @property
    def columns(self) -> list[str]:
        return self.encoder.names + [label.name for label in self.targets.labels]

    def item_names(self, table: pa.Table) -> pa.Array:
        with in_column(self.item):
            found = values.keys(column_of(table, self.item))
            if (gaps := values.flags(pc.equal(found.texts, values.GAP))).any():
                raise BadValue(found.first_row(gaps)[0], "the item is missing. Fill it in, or remove such rows.")
        return found.texts.take(found.codes)

    def are_choices(self, table: pa.Table) -> np.ndarray:
        labels = replace(self.targets, weight=None).encode(table).get("labels")
        return np.ones(len(table), bool) if labels is None else labels[:, 0] == 1

    def catalogue(self, shares: Sequence[Share], mapper: Mapper, earlier: Sequence[Catalogue] = ()) -> Catalogue:
        """Every item of the training rows, chosen or not."""
        parts = list(earlier)
        for found in mapper(partial(_items_of, self), shares):
            parts += found
            if sum(map(len, parts[1:])) > 2 * len(parts[0]) if parts else False:  # keeps the time linear
                parts = [Catalogue.merged(parts)]
        return Catalogue.merged(parts)

    def carried(self, catalogue: Catalogue, old: TableEncoder) -> Catalogue:
        """An earlier catalogue in this encoder's ids, without the items that were retired."""
        tables = old.layout()["tables"]
        fields = old.layout()["fields"][self.user_fields :]
        slots = [table for field in fields for table in field["tables"] * field.get("length", 1)]
        ids = catalogue.ids.copy()
        for table in set(slots):
            if (rows := growth.rows_in(self.encoder, old, tables[table])) is not None:
                own = np.equal(slots, table)
                ids[:, own] = np.append(rows, -1)[ids[:, own]]  # padding stays -1
        kept = (ids[:, 0] != UNKNOWN) | (catalogue.ids[:, 0] == UNKNOWN)
        return Catalogue(catalogue.names, catalogue.counts * 0, ids, catalogue.dense).take(np.flatnonzero(kept))


def _items_of(interactions: Interactions, share: Share) -> list[Catalogue]:
    parts = []
    for split, chunk in share.chunks(interactions.columns):
        if split == "train":
            with chunk.blame():
                names, chosen = interactions.item_names(chunk.table), interactions.are_choices(chunk.table)
                ids, dense = interactions.encoder.encode(chunk.table, interactions.sides["item"])
            parts.append(Catalogue.merged([Catalogue(names, chosen, ids, dense)]))
    return parts
