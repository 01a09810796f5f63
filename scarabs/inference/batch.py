"""`scarabs predict`, `embed` and `evaluate`: small inputs in this process, and large ones on Ray Data."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar
from unittest.mock import patch

from scarabs.cluster.backends import Shared
from scarabs.cluster.on_ray import OnRay
from scarabs.core.errors import disk_errors
from scarabs.core.storage import Place, partial_name
from scarabs.data.cutting import cut_ahead, unpacked_bytes
from scarabs.data.formats.file import File
from scarabs.data.inputs import cut_into_pieces
from scarabs.data.source import Piece, Source
from scarabs.data.splits import Mapper, map_in_threads
from scarabs.inference.opening import ModelRequest
from scarabs.inference.output import Encoded, Output, PartWriter
from scarabs.inference.predictor import Observing, Predictor, metrics_from, warn_about_input
from scarabs.inference.reading import open_input, own_rows
from scarabs.tables.events.store import Events
from scarabs.training.tasks.abilities import GradesAnswers
from scarabs.training.tasks.checks import check_own_metrics
from scarabs.training.tasks.task import Task

# From here Ray's start is a small part of the time. A byte of text is far more work than a byte of a table.
LARGE_BYTES = {"tables": 256 << 20, "records": 64 << 20, "documents": 64 << 20, "images": 256 << 20}
# Ray's core logs an error for each pool of Ray Data, about the arguments of actors that may restart. It is harmless.
_QUIET_CORE = {"RAY_BACKEND_LOG_LEVEL": "fatal"}
R = TypeVar("R")


class _Scorers(Protocol):
    """The processes that hold the model."""

    @property
    def mapper(self) -> Mapper:
        """For work that needs no model."""

    def score(
        self, work: Callable[[Predictor, Piece], Iterable[R]], pieces: Sequence[Piece]
    ) -> AbstractContextManager[Iterator[R]]:
        """All that `work` yields for each piece, in order."""


@dataclass(frozen=True)
class InProcess:
    predictor: Predictor

    @property
    def mapper(self) -> Mapper:
        return map_in_threads

    def score(
        self, work: Callable[[Predictor, Piece], Iterable[R]], pieces: Sequence[Piece]
    ) -> AbstractContextManager[Iterator[R]]:
        return closing(result for piece in pieces for result in work(self.predictor, piece))


@contextmanager
def scorers_for(
    opening: ModelRequest, task: Task, sources: Sequence[Source], with_reference: bool = False
) -> Iterator[_Scorers]:
    cluster = opening.cluster
    is_small = cluster.workers is None and sum(source.size() for source in sources) < LARGE_BYTES[task.encoder.reads]
    if cluster.workers == 0 or is_small:
        yield InProcess(Predictor(opening.folder, task, cluster.device))
        return
    with ExitStack() as stack:
        # Before the backend, whose own changes to the environment must end first.
        stack.enter_context(patch.dict(os.environ, _QUIET_CORE | dict(os.environ)))
        backend = stack.enter_context(closing(OnRay.without_training(cluster)))
        files = [source.place for source in sources if isinstance(source, File) and not source.place.is_folder()]
        cache = Place.of(opening.cache_dir) if opening.cache_dir else None
        mapper = backend.mapper(Shared({"INPUT": files}, {"data.cache_dir": cache} if cache else {}))
        if folder := cache or (_temporary_folder(sources) if backend.is_embedded else None):
            scratch = folder / partial_name("unpacked")
            stack.callback(scratch.remove)
            with disk_errors(folder):
                if not cache:  # the temporary folder is open to other users
                    os.mkdir(scratch.path, mode=0o700)
                stack.enter_context(cut_ahead(sources, scratch, mapper))

        from scarabs.cluster.own_code import bundle_for_model
        from scarabs.inference.actors import ActorPool
        from scarabs.inference.snapshot import snapshot_of

        snapshot = stack.enter_context(snapshot_of(opening, task, with_reference))
        rewards = task.encoder.rewards() if with_reference and isinstance(task.encoder, GradesAnswers) else ()
        yield ActorPool(
            snapshot, bundle_for_model(task.model_source.needs_code, rewards), backend.workers.use_gpu, mapper
        )


def _temporary_folder(sources: Sequence[Source]) -> Place | None:
    """If it has room for their unpacked copies. Without one, each compressed file is scored by one worker."""
    folder = tempfile.gettempdir()
    return Place.of(folder) if shutil.disk_usage(folder).free > unpacked_bytes(sources) else None


def write_predictions(opening: ModelRequest, location: str) -> int:
    """Returns the number of rows."""
    task = opening.bare_task()
    given = opening.paths or (own_rows(task) if opening.side else [])
    task, sources = open_input(task, given, dict(opening.options), False, "data")
    output, rows, tally = Output(location, sources, opening.folder), 0, Counter[str]()
    with scorers_for(opening, task, sources) as scorers:
        pieces = cut_into_pieces(sources)
        with (
            output.writing(pieces, scorers.mapper) as (writer, add),
            scorers.score(partial(_predict, writer, task.encoder.events), pieces) as results,
        ):
            for part, counted in results:
                add(part)
                rows += part.rows
                tally.update(counted)
    if tally:
        warn_about_input(task, tally)
    return rows


def _predict(
    writer: PartWriter, events: Events | None, predictor: Predictor, piece: Piece
) -> Iterator[tuple[Encoded, dict[str, Any]]]:
    for inputs, predictions, counted in predictor.with_events(events).scored_piece(piece):
        yield writer.write(inputs, predictions), counted


def evaluate(opening: ModelRequest) -> dict[str, Any]:
    """Workers send a few numbers for each row, from which the metrics are computed once, over all rows."""
    from scarabs.inference.foreign_tasks import task_for_rows

    own = opening.options.pop("metrics", [])
    own = [own] if isinstance(own, str) else own
    task, sources = open_input(opening.bare_task(), opening.paths, dict(opening.options), True, "data")
    scoring_task = task_for_rows(task, sources, own)
    check_own_metrics(scoring_task, own, "metrics")
    with (
        scorers_for(opening, task, sources, with_reference=True) as scorers,
        scorers.score(
            Observing(Predictor.observed_piece, sources, task.encoder.events, own), cut_into_pieces(sources)
        ) as results,
    ):
        return metrics_from(scoring_task, results, own, sources)
