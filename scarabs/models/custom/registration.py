"""Entering a user's model beside ours, and among transformers' Auto classes."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from pydantic import create_model
from transformers import CONFIG_MAPPING, AutoConfig

from scarabs.core import plugins
from scarabs.core.errors import InputError, listed
from scarabs.core.zoo import ZOO
from scarabs.core.zoo.entry import Entry
from scarabs.core.zoo.settings import Mlp
from scarabs.models import add_tabular
from scarabs.models.base import TabularModel
from scarabs.models.custom.calls import Signature
from scarabs.models.custom.config import accept_fixed_entries, complete_config_class
from scarabs.models.custom.heads import OUTPUTS, for_auto_class
from scarabs.models.custom.weights import WEIGHTS_FILE, mismatched_weights, read_weights

T = TypeVar("T")
_FROM_PRETRAINED = vars(transformers.PreTrainedModel)["from_pretrained"].__func__
# Any other argument of `from_pretrained` asks for something that only transformers does.
_PLAIN_KEYS = {
    *("config", "dtype", "output_loading_info", "use_safetensors", "trust_remote_code", "revision"),
    *("local_files_only", "adapter_kwargs", "name_or_path", "_from_auto"),
}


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
    if issubclass(model, TabularModel):
        _add_tabular(name, model, settings)
    elif settings:
        raise InputError(f"The model {name} takes its settings from its config_class. Remove {listed(settings)} here.")
    else:
        _add_pretrained(name, model)


def _add_tabular(name: str, model: Any, settings: dict[str, Any]) -> None:
    fields: Any = {key: (Any if default is None else type(default), default) for key, default in settings.items()}
    ZOO[name] = Entry(model.__name__, "Your own", create_model(name, __base__=Mlp, **fields))
    add_tabular(name, model)


def _add_pretrained(name: str, model: Any) -> None:
    config, auto_names = _default_config(name, model), _auto_names(model)
    AutoConfig.register(name, model.config_class, exist_ok=True)
    if auto_names[0] not in OUTPUTS:  # such as a causal model, whose tasks use more of it than its forward
        getattr(transformers, auto_names[0]).register(model.config_class, model, exist_ok=True)
        return
    complete_config_class(config)
    if model.from_pretrained.__func__ is _FROM_PRETRAINED:
        model.from_pretrained = classmethod(_from_pretrained)
    for auto_name in auto_names:
        getattr(transformers, auto_name).register(model.config_class, for_auto_class(model, auto_name), exist_ok=True)


def _default_config(name: str, model: Any) -> Any:
    config_class = model.config_class
    if config_class is None or config_class is transformers.PreTrainedConfig:
        raise InputError(f"The model {name} needs a config_class: a subclass of PreTrainedConfig with its settings.")
    if config_class.model_type not in ("", name):
        raise InputError(
            f"The model {name} has a config whose model_type is {config_class.model_type!r}. Make the two the same."
        )
    config_class.model_type = name
    try:
        accept_fixed_entries(config_class)
        config = config_class.from_dict(config_class().to_dict())
    except TypeError as error:
        raise InputError(
            f"The config of the model {name} cannot be made and read back: {error}. Give each of its settings a "
            "default, and pass **kwargs on to PreTrainedConfig."
        ) from None
    if isinstance(model._tied_weights_keys, list) and getattr(config, "tie_word_embeddings", False):
        raise InputError(
            f"The model {name} has a list as _tied_weights_keys, and transformers 5 takes a dict such as "
            "{'lm_head.weight': 'embedding.weight'}. Write that, or remove it and tie the weights in __init__."
        )
    return config


def _auto_names(model: Any) -> list[str]:
    """Those of the Auto classes that may build it. Where nothing tells, a task's trial pass finds out if it fits."""
    head = re.search(r"For([A-Z]\w+)$", model.__name__.replace("ConditionalGeneration", "Seq2SeqLM"))
    if head and hasattr(transformers, f"AutoModelFor{head[1]}"):
        return [f"AutoModelFor{head[1]}"]
    if Signature(model).name_for("decoder_input_ids"):
        return ["AutoModelForSeq2SeqLM"]
    return list(OUTPUTS)


def _from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **keys: Any) -> Any:
    """transformers builds a model without memory, which loses its unsaved buffers and ties, and needs `post_init`.

    So a folder with exactly this model's weights is read into a model that is built as for training.
    """
    folder = Path(pretrained_model_name_or_path or "")
    given = {key for key, value in keys.items() if value}
    given |= (keys.get("adapter_kwargs") or {}).keys() - {"revision"}
    if not arguments and given <= _PLAIN_KEYS and pretrained_model_name_or_path and (folder / WEIGHTS_FILE).is_file():
        config = copy.deepcopy(keys.get("config")) or cls.config_class.from_pretrained(folder)
        model = cls(config).eval()
        if not mismatched_weights(model, folder):
            if isinstance(dtype := keys.get("dtype"), torch.dtype):
                model.to(dtype)
            read_weights(model, folder)
            if model.can_generate() and (folder / "generation_config.json").exists():
                model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
            report: dict[str, list[str]] = {key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys")}
            return (model, report) if keys.get("output_loading_info") else model
        if not hasattr(model, "all_tied_weights_keys"):
            raise InputError(
                f"The weights in {folder} do not fit the {cls.__name__} that your code builds now: "
                f"{listed(mismatched_weights(model, folder), 3)}. Use the code that it was trained with."
            )
    return _FROM_PRETRAINED(cls, pretrained_model_name_or_path, *arguments, **keys)
