"""The registry of tasks. It imports nothing heavy, since every job is checked against it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

# For each task: the class that does its work, and the function that checks a job before any of it starts.
TASKS = {
    "ctr": ("scarabs.tables.tabular:CtrTask", "scarabs.training.tasks.checks:check_tabular"),
    "tabular_classification": (
        "scarabs.tables.tabular:ClassificationTask",
        "scarabs.training.tasks.checks:check_tabular",
    ),
    "tabular_regression": ("scarabs.tables.tabular:RegressionTask", "scarabs.training.tasks.checks:check_tabular"),
    "retrieval": ("scarabs.tables.retrieval:RetrievalTask", "scarabs.training.tasks.checks:check_retrieval"),
    "pretrain": ("scarabs.pretrained.causal.pretrain:PretrainTask", "scarabs.training.tasks.checks:check_language"),
    "sft": ("scarabs.pretrained.causal.sft:SftTask", "scarabs.training.tasks.checks:check_language"),
    "dpo": ("scarabs.pretrained.causal.dpo:DpoTask", "scarabs.training.tasks.checks:check_language"),
    **{
        name: (f"scarabs.training.tasks.{name}:{kind}", "scarabs.training.tasks.checks:check_pretrained")
        for name, kind in {
            "text_classification": "TextClassificationTask",
            "text_matching": "TextMatchingTask",
            "token_classification": "TokenClassificationTask",
            "information_extraction": "InformationExtractionTask",
            "question_answering": "QuestionAnsweringTask",
            "seq2seq": "Seq2SeqTask",
            "image_classification": "ImageClassificationTask",
        }.items()
    },
}
LANGUAGE_TASKS = ("pretrain", "sft", "dpo")
# Those that train a model of transformers.
PRETRAINED_TASKS = (*LANGUAGE_TASKS, *(name for name, (_, check) in TASKS.items() if check.endswith("pretrained")))
USERS_TASK = "scarabs.pretrained.own.task:UsersTask"
# The models of scarabs 0.1.2 bring an encoding of their own, which is stored under this name.
OLD_FORMAT, OLD_TASK = "nova", "scarabs.nova.task:NovaTask"


def imported(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(import_module(module), name)


def task_rules(name: str) -> Callable[[Any], None]:
    return imported(TASKS[name][1] if name in TASKS else "scarabs.training.tasks.checks:check_users")
