"""From the bodies of requests to their answers.

Work is done in turns. In each, every request is read or scored a slice further, so a large one delays the others by
one slice at most, and one that nobody waits for is dropped. Each is read alone, so that a bad one fails no other.
"""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch

from scarabs.core.errors import InputError, listed, quoted
from scarabs.data.formats.memory import MemoryTable, table_from_rows
from scarabs.data.source import Piece
from scarabs.inference.by_id.fields import TooLarge
from scarabs.inference.by_id.recommender import can_recommend
from scarabs.inference.predictor import Predictor
from scarabs.inference.reading import encoded_chunks, encoded_few
from scarabs.inference.schema import as_json
from scarabs.inference.serving.by_id import ByIdRoutes, with_events_of
from scarabs.inference.serving.parsing import ANSWERS, Answer, Refusal, Rows, request_in, rows_in, slices_of
from scarabs.tables.item_filters import MOST_TOP_K
from scarabs.tables.tabular import TabularObjective
from scarabs.training.tasks.task import Task

MOST_ANSWER_BYTES = 256 << 20
_MOST_ITEMS_ASKED_FOR = 1_000_000


@dataclass
class Work:
    """One request on its way."""

    body: bytes
    route: str = "/predict"
    task: Task | None = None  # which encodes its rows, and knows any events that it brings
    predictor: Predictor | None = None  # the server's, with what the request asks beside the predictions
    answer: Answer | None = None
    is_abandoned: bool = False  # set from the server's thread, once its client has gone or its time is up
    unread: deque[tuple[int, Rows]] | None = None  # slices of rows, each with the number of rows before it
    unscored: deque[pa.Table] = field(default_factory=deque)
    scored: list[str] = field(default_factory=list)  # each slice's predictions, as JSON without the brackets


class _Abandoned(Exception):
    pass


