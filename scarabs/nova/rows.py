"""The rows of a 0.1.2 job, encoded afresh for each run into `data/train`, `data/valid` and `data/test`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Reading
from scarabs.core.storage import Place
from scarabs.data import values
from scarabs.data.cache import Part, write_part
from scarabs.data.inputs import cut_into_pieces, open_sources, require_columns
from scarabs.data.source import BadValue, Source, column_of, in_column
from scarabs.data.splits import Share, map_in_threads
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.columns import Column
from scarabs.nova.encoder import Encoder
from scarabs.nova.log import logger
from scarabs.nova.task import NovaTask


def named_files(args: TaskArguments, split: str, for_language: bool = False) -> list[Source]:
    key = f"{split}_file"
    if not (path := getattr(args, key)):
        raise InputError(f"The arguments need {key}: a file of rows, or a folder of them.")
    sources = open_sources(
        path, key, Reading(format=args.data_format or "auto"), "documents" if for_language else "tables"
    )
    logger.info("ℹ️  >>>>>>>>>>>>> Data from Files")  # noqa: RUF001
    for number, source in enumerate(sources):
        logger.info(f"📘 {number} -> {source.name}")
    logger.info("ℹ️  <<<<<<<<<<<<< Data from Files")  # noqa: RUF001
    return sources


def open_files(args: TaskArguments, split: str, encoder: Encoder) -> list[Source]:
    sources = named_files(args, split)
    needed = [column.name for column in encoder.columns if not column.is_constant]
    require_columns(sources, needed, "which the config's features name")
    return sources


def shares_of(sources: Sequence[Source], split: str) -> list[Share]:
    return [Share(split, piece) for piece in cut_into_pieces(sources)]


def write_split(args: TaskArguments, task: NovaTask, split: str, given: Any, folder: Place) -> list[Part]:
    """`given` stands in for the split's files. As in 0.1.2, it holds ids, not raw values."""
    if given is None:
        sources = open_files(args, split, task.encoder)
    else:
        rows = given.with_format("arrow")[:] if hasattr(given, "with_format") else given  # a Hugging Face Dataset
        sources = open_sources(rows, "ds_train" if split == "train" else "ds_eval", Reading())
        require_columns(sources, list(task.encoder.feature2meta), "which the config's features name")
    require_columns(sources, [task.label.name], "which the config's label_names gives as the label")
    shares = list(enumerate(shares_of(sources, split)))
    parts = [part for own in map_in_threads(partial(_write, task, folder, given is None), shares) for part in own]
    remove_other_parts(folder, parts)
    return parts


def remove_other_parts(folder: Place, parts: Sequence[Part]) -> None:
    written = {part.file for part in parts}
    for place in folder.children():
        if place.name.startswith("_") and place.name.endswith(".rows") and place.name not in written:
            place.remove()


def _write(task: NovaTask, folder: Place, is_raw: bool, numbered: tuple[int, Share]) -> list[Part]:
    (number, share), parts = numbered, list[Part]()
    names = task.columns(labelled=True) if is_raw else [*task.encoder.feature2meta, task.label.name]
    for _, chunk in share.chunks(names):
        with chunk.blame():
            if is_raw:
                table = task.encode(chunk.table, labelled=True)
            else:
                matrices = [_given_ids(chunk.table, own, task.encoder.tables) for own in task.encoder.columns]
                table = task.examples(task.encoder.joined(matrices), chunk.table)
        # The underscore hides it from the readers, should the user's own files lie in this folder.
        parts.append(write_part(folder, f"_{number:05d}-{len(parts):03d}.rows", table))
    return parts


def _given_ids(table: pa.Table, column: Column, tables: Mapping[str, int]) -> np.ndarray:
    array, fix = column_of(table, column.name), "Encode each row with FeatureMeta.handle, or name a file of raw rows."
    with in_column(column.name):
        if not (values.is_list(array.type) and values.is_numeric(array.type.value_type)):
            raise BadValue(0, f"expected a list of {column.length} ids. {fix}")
        lengths, items = values.lists(array)
        if (is_odd := lengths != column.length).any():
            raise BadValue(int(np.argmax(is_odd)), f"expected a list of {column.length} ids. {fix}")
        matrix = values.numbers(items).reshape(-1, column.length)
        is_id = (matrix % 1 == 0) & (matrix >= min(column.padding, 0)) & (matrix < tables[column.table])
        if not (is_sound := (np.isfinite(matrix) if column.feature.is_raw else is_id).all(1)).all():
            raise BadValue(int(np.argmin(is_sound)), f"these are not ids of this feature. {fix}")
    return matrix.astype(np.float32 if column.feature.is_raw else np.int32)
