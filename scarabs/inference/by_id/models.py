"""A retrieval model and a ranking model, each asked about one user."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.data import values
from scarabs.data.formats.memory import MemoryTable, array_from_values, table_from_rows
from scarabs.data.source import BadValue, Piece
from scarabs.inference.by_id.fields import Row, TooLarge, missing_field
from scarabs.inference.reading import encoded_chunks
from scarabs.tables.encoder import FeatureEncoder, matrix_table
from scarabs.tables.events.index import keys_of
from scarabs.tables.events.log import label_sides
from scarabs.tables.events.store import Events, no_use_for_events
from scarabs.tables.features.requests import RequestEncoder
from scarabs.tables.recommending import RecommendingEncoder
from scarabs.tables.tabular import TabularEncoder
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from scarabs.inference.predictor import Predictor

Ranked = dict[str, list[Any]]  # `items`, best first, and their `scores`
_SCORE_COLUMNS = {"binary": "probability", "number": "prediction"}  # by the kind of label
_MOST_COPIED_LETTERS = 32 << 20


@contextmanager
def _blaming(name: str, places: Sequence[int] | None = None) -> Iterator[None]:
    """`places` has the place in the request of each row, if `name` is a list."""
    try:
        yield
    except BadValue as bad:
        place = "" if places is None else f"[{places[bad.row]}]"
        raise InputError(f"{name}{place}, field {quoted(bad.column)}: {bad.problem}") from None


def with_new_events(task: Task, rows: Sequence[Row], asked_at: float = np.nan) -> Task:
    events = task.encoder.events if isinstance(task.encoder, FeatureEncoder) else None
    if not rows:
        return task
    if not events:
        raise no_use_for_events()
    with _blaming("events", range(len(rows))):
        return task.with_events(events.with_rows(table_from_rows(rows, "events"), asked_at))


def event_fields(encoder: FeatureEncoder) -> list[str]:
    """An event may be a whole row of the log."""
    of_log = [*encoder.events.log.columns, *encoder.events.log.labels] if encoder.events else []
    return list(dict.fromkeys([*of_log, *encoder.label_columns(), *encoder.file_columns]))


class _Model:
    def __init__(self, predictor: Predictor, user: str | None, item: str) -> None:
        task = predictor.task
        assert isinstance(task.encoder, FeatureEncoder)
        self.predictor, self.task, self.user, self.item = predictor, task, user, item
        self.events: Events | None = task.encoder.events
        self.time = self.events.log.time if self.events else None
        self.takes_events = self.uses_events = bool(self.events and self.events.keeps_events)
        self.event_fields = event_fields(task.encoder)
        columns = task.encoder.columns(labelled=False)
        inputs = self.events.inputs_for(columns) if self.events else columns
        # What a request must say, and what it may: also values that would be looked up, and the log's other columns.
        self.required = [name for name in inputs if name not in (user, item)]
        others = [*inputs, *columns, self.time, *task.encoder.file_columns]
        left_out = {None, user, item, *task.encoder.label_columns()}
        self.fields = [str(name) for name in dict.fromkeys(others) if name not in left_out]

    def _shared_row(self, user: Any, context: Row) -> Row:
        row = {name: value for name, value in context.items() if name in self.fields}
        return row | {self.user: user} if self.user else row

    def _task_with(self, events: Sequence[Row], context: Row) -> Task:
        if not (events and self.events and self.takes_events):
            return self.task
        if self.time not in context:
            return with_new_events(self.task, events)
        with _blaming("context"):
            (moment,) = self.events.log.times(table_from_rows([{self.time: context[self.time]}], "context"))
        return with_new_events(self.task, events, moment)


class Retriever(_Model):
    def __init__(self, predictor: Predictor) -> None:
        encoder = predictor.task.encoder
        assert isinstance(encoder, RecommendingEncoder)
        super().__init__(predictor, *encoder.offer.id_columns())
        self.catalogue, self.ranking, self._labels = (
            encoder.offer.catalogue,
            encoder.offer.ranking,
            encoder.label_columns(),
        )
        self.uses_events = self.takes_events or bool(self.ranking.exclude_history)

    def newly_chosen(self, user: Any, events: Sequence[Row]) -> list[Any]:
        """The items to pass over because of these events."""
        if not (events and self.ranking.exclude_history):
            return []
        with _blaming("events", range(len(events))):
            table = table_from_rows(events, "events")
            table = self.events.log.with_thresholds(table) if self.events else table
            is_choice = np.ones(len(events), bool)
            if self.user:
                asker = keys_of(table_from_rows([{self.user: user}], "user"), [self.user])
                is_choice &= keys_of(table, [self.user]) == asker
            for label in set(self._labels).intersection(table.column_names):
                is_choice &= label_sides(table, label) != 0
        return [events[at][self.item] for at in np.flatnonzero(is_choice).tolist()]

    def recommend(self, user: Any, context: Row, events: Sequence[Row], **options: Any) -> Ranked:
        """`options` are those of `predict`."""
        if absent := [name for name in self.required if name not in context]:
            raise missing_field("context", absent[0])
        task = self._task_with(events, context).with_options(options)
        source = MemoryTable(table_from_rows([self._shared_row(user, context)], "context"), "context")
        try:
            ((_, encoded),) = encoded_chunks(task, Piece(source))
        except InputError as error:
            raise InputError(str(error).replace("context, row 1, column", "context, field", 1)) from None
        (found,) = self.predictor.with_task(task).predicted(encoded).to_pylist()
        return {"items": found["prediction"], "scores": found["scores"]}

    def rank(self, user: Any, items: Sequence[Row], context: Row, events: Sequence[Row]) -> Ranked:
        """Items that the catalogue lacks come last, without a score."""
        ids = [items[at][self.item] for at in _first_mentions([row[self.item] for row in items])]
        found = self.recommend(user, context, events, top_k=max(len(ids), 1), among=ids, exclude_history=False)
        score_of = dict(zip(self._numbers(found["items"]), found["scores"], strict=True))
        scores = [score_of.get(number) for number in self._numbers(ids)]
        return _best_first(ids, {"scores": np.array(scores, np.float64)})

    def _numbers(self, ids: list[Any]) -> list[int]:
        found = values.keys(array_from_values(ids))
        return self.catalogue.numbers(found.texts)[found.codes].tolist()


class Ranker(_Model):
    """What all candidates share, such as the user's history, is looked up and encoded once."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor, *self.id_columns(predictor.task))
        encoder = predictor.task.encoder
        assert isinstance(encoder, TabularEncoder) and encoder.events
        self.features, self.targets = RequestEncoder(encoder.features), encoder.targets
        self._inputs = {name: set(encoder.events.inputs_for([name])) for name in encoder.features.input_names}

    @staticmethod
    def id_columns(task: Task) -> tuple[str | None, str]:
        """Of the user and of the item. Refuses a model that cannot rank by id."""
        encoder = task.encoder
        if not isinstance(encoder, TabularEncoder) or encoder.label_kind != "binary":
            raise InputError(f"A ranker is a model for ctr, and this one is for {task.name}.")
        if encoder.heads()[0]["kind"] not in _SCORE_COLUMNS:
            raise InputError("Items are ranked by the first label, and this model's has classes. Put another first.")
        if not (encoder.events and encoder.events.log.item):
            raise InputError(
                "This model does not know which of its columns hold the ids. Train it with data.columns.user and "
                "data.columns.item, or give whole rows to predict."
            )
        return encoder.events.log.user, encoder.events.log.item

    def rank(self, user: Any, items: Sequence[Row], context: Row, events: Sequence[Row]) -> Ranked:
        for name in self.required:
            if name not in context and (lacking := [at for at, row in enumerate(items) if name not in row]):
                raise missing_field("context" if len(lacking) == len(items) else f"items[{lacking[0]}]", name)
        store = self._task_with(events, context).encoder.events
        assert store
        places = _first_mentions([row[self.item] for row in items])
        if not (items := [items[at] for at in places]):
            return {"items": [], "scores": []}

        shared, stated = self._shared_row(user, context), {name for row in items for name in row}
        varying = [name for name, inputs in self._inputs.items() if name in stated or inputs & stated]
        constant = [name for name in self._inputs if name not in varying]
        needed = {*varying, *store.inputs_for(varying)}
        copied = {name: value for name, value in shared.items() if name in needed}
        if len(str(copied)) * len(items) > _MOST_COPIED_LETTERS:
            raise TooLarge("The context is too long for so many items. Shorten it, or rank fewer.")
        with _blaming("context"):
            one = table_from_rows([shared or {self.item: None}], "context")
            moment = store.moments(one)
            one = store.complete(one, constant, moment)
            encoded = self.features.encode(one, constant)
        with _blaming("items", places):
            each = table_from_rows([copied | row for row in items] if copied else items, "items")
            each = store.complete(each, varying, moment.repeat(len(items)))
            encoded |= self.features.encode(each, varying)
        ids, dense = self.features.side_by_side(encoded, len(items))
        predicted = self.predictor.predicted(matrix_table({"ids": ids, "values": dense}))
        return _best_first([row[self.item] for row in items], self._scores(predicted))

    def _scores(self, predicted: pa.Table) -> dict[str, np.ndarray]:
        """The first label's, and with several labels each one's under the name that `predict` gives it."""
        kinds = [(self.targets.prefix(label), label.head()["kind"]) for label in self.targets.labels]
        names = [prefix + _SCORE_COLUMNS[kind] for prefix, kind in kinds if kind in _SCORE_COLUMNS]
        others = {name: predicted[name].to_numpy() for name in names} if len(kinds) > 1 else {}
        return {"scores": predicted[names[0]].to_numpy()} | others


def _first_mentions(ids: list[Any]) -> list[int]:
    """7 and "7" are one item."""
    if (keys := values.plain_keys(ids)) is None:
        found = values.keys(array_from_values(ids), normalize=True)
        keys = found.by_row().to_pylist()
    places: dict[str, int] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, place)
    return list(places.values())


def _best_first(ids: list[Any], columns: dict[str, np.ndarray]) -> Ranked:
    """Ties keep their order."""
    order = np.argsort(-columns["scores"], kind="stable")
    ordered = {name: pa.array(column[order], from_pandas=True).to_pylist() for name, column in columns.items()}
    return {"items": [ids[at] for at in order.tolist()]} | ordered
