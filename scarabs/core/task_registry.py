"""The list of tasks. It imports nothing heavy, so that a misspelt key is refused at once."""

from importlib import import_module
from typing import Any

# Each task's module, which has a function of the task's name that puts it together.
TASKS = {
    "ctr": "scarabs.tables.tabular",
    "tabular_classification": "scarabs.tables.tabular",
    "tabular_regression": "scarabs.tables.tabular",
    "retrieval": "scarabs.tables.retrieval",
    "pretrain": "scarabs.pretrained.causal.pretrain",
    "sft": "scarabs.pretrained.causal.sft",
    "dpo": "scarabs.pretrained.causal.dpo",
    "kto": "scarabs.pretrained.causal.kto",
    "reward": "scarabs.pretrained.causal.reward",
    "grpo": "scarabs.pretrained.causal.grpo",
    "text_classification": "scarabs.pretrained.text.text_classification",
    "text_matching": "scarabs.pretrained.text.text_matching",
    "token_classification": "scarabs.pretrained.text.token_classification",
    "information_extraction": "scarabs.pretrained.text.information_extraction",
    "question_answering": "scarabs.pretrained.text.question_answering",
    "seq2seq": "scarabs.pretrained.text.seq2seq",
    "masked_lm": "scarabs.pretrained.text.masked_lm",
    "image_classification": "scarabs.pretrained.images.image_classification",
}


def _tasks_in(package: str) -> tuple[str, ...]:
    return tuple(name for name, module in TASKS.items() if module.startswith(f"scarabs.{package}."))


PRETRAINED_TASKS = _tasks_in("pretrained")
LANGUAGE_TASKS = _tasks_in("pretrained.causal")
TEXT_TASKS = _tasks_in("pretrained.text")
IMAGE_TASKS = _tasks_in("pretrained.images")
TABULAR_TASKS = tuple(name for name in _tasks_in("tables") if name != "retrieval")  # they predict a table's labels
# The tasks that train a model of the zoo, each with its default.
DEFAULT_ZOO_MODELS = dict.fromkeys(TABULAR_TASKS, "tabm") | {"ctr": "deepfm", "retrieval": "two_tower"}
DEFAULT_NEXT_ITEM_MODEL = "hstu"  # for retrieval from events in the order of time


def new_task(name: str) -> Any:
    """A `Task` that is not fitted yet: one of the list above, or one that a user has registered."""
    if name in TASKS:
        return getattr(import_module(TASKS[name]), name)()
    return import_module("scarabs.pretrained.own.task").own_task(name)
