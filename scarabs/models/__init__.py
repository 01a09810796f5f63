"""The tabular models. Importing this package lets `transformers.AutoModel` load their folders."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel

from scarabs.errors import InputError
from scarabs.models.base import TabularModel
from scarabs.models.dcnv2 import DCNv2, DCNv2Config
from scarabs.models.deepfm import DeepFM, DeepFMConfig
from scarabs.models.dnn import DNN, DNNConfig
from scarabs.models.loading import load_whole
from scarabs.zoo import MODEL_TYPE_PREFIX

__all__ = ["DNN", "DCNv2", "DCNv2Config", "DNNConfig", "DeepFM", "DeepFMConfig"]

MODELS: dict[str, type[TabularModel]] = {}

for _model in (DNN, DeepFM, DCNv2):
    MODELS[_model.config_class.model_type.removeprefix(MODEL_TYPE_PREFIX)] = _model
    AutoConfig.register(_model.config_class.model_type, _model.config_class)
    AutoModel.register(_model.config_class, _model)


def load_tabular(folder: Path, layout: dict[str, Any]) -> TabularModel:
    model = load_whole(AutoModel, folder)
    if any(getattr(model.config, key, None) != value for key, value in layout.items()):
        raise InputError(f"In {folder}, the weights and the vocabularies are of different models. Copy it whole again.")
    return model
