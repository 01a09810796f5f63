"""`scarabs predict` and `embed`: small inputs in this process, and large ones on Ray Data."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from scarabs.cluster.backends import Shared
from scarabs.cluster.on_ray import OnRay
from scarabs.core.console import console, say
from scarabs.core.machine import threads_for
from scarabs.data.formats.file import File
from scarabs.data.inputs import cut_into_pieces
from scarabs.data.source import Piece, Source
from scarabs.inference.opening import ModelRequest
from scarabs.inference.output import Output
from scarabs.inference.predictor import Predictor, Scored, with_warnings
from scarabs.inference.reading import open_input, own_rows
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from scarabs.inference.snapshot import Snapshot

# From here Ray's start is a small part of the time. A byte of text is far more work than a byte of a table.
LARGE_BYTES = {"tables": 256 << 20, "records": 64 << 20, "documents": 64 << 20, "images": 256 << 20}
_loaded: dict[str, Predictor] = {}  # in a worker: the model of the command that it last served


def write_predictions(opening: ModelRequest, location: str) -> int:
    task = opening.bare_task()
    rows = opening.paths or (own_rows(task) if opening.side else [])
    task, sources = open_input(task, rows, dict(opening.options), False, "data")
    output, workers = Output(location, sources, opening.folder), opening.cluster.workers
    if workers == 0 or (workers is None and sum(source.size() for source in sources) < LARGE_BYTES[task.encoder.reads]):
        return output.write(Predictor(opening.folder, task).scored(sources))
    with closing(OnRay(opening.cluster.model_copy(update={"workers": 1}))) as backend:
        files = [source.place for source in sources if isinstance(source, File) and not source.place.is_folder()]
        mapper = backend.mapper(Shared({"INPUT": files}))
        return output.write(with_warnings(task, _on_ray_data(opening, task, sources, backend.workers.use_gpu)), mapper)


def _on_ray_data(opening: ModelRequest, task: Task, sources: Sequence[Source], on_gpus: bool) -> Iterator[Scored]:
    from scarabs.cluster.own_code import bundle_for_model
    from scarabs.cluster.ray_data import stream_on_ray_data
    from scarabs.cluster.resources import live_nodes
    from scarabs.inference.snapshot import Snapshot

    pieces, workers = cut_into_pieces(sources), opening.cluster.workers
    room = [node.get("CPU", 0) for node, _ in live_nodes()]
    most = min(len(pieces), (workers[1] if isinstance(workers, tuple) else workers) or len(pieces))
    # Few pieces each get several cores.
    cpus = opening.cluster.cpus_per_worker or max(min(sum(room) // most, max(room)), 1)
    say(f"Predicting {len(pieces):,} pieces of input on Ray Data.")
    snapshot = Snapshot.of(opening, task)
    score = partial(_score, uuid.uuid4().hex, snapshot, bundle_for_model(task.model_source.needs_code), cpus)
    return stream_on_ray_data(score, pieces, most, num_cpus=cpus, num_gpus=int(on_gpus))


def _score(command: str, snapshot: "Snapshot", code: bytes, cpus: float, piece: Piece) -> Iterator[Scored]:
    import torch

    from scarabs.cluster.own_code import install

    if command not in _loaded:
        _loaded.clear()
        install(code)
        torch.set_num_threads(threads_for(cpus))
        console.quiet = True
        _loaded[command], _ = snapshot.load()
    return _loaded[command].scored_piece(piece)
