"""Writes keys.md from the settings' types and defaults, the strings below their fields, and their tasks."""

import ast
import inspect
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from unittest.mock import patch

from pydantic.fields import FieldInfo

from scarabs.core import plugins
from scarabs.core.job import Cluster, Data, Generation, Job, Join, Lora, Model, Ranking, Reading, Train, Tune
from scarabs.core.settings.answers import Answers
from scarabs.core.settings.base import Settings
from scarabs.core.settings.events import Past
from scarabs.core.settings.features import KINDS, Feature
from scarabs.core.settings.keys import keys_in
from scarabs.core.settings.tokenizer import TokenizerSettings
from scarabs.core.task_registry import IMAGE_TASKS, LANGUAGE_TASKS, TABULAR_TASKS, TASKS, TEXT_TASKS, new_task

PAGE = Path(__file__).with_name("keys.md")
OWN_TASK = "own"
GROUPS = {
    "tables": TABULAR_TASKS,
    "language": LANGUAGE_TASKS,
    "text": TEXT_TASKS,
    "images": IMAGE_TASKS,
    "your own": (OWN_TASK,),
}
TEMPLATE = """\
<!-- Written by `make docs`. To change an entry, edit its field in scarabs/core/job.py or scarabs/core/settings/. -->
# Keys

This page lists every key of a [job](jobs.md). On the command line, write a key with dots, as in `train.epochs=3`. In a
job file, nest it under its section.

An empty *Default* means that the key is unset, and scarabs chooses a value. The run's `job.yaml` shows what it chose.
The defaults are explained for [tables and retrieval](training.md#defaults),
[language models](language-models.md#defaults), [text](text.md#defaults) and [images](images.md#defaults).

Where *Tasks* is filled in, only those tasks accept the key. *tables* means [the tasks that predict a table's
labels](labels.md), *language* means `pretrain`, `sft` and [the tasks of post-training](post-training.md), and *text*
means [the tasks on text](text.md).

## The top level

{job}

## data

{data}

### Reading files

`predict` and `evaluate` take these too.

{reading}

### data.join

Each entry of [`data.join`](events.md#side-tables) takes these, and its own keys for [reading files](#reading-files).

{join}

### data.past

{past}

### data.features

These go under a column's name, as in `data.features.user.min_count`.
`price: number` is short for `price: {{kind: number}}`.

{features}

## model

{model}

### model.lora

{lora}

### model.tokenizer

With these keys, a job for a new model first [trains a tokenizer](tokenizer.md) on its text. `sft` cannot do that.

{tokenizer}

## train

{train}

## cluster

{cluster}

## tune

These keys define [a search](tuning.md) over the job's other keys. `scarabs train` ignores them.

{tune}

## Using a model

`predict` and `evaluate` take the keys for [reading files](#reading-files), and where the task has them `data.top_k`,
`data.exclude_history`, `data.index_recall`, `data.beams` and `data.skip_bad_rows`. The prefix `data.` is optional
on the command line, and left out in Python. `seq2seq` also takes `max_new_tokens`, and a model with a past takes
[`events`](events.md#predicting).

For a model that predicts [a table's labels](labels.md), `predict` and `serve` take these, and `evaluate` takes
`threshold`:

{answers}

For a [language model](language-models.md#generating), `generate`, `predict` and `serve` take these:

{generation}
"""
_NOUNS = {bool: "`true`, `false`", int: "integer", float: "number", str: "text", Any: "paths or rows"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


@cache
def _own_descriptions(section: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


def description(section: type[Settings], name: str) -> str:
    for owner in section.__mro__:
        if issubclass(owner, Settings) and (text := _own_descriptions(owner).get(name)):
            return text
    raise LookupError(f"{section.__name__}.{name} has no description. Write one as a string below the field.")


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"`[{', '.join(map(str, value))}]`"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{value:g}`" if isinstance(value, float) else f"`{value}`"


def _bound(number: float) -> str:
    return "2⁶³" if number == 2**63 else f"{number:,}"


def _range(constraints: Sequence[Any], is_whole: bool) -> str:
    # A later bound narrows an earlier one on the same side, as in `Annotated[Count, Field(ge=2)]`.
    sides = {}
    for constraint in constraints:
        for name, sign in _BOUNDS.items():
            if (bound := getattr(constraint, name, None)) is not None:
                sides[name[0]] = "≥ 1" if is_whole and (name, bound) == ("gt", 0) else f"{sign} {_bound(bound)}"
    return " and ".join(sides[side] for side in sorted(sides))


def allowed(kind: Any, constraints: Sequence[Any] = ()) -> str:
    """The values of a type, in words."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        inner = [item for part in parts[1:] for item in (part.metadata if isinstance(part, FieldInfo) else [part])]
        return allowed(parts[0], [*inner, *constraints])
    if origin in (Union, UnionType):
        return ", or ".join(allowed(part, constraints) for part in parts if part is not NoneType)
    if origin is Literal:
        return ", ".join(map(_literal, parts))
    if origin is list:
        return f"list of {allowed(parts[0])}"
    if origin is tuple:
        return f"pair of {allowed(parts[0])}"
    if origin is dict:
        return "mapping" if parts[1] is Any or allowed(parts[1]) == "mapping" else f"mapping to {allowed(parts[1])}"
    if kind in _NOUNS:
        return f"{_NOUNS[kind]} {_range(constraints, kind is int)}".rstrip()
    if issubclass(kind, Settings):
        return "mapping"
    raise TypeError(f"There are no words for the type {kind}.")


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default_factory or field.default in (None, "") else _literal(field.default)


@cache
def refused_keys() -> dict[str, set[str]]:
    """For each task, the keys that it does not take."""

    class Own(plugins.Task):
        inputs, labels, fields = ["input"], ["label"], {}

    with patch.dict(plugins.TASKS, {OWN_TASK: Own}):
        groups = {task: {None, *new_task(task).key_groups} for task in (*TASKS, OWN_TASK)}
    return {task: {name for name, key in keys_in(Job).items() if key.used_by not in groups[task]} for task in groups}


def tasks_taking(key: str) -> str:
    """Empty if all do."""
    refusing = {task for task, keys in refused_keys().items() if key in keys}
    if refusing == {OWN_TASK}:
        return "all but your own"
    names = []
    for task in refused_keys() if refusing else ():
        groups = (name for name, tasks in GROUPS.items() if task in tasks and refusing.isdisjoint(tasks))
        names += [] if task in refusing else [next(groups, f"`{task}`")]
    return ", ".join(dict.fromkeys(names))


def _entry(section: type[Settings], name: str, prefix: str = "") -> tuple[str, ...]:
    field = section.model_fields[name]
    return f"`{prefix}{name}`", allowed(field.annotation, field.metadata), default(field), description(section, name)


def _table(rows: Sequence[Sequence[str]], last: str) -> str:
    """The last column is left out where it is empty."""
    header = ["Key", "Values", "Default", "Meaning", *[last] * any(row[-1] for row in rows)]

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells[: len(header)]) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def section_table(section: type[Settings], prefix: str = "", names: Collection[str] = ()) -> str:
    rows = [(*_entry(section, name, prefix), tasks_taking(prefix + name)) for name in names or section.model_fields]
    return _table(rows, "Tasks")


def _feature_rows() -> Iterator[tuple[str, ...]]:
    yield "`kind`", ", ".join(map(_literal, KINDS)), "required", description(Feature, "kind"), ""
    kinds_of: dict[tuple[str, ...], list[str]] = {}
    for kind, section in KINDS.items():
        for name in section.model_fields:
            if name != "kind":
                kinds_of.setdefault(_entry(section, name), []).append(_literal(kind))
    yield from ((*entry, ", ".join(kinds)) for entry, kinds in kinds_of.items())


def page() -> str:
    inherited = Reading.model_fields | Ranking.model_fields
    data_keys = [*(name for name in Data.model_fields if name not in inherited), *Ranking.model_fields]
    return TEMPLATE.format(
        job=section_table(Job),
        data=section_table(Data, "data.", data_keys),
        reading=section_table(Reading, "data."),
        join=section_table(Join, names=[name for name in Join.model_fields if name not in Reading.model_fields]),
        past=section_table(Past, "data.past."),
        features=_table(list(_feature_rows()), "Kinds"),
        model=section_table(Model, "model."),
        lora=section_table(Lora, "model.lora."),
        tokenizer=section_table(TokenizerSettings, "model.tokenizer."),
        train=section_table(Train, "train."),
        cluster=section_table(Cluster, "cluster."),
        tune=section_table(Tune, "tune."),
        answers=section_table(Answers),
        generation=section_table(Generation),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
