"""The tabular models. Importing this package lets `transformers.AutoModel` load their folders."""

from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel

from scarabs.errors import InputError
from scarabs.models.base import TabularModel
from scarabs.models.loading import load_whole
from scarabs.zoo import ZOO

MODELS: dict[str, type[TabularModel]] = {
    name: getattr(import_module(f"{__name__}.{name}"), entry.model) for name, entry in ZOO.items()
}
_CLASSES = {kind.__name__: kind for model in MODELS.values() for kind in (model, model.config_class)}
globals().update(_CLASSES)
__all__ = sorted(_CLASSES)

for _model in MODELS.values():
    AutoConfig.register(_model.config_class.model_type, _model.config_class)
    AutoModel.register(_model.config_class, _model)


def load_tabular(folder: Path, layout: dict[str, Any]) -> TabularModel:
    model = load_whole(AutoModel, folder)
    if any(getattr(model.config, key, None) != value for key, value in layout.items()):
        raise InputError(f"In {folder}, the weights and the vocabularies are of different models. Copy it whole again.")
    return model
