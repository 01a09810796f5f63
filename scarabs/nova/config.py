"""The config of a class: its keys, and its features with their vocabularies."""

import os
import re
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, ClassVar, Self

from scarabs.core.errors import InputError, check_version, listed, quoted, suggestion
from scarabs.core.settings.base import as_list
from scarabs.core.storage import Place
from scarabs.core.zoo import MODEL_TYPE_PREFIX, complete_config, ineffective_settings
from scarabs.nova.classes import CLASSES, COMMON, zoo_keys, zoo_settings
from scarabs.nova.features import are_of_first_release, features_of
from scarabs.nova.log import logger
from scarabs.training.tasks.loading import load_task

FORMAT_VERSION = 1  # 0.1.2 wrote none
KEYS_FILE = "nova.json"  # in a model's folder: its class and keys, which the zoo's config.json cannot tell
# What transformers and earlier releases wrote into a config.json. None of it bears on the model.
_GENERIC = {"architectures", "model_type", "transformers_version", "torch_dtype", "dtype", "format_version"}
_GENERIC |= {"_name_or_path", "_attn_implementation_autoset", "return_dict", "label2id", "problem_type", "checksums"}


def read_keys(place: Place) -> dict[str, Any]:
    """Of a config.json, or of the one in a folder."""
    file = place / "config.json" if place.is_folder() else place
    try:
        keys = file.read_json()
    except FileNotFoundError:
        raise InputError(f"{file} does not exist. Name a config.json, or the folder that holds it.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file} as JSON: {error}. Correct or restore it.") from None
    if not isinstance(keys, dict):
        raise InputError(f"{file} must hold one JSON object, with the model's settings and `features`.")
    check_version(keys.get("format_version", FORMAT_VERSION), FORMAT_VERSION, file)
    return keys


class PretrainedConfig(SimpleNamespace):
    """A subclass takes the keys in its row of `CLASSES`. This class itself keeps any key."""

    model_type: ClassVar[str] = ""

    def __init__(self, **given: Any) -> None:
        keys = {key: value for key, value in given.items() if key not in _GENERIC}
        if not self.model_type:
            super().__init__(**keys)
            return
        defaults = deepcopy(COMMON | CLASSES[self.model_type].defaults)
        if unknown := [key for key in keys if key not in defaults]:
            if not are_of_first_release(keys.get("features")):
                raise InputError(f"Unknown key {quoted(unknown[0])}. {suggestion(unknown[0], defaults, 'keys')}")
            logger.warning(f"{self.model_type} has no setting {listed(unknown)}, and 0.1.2 ignored it too")
        super().__init__(**{key: keys.get(key, default) for key, default in defaults.items()})
        self.zoo_config()

    @property
    def zoo_name(self) -> str:
        return CLASSES[self.model_type].zoo

    def zoo_config(self) -> dict[str, Any]:
        """The job's `model.config`, from the keys as they stand now, since a program may assign to them."""
        try:
            config = complete_config(self.zoo_name, zoo_settings(self.model_type, vars(self)))
        except InputError as error:
            raise self.in_own_words(error) from None
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(f"The config of {self.model_type} has a key with a wrong value: {error}.") from None
        unread = ineffective_settings(self.zoo_name, config)
        return {key: value for key, value in config.items() if key not in unread}

    def in_own_words(self, error: InputError) -> InputError:
        """With this config's names for the zoo's settings."""
        names = {new: key for key, new in zoo_keys(self.model_type).items()}
        return InputError(re.sub(r"model\.config\.(\w+)", lambda found: names.get(found[1], found[1]), str(error)))

    @property
    def label(self) -> str:
        if not (names := as_list(getattr(self, "label_name", None) or self.label_names)):
            raise InputError("The config's label_names is empty. Name the column to predict.")
        return str(names[0])

    def classes(self) -> list[str]:
        """For a classifier: each class's name in `id2label`, or else its number."""
        if not hasattr(self, "id2label"):
            return []
        names = {str(number): name for number, name in (self.id2label or {}).items()}
        numbers = [str(number) for number in range(self.num_labels or len(names) or 2)]
        if len(numbers) < 2 or (names and names.keys() != set(numbers)):
            raise InputError("id2label must name each class from 0 to num_labels - 1, and there must be two or more.")
        return [names.get(number, number).removeprefix("LABEL_") for number in numbers]

    @classmethod
    def from_pretrained(cls, location: str | os.PathLike[str], **changes: Any) -> Self:
        """Read a config.json, or the one in a folder."""
        place = Place.of(location)
        keys = read_keys(place)
        try:
            if str(keys.get("model_type")).startswith(MODEL_TYPE_PREFIX):
                keys = cls._keys_of_trained(place if place.is_folder() else place.parent, keys)
            return cls(**keys | changes)
        except InputError as error:
            raise InputError(f"{os.fspath(location)}: {error}") from None

    @classmethod
    def _keys_of_trained(cls, folder: Place, zoo_config: dict[str, Any]) -> dict[str, Any]:
        encoder: Any = load_task(folder).encoder
        if (folder / KEYS_FILE).exists():
            keys = read_keys(folder / KEYS_FILE)
        else:  # a job has trained it further
            names = zoo_keys(cls.model_type) if cls.model_type else {}
            keys = {key: zoo_config[new] for key, new in names.items() if zoo_config.get(new) is not None}
        return keys | {"features": features_of(encoder.features), "label_names": encoder.label_columns()}

    def to_dict(self) -> dict[str, Any]:
        head = {"format_version": FORMAT_VERSION, "architectures": [self.model_type], "model_type": self.model_type}
        return head | vars(self)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        (Place.of(save_directory) / "config.json").write_json(self.to_dict())

    def save_keys(self, folder: Place) -> None:
        (folder / KEYS_FILE).write_json({key: value for key, value in self.to_dict().items() if key != "features"})
