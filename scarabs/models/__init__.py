"""Our own models. Importing this package lets transformers' Auto classes load their folders."""

from importlib import import_module
from typing import Any

from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

from scarabs.core.zoo import BUILT_IN, MODEL_TYPE_PREFIX, ZOO
from scarabs.models.base import TabularConfig, TabularModel
from scarabs.models.extractor import SpanExtractor
from scarabs.models.transformer import Seq2SeqTransformer

MODELS: dict[str, type[TabularModel]] = {}


def add_tabular(name: str, model: Any) -> None:
    """Gives a model of the zoo its config class, such as `DeepFMConfig`, and enters both among the Auto classes."""
    module = __name__ if name in BUILT_IN else model.__module__
    keys = {"model_type": MODEL_TYPE_PREFIX + name, "__module__": module}
    model.config_class = type(f"{model.__name__}Config", (TabularConfig,), keys)
    MODELS[name] = model
    _register(model, AutoModel)


def _register(model: Any, auto_class: Any) -> None:
    AutoConfig.register(model.config_class.model_type, model.config_class, exist_ok=True)
    auto_class.register(model.config_class, model, exist_ok=True)


for _name in BUILT_IN:
    add_tabular(_name, getattr(import_module(f"{__name__}.{_name}"), ZOO[_name].model))
_register(SpanExtractor, AutoModel)
_register(Seq2SeqTransformer, AutoModelForSeq2SeqLM)

_EXPORTED: list[Any] = [*MODELS.values(), SpanExtractor, Seq2SeqTransformer]
_CLASSES = {kind.__name__: kind for model in _EXPORTED for kind in (model, model.config_class)}
globals().update(_CLASSES)
__all__ = sorted([*_CLASSES, "TabularModel"])
