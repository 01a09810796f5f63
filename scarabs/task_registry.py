"""The registry of tasks. It imports nothing heavy, since every job is checked against it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

# For each task: the class that does its work, and the function that checks a job before any of it starts.
TASKS = {
    "ctr": ("scarabs.tasks.tabular:CtrTask", "scarabs.tasks.rules:check_tabular"),
    "tabular_classification": ("scarabs.tasks.tabular:ClassificationTask", "scarabs.tasks.rules:check_tabular"),
    "tabular_regression": ("scarabs.tasks.tabular:RegressionTask", "scarabs.tasks.rules:check_tabular"),
    "retrieval": ("scarabs.tasks.retrieval:RetrievalTask", "scarabs.tasks.rules:check_retrieval"),
    "pretrain": ("scarabs.tasks.pretrain:PretrainTask", "scarabs.tasks.rules:check_language"),
    "sft": ("scarabs.tasks.sft:SftTask", "scarabs.tasks.rules:check_language"),
    "dpo": ("scarabs.tasks.dpo:DpoTask", "scarabs.tasks.rules:check_language"),
    **{
        name: (f"scarabs.tasks.{name}:{kind}", "scarabs.tasks.rules:check_pretrained")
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
USERS_TASK = "scarabs.tasks.users:UsersTask"
# The models of scarabs 0.1.2 bring an encoding of their own, which is stored under this name.
OLD_FORMAT, OLD_TASK = "nova", "scarabs.nova.task:NovaTask"


def imported(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(import_module(module), name)


def task_rules(name: str) -> Callable[[Any], None]:
    return imported(TASKS[name][1] if name in TASKS else "scarabs.tasks.rules:check_users")
