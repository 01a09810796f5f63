"""Bringing the labels of files that name their classes to one numbering: the training files', or a model's."""

from collections.abc import Mapping, Sequence
from typing import Any

from scarabs.core.job import Job
from scarabs.data.labels import named
from scarabs.data.source import Source, every_source
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.encoder import Encoder


def _align_to_model(sources: Sequence[Source], column: str, values: Mapping[str, Any]) -> None:
    named.align_classes(sources, column, values, takes_words=any(isinstance(one, str) for one in values.values()))


def _needs_every_label(encoder: Encoder, columns: Sequence[str]) -> bool:
    """In a table, a row that lacks one of several labels counts for the others."""
    return len(columns) == 1 or encoder.reads != "tables"


def align_with_model(encoder: Encoder, sources: Sequence[Source]) -> None:
    """For rows that are to be scored."""
    columns, values = encoder.label_columns(), encoder.class_values()
    for column in columns:
        _align_to_model(sources, column, values.get(column, {}))
    if _needs_every_label(encoder, columns):
        named.leave_out_unlabelled(sources, columns, "the input")


def align_splits(encoder: Encoder, job: Job, splits: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
    train, everything = splits["train"], every_source(splits)
    columns = encoder.roles.label_columns(job, train[0])
    if encoder.reads == "tables":
        features = [name for name in train[0].columns if name not in (*columns, *job.data.ignore)]
        named.refuse_other_numbering(everything, features)
    if not any(source.own_classes(column) for source in everything for column in columns):
        return
    # A label may have another name than in the earlier model, but not another place.
    inherited = dict(zip(columns, origin.task.encoder.class_values().values(), strict=False)) if origin else {}
    for column in columns:
        if column in inherited:
            _align_to_model(everything, column, inherited[column])
            continue
        is_binary = job.data.label_kinds.get(column, encoder.label_kind) == "binary"
        values = named.training_values(train, column, is_binary)
        named.align_classes(everything, column, values, named.holds_words(train, column, values))
    if _needs_every_label(encoder, columns):
        for split, sources in splits.items():
            named.leave_out_unlabelled(sources, columns, f"data.{split}")
