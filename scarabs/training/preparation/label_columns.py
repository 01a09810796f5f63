"""The columns that hold a job's or a model's labels, and what their classes are called."""

from collections.abc import Mapping, Sequence
from typing import Any

from scarabs.core.job import Job
from scarabs.data.formats.usual_names import TAG_COLUMNS
from scarabs.data.labels import named
from scarabs.data.labels.outputs import Classes, Columns, Vector
from scarabs.data.source import Source, every_source, folded
from scarabs.pretrained.classifier import Classifier
from scarabs.pretrained.text.token_classification import TokenClassificationTask
from scarabs.tables.parts import TableTask
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.checks import COLUMNS, LABEL_KINDS
from scarabs.training.tasks.task import Task

_LABEL_ROLES = ("label", "score", "tags", "entities", "triples", "answers", "target", "completion", "chosen")
_ANSWERS = ("output", "response", "answer")  # the other names of an answer in `sft`


def label_columns(job: Job, train: Source) -> list[str]:
    if job.data.labels:
        return list(job.data.labels)
    roles = [role for role in COLUMNS.get(job.task, ("label",)) if role in _LABEL_ROLES]
    names = [job.data.columns.get(role, role) for role in roles] + list(_ANSWERS if job.task == "sft" else ())
    if job.task == "token_classification" and train.lacks(names):  # it has yet to adopt a name such as `ner_tags`
        return [name for name in train.columns if folded(name) in TAG_COLUMNS]
    return [name for name in names if not train.lacks([name])]


def model_label_columns(task: Task) -> list[str]:
    if isinstance(task, TableTask):
        return [label.name for label in task.targets.labels]
    inputs = {*task.columns(labelled=False), *task.alternative_inputs()}
    return [name for name in task.columns(labelled=True) if name not in inputs]


def _class_values(task: Task) -> dict[str, dict[str, Any]]:
    """For each label column, the value that the model knows each class by."""
    if isinstance(task, TableTask):
        return {label.name: label.values_by_name() for label in task.targets.labels}
    if isinstance(task, TokenClassificationTask):
        return {task.names["tags"]: dict(zip(task.tag_names, task.tags, strict=True))}
    if isinstance(task, Classifier) and task.label:
        labels = task.head_labels
        if isinstance(labels, Classes) and not isinstance(labels, Columns | Vector):
            # Another program's model has its names as values, and also takes their numbers.
            is_by_place = labels.names == list(map(str, range(len(labels.names)))) and isinstance(labels.values[0], str)
            names, values = (labels.values, range(len(labels.names))) if is_by_place else (labels.names, labels.values)
            return {task.names[labels.roles[0]]: dict(zip(names, values, strict=True))}
    return {}


def _align_to_model(sources: Sequence[Source], column: str, values: Mapping[str, Any]) -> None:
    named.align_classes(sources, column, values, takes_words=any(isinstance(one, str) for one in values.values()))


def align_with_model(task: Task, sources: Sequence[Source]) -> None:
    """For rows that are to be scored."""
    columns, values = model_label_columns(task), _class_values(task)
    for column in columns:
        _align_to_model(sources, column, values.get(column, {}))
    if len(columns) == 1 or not isinstance(task, TableTask):
        named.leave_out_unlabelled(sources, columns, "the input")


def align_splits(job: Job, splits: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
    train, everything = splits["train"], every_source(splits)
    columns = label_columns(job, train[0])
    if job.task in LABEL_KINDS or job.task == "retrieval":
        features = [name for name in train[0].columns if name not in (*columns, *job.data.ignore)]
        named.refuse_other_numbering(everything, features)
    if not any(source.own_classes(column) for source in everything for column in columns):
        return
    # A label may have another name than in the earlier model, but not another place.
    inherited = dict(zip(columns, _class_values(origin.task).values(), strict=False)) if origin else {}
    for column in columns:
        if column in inherited:
            _align_to_model(everything, column, inherited[column])
            continue
        is_binary = job.data.label_kinds.get(column, LABEL_KINDS.get(job.task)) == "binary" or job.task == "retrieval"
        values = named.training_values(train, column, is_binary)
        named.align_classes(everything, column, values, named.holds_words(train, column, values))
    # In a table, a row that lacks one of several labels counts for the others.
    if len(columns) == 1 or job.task not in LABEL_KINDS:
        for split, sources in splits.items():
            named.leave_out_unlabelled(sources, columns, f"data.{split}")
