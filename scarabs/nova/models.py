"""The 30 classes and their configs. Each pair is also in a module of its own, such as `ctr_with_dnn`."""

import sys
from types import ModuleType
from typing import Any

from scarabs.nova.classes import CLASSES
from scarabs.nova.config import PretrainedConfig
from scarabs.nova.model import NovaModel

MODEL_CLASSES: dict[str, Any] = {}
__all__ = [name + suffix for name in CLASSES for suffix in ("", "Config")]

for _name in CLASSES:
    _short_name = _name.lower().replace("with", "_with_")
    _module = sys.modules[f"{__name__}.{_short_name}"] = ModuleType(f"{__name__}.{_short_name}")
    _config = type(f"{_name}Config", (PretrainedConfig,), {"model_type": _name, "__module__": __name__})
    MODEL_CLASSES[_name] = type(_name, (NovaModel,), {"config_class": _config, "__module__": __name__})
    _pair = {_name: MODEL_CLASSES[_name], _config.__name__: _config}
    vars(_module).update(_pair)
    globals().update(_pair | {_short_name: _module})
