"""From raw input to what a trained model takes. It needs the model's preprocessing, and not its weights."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.console import warn_once
from scarabs.core.errors import InputError
from scarabs.core.job import Reading
from scarabs.core.settings.answers import Answers
from scarabs.core.settings.base import parse
from scarabs.data.choosing import chosen_rows
from scarabs.data.inputs import open_sources
from scarabs.data.labels.named import has_labels
from scarabs.data.layout import TEST, VALIDATION
from scarabs.data.source import Chunk, Piece, Source, with_columns
from scarabs.tables.events.store import no_use_for_events
from scarabs.tables.tabular import TabularObjective
from scarabs.training.preparation.label_columns import align_with_model
from scarabs.training.tasks.abilities import Embeds, EncodesFewRows, Graph, HasGraph, ListsOwnRows
from scarabs.training.tasks.encoder import Encoder
from scarabs.training.tasks.loading import find_model, load_task
from scarabs.training.tasks.task import Task

_FEW_ROWS = 64


def open_input(
    task: Task, rows: Any, options: dict[str, Any], labelled: bool, at: str = ""
) -> tuple[Task, list[Source]]:
    """The task with its own options applied, and the input read with the others."""
    refuse_idle_answers(task, options, labelled)
    chosen, given_events = task.with_options(options), options.pop("events", None)
    reading = parse(Reading, options, at)

    def opened(given: Any, key: str = "INPUT") -> list[Source]:
        return open_sources(given, key, reading, task.encoder.reads, task.encoder.known_columns())

    def suits(split: Any) -> bool:
        chosen.encoder.check_sources(sources := opened(split), labelled=False)
        return has_labels(sources, chosen.encoder.label_columns())

    rows = chosen_rows(rows, "INPUT", reading, task.encoder.reads, [TEST, VALIDATION], suits if labelled else None)
    sources = opened(rows)
    events = chosen.encoder.events
    if labelled and events:
        events.log.label(sources)
    if labelled and chosen.encoder.reads == "documents":
        from scarabs.inference.foreign_tasks import suited_to_prompts

        chosen = suited_to_prompts(chosen, sources)
    chosen.encoder.check_sources(sources, labelled)
    if labelled:
        align_with_model(chosen.encoder, sources)
    if given_events is not None and not (events and events.keeps_events):
        raise no_use_for_events()
    if given_events is not None and not (isinstance(given_events, list | tuple) and not given_events):
        events = events.with_sources(
            opened([given_events] if isinstance(given_events, dict) else given_events, "events")
        )
    if labelled and events and events.keeps_events:  # later rows see earlier ones, as in `data.test`
        events = events.with_sources(sources, are_scored=True)
    return chosen.with_events(events), sources


def refuse_idle_answers(task: Task, options: Mapping[str, Any], labelled: bool) -> None:
    """A server may leave `explain` to each request, so this is for calls and commands that bring their rows."""
    if not isinstance(task.objective, TabularObjective):
        return
    stated = [key for key in Answers.model_fields if key != "threshold" and options.get(key) is not None]
    if labelled and stated:
        raise InputError(f"{stated[0]} adds to the output of predict, and has no effect on evaluate. Remove it.")
    if (idle := [key for key in stated if key in ("background", "explain_orders")]) and not options.get("explain"):
        raise InputError(f"{idle[0]} has no effect without explain=true. Add that, or remove it.")


def encoded_few(task: Task, rows: Any) -> pa.Table | None:
    is_few = type(rows) is list and len(rows) <= _FEW_ROWS and all(type(row) is dict for row in rows)
    return task.encoder.encode_few(rows) if is_few and isinstance(task.encoder, EncodesFewRows) else None


def encoded_chunks(task: Task, piece: Piece) -> Iterator[tuple[pa.Table, pa.Table]]:
    """The rows to predict a chunk at a time, each with its encoding."""
    source, encoder = piece.source, task.encoder
    for whole in piece.chunks():
        filled = whole.without_blank_rows() if source.is_delimited and len(source.header) > 1 else whole
        if len(filled) < len(whole):
            warn_once(f"Passing over the rows of {source.name} whose cells are all empty.")
        for chunk in filled.cut(_rows_at_once(encoder)):
            table = with_columns(chunk.table, encoder.required_columns(labelled=False))  # JSON rows may leave keys out
            rows = encoder.completed(Chunk(table, chunk.piece, chunk.rows), encoder.columns(labelled=False))
            yield chunk.table, encoder.encode(rows, "predict")


def chunks_to_score(encoder: Encoder, piece: Piece) -> Iterator[Chunk]:
    """Labelled rows, with what a job would have added to them."""
    source, events = piece.source, encoder.events
    columns = encoder.labelled_columns(source)
    absent = {*events.columns, events.log.time}.difference(source.columns) if events else ()
    for whole in piece.chunks([name for name in columns if name not in absent], skip_blank_rows=True):
        for chunk in whole.cut(_rows_at_once(encoder)):
            yield encoder.completed(events.with_negatives(chunk) if events else chunk, columns)


def _rows_at_once(encoder: Encoder) -> int | None:
    return encoder.share_rows or (encoder.events.rows_at_once if encoder.events else None)


def vector_task(task: Task, side: str, has_input: bool) -> Task:
    if isinstance(task.objective, Embeds):
        return task.objective.vector_task(side, has_input)
    raise InputError(f"Only a model with two towers has vectors, and this one for {task.name} has not. Use predict.")


def own_rows(task: Task) -> pa.Table:
    if isinstance(task.encoder, ListsOwnRows):
        return task.encoder.own_rows()
    raise InputError("This model keeps no list of its own to embed. Name an input.")


def graph_of(task: Task) -> Graph:
    if isinstance(task.objective, HasGraph):
        return task.objective.graph()
    raise InputError(
        f"ONNX is for models that predict a table's labels, and for classifiers of texts and images. This one, for "
        f"{task.name}, is neither. Use `scarabs serve`."
    )


def encoder(model: str | os.PathLike[str]) -> Callable[..., dict[str, np.ndarray]]:
    """A function from raw rows, as `predict` takes them, to the inputs of the ONNX export in this folder."""
    task = load_task(find_model(model))
    graph = graph_of(task)

    def encode(rows: Any, **options: Any) -> dict[str, np.ndarray]:
        rows = [rows] if isinstance(rows, Mapping) else rows
        if options or (table := encoded_few(task, rows)) is None:
            chosen, sources = open_input(task, rows, options, labelled=False)
            table = pa.concat_tables(part for source in sources for _, part in encoded_chunks(chosen, Piece(source)))
        return {name: tensor.numpy() for name, tensor in graph.inputs(table).items()}

    return encode
