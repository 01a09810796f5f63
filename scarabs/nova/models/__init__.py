"""The models of scarabs 0.1.2, each beside its config in a module of its own."""

from importlib import import_module
from typing import Any

from scarabs.nova.config_file import MODEL_NAMES, module_name

__all__ = [name + suffix for name in MODEL_NAMES for suffix in ("", "Config")]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'scarabs.nova.models' has no attribute {name!r}")
    return getattr(import_module(module_name(name.removesuffix("Config"))), name)
