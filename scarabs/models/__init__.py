"""Our own models. Importing this package lets transformers' Auto classes load their folders."""

from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

from scarabs.core.errors import InputError
from scarabs.core.zoo import ZOO
from scarabs.models.base import TabularModel
from scarabs.models.extractor import SpanExtractor
from scarabs.models.loading import load_whole
from scarabs.models.transformer import Seq2SeqTransformer

MODELS: dict[str, type[TabularModel]] = {
    name: getattr(import_module(f"{__name__}.{name}"), entry.model) for name, entry in ZOO.items()
}
_AUTO_CLASSES: dict[Any, Any] = dict.fromkeys([*MODELS.values(), SpanExtractor], AutoModel)
_AUTO_CLASSES[Seq2SeqTransformer] = AutoModelForSeq2SeqLM
_CLASSES = {kind.__name__: kind for model in _AUTO_CLASSES for kind in (model, model.config_class)}
globals().update(_CLASSES)
__all__ = sorted([*_CLASSES, "TabularModel"])

for _model, _auto_class in _AUTO_CLASSES.items():
    AutoConfig.register(_model.config_class.model_type, _model.config_class)
    _auto_class.register(_model.config_class, _model)


def load_tabular(folder: Path, layout: dict[str, Any]) -> TabularModel:
    model = load_whole(AutoModel, folder)
    if any(getattr(model.config, key, None) != value for key, value in layout.items()):
        raise InputError(f"In {folder}, the weights and the vocabularies are of different models. Copy it whole again.")
    return model