class Scorer:
    def __init__(self, predictor: Predictor, ranker: Predictor | None = None, candidates: int | None = None) -> None:
        self.predictor, self.task = predictor, predictor.task
        self.names = self.task.encoder.known_columns().names
        self.predicts_labels = isinstance(self.task.objective, TabularObjective)
        plain = predictor.with_options({"explain": False}) if self.predicts_labels else predictor
        self.by_id = ByIdRoutes(plain, ranker, candidates)  # whose answers have only scores
        self._in_the_model: Sequence[Work] = ()
        # A slice can take minutes to generate, and every new token passes through an embedding.
        for module in predictor.model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.register_forward_pre_hook(self._stop_if_abandoned)

    def _stop_if_abandoned(self, *_: Any) -> None:
        if any(work.is_abandoned for work in self._in_the_model):
            raise _Abandoned

    def take_turn(self, works: Sequence[Work]) -> None:
        for work in works:
            try:
                if work.is_abandoned:
                    continue
                if work.route == "/predict":
                    self._read_slice(work)
                else:  # their limits keep these as short as a slice
                    work.answer = 200, self.by_id.answer(work.route, work.body)
            except Exception as error:
                work.answer = failure(error, "read")
        # A request is read to its end first, so that a bad last row is refused before the model has run.
        ready = [work for work in works if not (work.answer or work.unread or work.is_abandoned)]
        self._score_slices([work for work in ready if work.unscored and not work.predictor])
        for work in ready:
            if work.unscored and work.predictor:
                self._score_slices([work])
        for work in ready:
            if not (work.answer or work.unscored):
                work.answer = 200, f'{{"predictions": [{", ".join(work.scored)}]}}'

    def _read_slice(self, work: Work) -> None:
        if work.unread is None:
            request, work.body = request_in(work.body, work.route), b""
            rows, work.task = rows_in(request), with_events_of(request, self.task)
            if can_recommend(self.task) and sum(map(_items_asked_for, rows)) > _MOST_ITEMS_ASKED_FOR:
                raise Refusal(413, f"The rows' top_k add up to over {_MOST_ITEMS_ASKED_FOR:,}. Send fewer rows.")
            if asked := {key: request[key] for key in ANSWERS if request.get(key) is not None}:
                if not self.predicts_labels:
                    raise InputError(f"{listed(asked)} is for models that predict a table's labels. Remove it.")
                work.predictor = self.predictor.with_options(asked)
            work.unread = deque(slices_of(rows, has_images=self.task.encoder.reads == "images"))
        if work.unread:
            encoded = self._encoded_or_blamed(work.task or self.task, *work.unread.popleft())
            size = (work.predictor or self.predictor).task.objective.scoring_batch_size
            work.unscored += (encoded.slice(start, size) for start in range(0, len(encoded), size))

    def _encoded_or_blamed(self, task: Task, before: int, rows: Rows) -> pa.Table:
        """One list among single values makes lists of them all, so the row at fault is found by halving."""
        try:
            return self._encoded(task, rows)
        except InputError as error:
            start, end = 0, len(rows)
            while end - start > 1:
                middle = (start + end) // 2
                start, end = (start, middle) if self._problem(task, rows[start:middle]) else (middle, end)
            alone = self._problem(task, rows[start:end])
            raise InputError(alone.replace("row 1", f"row {before + end}", 1) if alone else str(error)) from None

    def _problem(self, task: Task, rows: Rows) -> str | None:
        try:
            self._encoded(task, rows)
        except InputError as error:
            return str(error)
        return None

    def _encoded(self, task: Task, rows: Rows) -> pa.Table:
        if (few := encoded_few(task, rows)) is not None:
            return few
        source = MemoryTable(table_from_rows(rows, "The request"), "The request")
        source.folder = None  # a client must not make the server open its files
        source.adopt(self.names)
        for name in map(source.own_name, self.task.encoder.required_columns(labelled=False)):
            if number := next((number for number, row in enumerate(rows, 1) if name not in row), None):
                raise InputError(f"The request, row {number} has no field {quoted(name)}. Send null if it is missing.")
        choices = list(map(source.own_name, self.task.encoder.alternative_inputs()))
        for number, row in enumerate(rows, 1):
            if choices and all(row.get(name) is None for name in choices):
                raise InputError(f"The request, row {number} needs one of the fields {listed(choices)}.")
        self.task.encoder.check_sources([source], labelled=False)
        return pa.concat_tables(part for _, part in encoded_chunks(task, Piece(source)))

    def _score_slices(self, works: Sequence[Work]) -> None:
        """The next slice of each, together. If that fails, or one is abandoned, each is scored alone."""
        if not (works := [work for work in works if not work.is_abandoned]):
            return
        self._in_the_model = works
        try:
            predictor = works[0].predictor or self.predictor
            predicted = predictor.predicted(pa.concat_tables(work.unscored[0] for work in works))
        except Exception as error:
            if len(works) > 1:
                for work in works:
                    self._score_slices([work])
            elif not works[0].is_abandoned:
                works[0].answer = failure(error, "scored")
            return
        finally:
            self._in_the_model = ()
        start = 0
        for work in works:
            own = predicted.slice(start, len(work.unscored.popleft()))
            start += len(own)
            if sum(map(len, work.scored)) + own.nbytes > MOST_ANSWER_BYTES:
                message = f"The answer would pass {MOST_ANSWER_BYTES >> 20} MB. Send fewer rows."
                work.answer = Refusal(413, message).answer
            else:
                work.scored.append(as_json(own.to_pylist())[1:-1])


def _items_asked_for(row: dict[str, Any]) -> float:
    """A `top_k` that is no number is refused later."""
    try:
        return min(max(0, float(row.get("top_k", 0))), MOST_TOP_K)
    except (TypeError, ValueError, OverflowError):
        return 0


def log_failure(what: str, error: Exception) -> None:
    logging.getLogger("ray.serve").error("A request could not be %s", what, exc_info=error)


def failure(error: Exception, doing: str) -> Answer:
    if isinstance(error, Refusal):
        return error.answer
    if isinstance(error, InputError):
        return Refusal(413 if isinstance(error, TooLarge) else 422, str(error)).answer
    log_failure(doing, error)
    return Refusal(422 if doing == "read" else 500, f"The rows could not be {doing}: {type(error).__name__}.").answer
