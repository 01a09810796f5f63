"""The checks of a job that all tasks share. They read no data."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from scarabs.core import plugins
from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job import Job
from scarabs.core.settings.keys import keys_in
from scarabs.training.engines.deepspeed_settings import check_deepspeed_keys
from scarabs.training.tasks.abilities import GradesAnswers

if TYPE_CHECKING:
    from scarabs.training.tasks.task import Task


def check_keys(job: Job, key_groups: Collection[str], roles: Collection[str]) -> None:
    for name, key in keys_in(Job).items():
        if key.used_by and key.used_by not in key_groups and not job.is_default(name):
            raise InputError(f"{name} has no use in the task {job.task}. Remove it.")
    if unknown := [role for role in job.data.columns if role not in roles]:
        raise InputError(f"data.columns has the key {quoted(unknown[0])}. For {job.task} it takes {listed(roles)}.")
    if job.train.engine == "deepspeed" and "deepspeed" not in key_groups:
        raise InputError("train.engine is deepspeed, which trains language models and tasks of your own. Use ddp.")
    if job.train.optimizer == "rowwise_adagrad" and "features" not in key_groups:
        raise InputError("train.optimizer is rowwise_adagrad, which trains models for tables. Use adagrad.")
    if job.train.optimizer == "muon" and not {"features", "transformers"} & set(key_groups):
        raise InputError("train.optimizer is muon, which cannot find the hidden layers in a task of yours. Use adamw.")
    check_deepspeed_keys(job.train)
    plugins.require(job.train.callbacks, plugins.CALLBACKS, "train.callbacks")


def check_metric(job: Job, known: Collection[str]) -> None:
    known = dict.fromkeys([*known, *job.train.metrics])
    if job.train.metric and job.train.metric not in known:
        raise InputError(f"train.metric cannot be {quoted(job.train.metric)}. Choose from {listed(known, 40)}.")


def check_own_metrics(task: Task, names: Collection[str], key: str) -> None:
    optional = task.encoder.optional_metrics() if isinstance(task.encoder, GradesAnswers) else ()
    if optional and (rewards := [name for name in names if name in plugins.REWARDS and name not in plugins.METRICS]):
        fix = key.replace("metrics", "rewards")
        raise InputError(f"{key} names {quoted(rewards[0])}, which is a reward. Put it in {fix}.")
    plugins.require(names, dict.fromkeys([*plugins.METRICS, *optional]), key)
    if names and not task.objective.takes_own_metrics:
        raise InputError(
            f"{key} compare predictions with labels, and {task.name} makes none as it validates. Remove it."
        )


def check_one_role_each(columns: Mapping[str, Sequence[str | None]]) -> None:
    """`columns` has, for each key, the columns that it names."""
    for key, names in columns.items():
        for name in filter(None, names):
            if names.count(name) > 1 and key != "data.ignore":
                raise InputError(f"{key} names {quoted(name)} twice. Remove one.")
            keys = [other for other in columns if name in columns[other]]
            if len(keys) > 1:
                raise InputError(f"Column {quoted(name)} is in both {keys[0]} and {keys[1]}. Remove it from one.")
