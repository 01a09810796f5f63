"""Entering a user's model beside ours, and among transformers' Auto classes."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import transformers
from pydantic import create_model
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel

from scarabs import plugins
from scarabs.errors import InputError
from scarabs.models import MODELS
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.zoo import MODEL_TYPE_PREFIX, ZOO, Entry
from scarabs.zoo.settings import Mlp

T = TypeVar("T")


def register_model(name: str, **settings: Any) -> Callable[[type[T]], type[T]]:
    """Makes a class a job's `model.name`. For a tabular one, `settings` adds keys to `model.config`, with defaults."""

    def register(own: Any) -> Any:
        plugins.claim("model", name, own, [*ZOO, *CONFIG_MAPPING, "transformer", "extractor"])
        _add(name, own, settings)
        plugins.MODELS[name] = own, settings
        return own

    return register


def _add(name: str, model: Any, settings: dict[str, Any]) -> None:
    if not (isinstance(model, type) and issubclass(model, transformers.PreTrainedModel)):
        raise InputError(f"The model {name} must be a subclass of scarabs.models.TabularModel or of PreTrainedModel.")
    model_class: Any = model
    auto_class = AutoModel
    if issubclass(model, TabularModel):
        fields: Any = {key: (Any if default is None else type(default), default) for key, default in settings.items()}
        ZOO[name] = Entry(model.__name__, "Your own", create_model(name, __base__=Mlp, **fields))
        MODELS[name] = model
        keys = {"model_type": MODEL_TYPE_PREFIX + name, "__module__": model.__module__}
        model_class.config_class = type(f"{model.__name__}Config", (TabularConfig,), keys)
    elif settings or getattr(model_class.config_class, "model_type", None) != name:
        raise InputError(f"The model {name} needs a config_class that holds its settings, with model_type {name!r}.")
    elif head := re.search(r"For([A-Z]\w+)$", model.__name__.replace("ConditionalGeneration", "Seq2SeqLM")):
        auto_class = getattr(transformers, f"AutoModelFor{head[1]}", AutoModel)
    AutoConfig.register(model_class.config_class.model_type, model_class.config_class, exist_ok=True)
    auto_class.register(model_class.config_class, model, exist_ok=True)
