"""`recommend` and `rank`, on one model or on a retrieval model whose candidates a ranking model orders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from scarabs.core.errors import InputError, listed
from scarabs.inference.by_id import fields
from scarabs.inference.by_id.fields import MOST_ITEMS, Row, TooLarge
from scarabs.inference.by_id.models import Ranked, Ranker, Retriever
from scarabs.tables.events.store import no_use_for_events
from scarabs.tables.offer import DEFAULT_TOP_K
from scarabs.tables.recommending import RecommendingEncoder
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from scarabs.inference.predictor import Predictor

DEFAULT_CANDIDATES = 200


def can_recommend(task: Task) -> bool:
    return isinstance(task.encoder, RecommendingEncoder)


def check_chain(retrieval: Task, ranking: Task) -> None:
    if not isinstance(retrieval.encoder, RecommendingEncoder):
        raise InputError(f"A ranker orders the items of a model for retrieval, and this one is for {retrieval.name}.")
    ids, ranked_ids = retrieval.encoder.offer.id_columns(), Ranker.id_columns(ranking)
    if any(own and other and own != other for own, other in zip(ids, ranked_ids, strict=True)):
        raise InputError(
            f"The retrieval model has its ids in {listed(ids)}, and the ranker in {listed(ranked_ids)}. Train both "
            "with the same data.columns."
        )


class Recommender:
    def __init__(self, model: Predictor, ranker: Predictor | None = None, candidates: int | None = None) -> None:
        if ranker:
            check_chain(model.task, ranker.task)
        elif candidates is not None:
            raise InputError("candidates says how many items a ranker gets. Name a ranker too, or use top_k.")
        self.retriever = Retriever(model) if can_recommend(model.task) else None
        self.ranker = Ranker(ranker or model) if ranker or not self.retriever else None
        self.candidates = fields.checked_count(DEFAULT_CANDIDATES if candidates is None else candidates, "candidates")
        # A client may send the same context and events to both routes, so each takes what either model does.
        self.models = [own for own in (self.retriever, self.ranker) if own]
        self.user, self.item = next(filter(None, (own.user for own in self.models)), None), self.models[0].item
        self.context_fields = list(dict.fromkeys(name for own in self.models for name in own.fields))
        self.event_fields = list(dict.fromkeys(name for own in self.models for name in own.event_fields))
        self.item_fields = [self.item]
        if self.ranker:
            self.item_fields += [name for name in self.ranker.fields if name != self.ranker.time]

    def recommend(
        self,
        user: Any,
        top_k: Any = None,
        exclude: Any = None,
        among: Any = None,
        context: Any = None,
        events: Any = None,
    ) -> Ranked:
        if not (retriever := self.retriever):
            raise cannot_recommend(self.models[0].task)
        context, events = self._checked(user, context, events)
        top_k = (retriever.ranking.top_k or DEFAULT_TOP_K) if top_k is None else fields.checked_count(top_k, "top_k")
        count = min(max(top_k, self.candidates) if self.ranker else top_k, len(retriever.catalogue))
        if count > MOST_ITEMS:
            raise TooLarge(f"{count:,} items are too many. Ask for at most {MOST_ITEMS:,}.")
        exclude = [] if exclude is None else fields.checked_ids(exclude, "exclude")
        among = None if among is None else fields.checked_ids(among, "among")
        exclude += retriever.newly_chosen(user, events)
        found = retriever.recommend(user, context, events, top_k=count, exclude=exclude or None, among=among)
        if self.ranker:
            found = self.ranker.rank(user, [{self.item: item} for item in found["items"]], context, events)
        return {name: column[:top_k] for name, column in found.items()}

    def rank(self, user: Any, items: Any, context: Any = None, events: Any = None, top_k: Any = None) -> Ranked:
        context, events = self._checked(user, context, events)
        top_k = None if top_k is None else fields.checked_count(top_k, "top_k")
        rows = fields.checked_rows(items, "items", self.item, self.item_fields)
        return {name: column[:top_k] for name, column in self.models[-1].rank(user, rows, context, events).items()}

    def _checked(self, user: Any, context: Any, events: Any) -> tuple[Row, Sequence[Row]]:
        if user is not None:
            fields.checked_id(user, "user")
        context = {} if context is None else fields.checked_context(context, self.context_fields)
        events = [] if events is None else fields.checked_rows(events, "events", self.item, self.event_fields)
        if not events:
            return context, events
        if not any(own.uses_events for own in self.models):
            raise no_use_for_events()
        if user is None:
            raise InputError("Events belong to a user. Give a visitor an id that no user has, such as a session's.")
        return context, [{self.user: user} | event for event in events] if self.user else events


def cannot_recommend(task: Task) -> InputError:
    return InputError(
        f"Only a model for retrieval has a catalogue to recommend from, and this one is for {task.name}. Rank given "
        "items with it, or make it the ranker of a retrieval model."
    )
