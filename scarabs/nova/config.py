"""The base of the 0.1.2 configs: a model's settings, and its features with their vocabularies."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field
from transformers import PreTrainedConfig

from scarabs.core.errors import InputError, listed
from scarabs.core.settings.base import Count, Names, NonNegative, Rate, Settings, parse
from scarabs.core.storage import Place
from scarabs.nova.config_file import CONFIG_FILE, FORMAT_VERSION, read_config
from scarabs.nova.features import has_old_encoding
from scarabs.nova.log import logger

# What transformers writes into any config.json. None of it bears on these models.
_GENERIC = {"architectures", "model_type", "transformers_version", "torch_dtype", "dtype", "format_version"}
_GENERIC |= {"_name_or_path", "_attn_implementation_autoset", "return_dict", "label2id", "problem_type"}
_GENERIC |= {"checksums"}  # ours, which a program passes on if it reads the file itself


class Keys(Settings):
    features: Any = None
    label_names: Annotated[Names, Field(min_length=1)] = Field(["label"])
    regularizer: NonNegative = 5e-6


class MlpKeys(Keys):
    batch_norm: bool = False
    dropout_rates: Rate = 0.0


class DeepKeys(MlpKeys):
    embedding_dim: Count = 8
    dnn_hidden_units: list[Count] = Field([64, 64, 64])


class RegularisedKeys(MlpKeys):
    embedding_dim: Count = 8
    regularizer: NonNegative = 1e-3
    dropout_rates: Rate = 0.1


def must_divide(heads: int, what: str, size: int) -> None:
    if size % heads:
        raise InputError(f"num_heads is {heads}, which does not divide {what} ({size}). Change one.")


class NovaConfig(PreTrainedConfig):
    """A subclass lists its keys and their defaults in `settings`. This class itself keeps any key."""

    settings: ClassVar[type[Keys] | None] = None
    features: Any = None

    def __post_init__(self, **given: Any) -> None:
        features, classes = self.features, {"id2label": self.id2label} if self.id2label else {}
        super().__post_init__()
        given = {key: value for key, value in given.items() if key not in _GENERIC} | classes | {"features": features}
        if self.settings is not None:
            is_old = isinstance(features, Mapping) and has_old_encoding(features)
            if is_old and (odd := given.keys() - self.settings.model_fields.keys()):
                logger.warning(f"🔔 {self.model_type} has no setting {listed(sorted(odd))}, and 0.1.2 ignored it too")
                given = {key: value for key, value in given.items() if key not in odd}
            given = dict(parse(self.settings, given))
        self._own = list(given)
        # Not through the base class, which would drop EDCN's `temperature` as a setting of text generation.
        for key, value in given.items():
            setattr(self, key, value)

    def checked(self) -> Any:
        """The settings as they stand now, since a program may assign to them."""
        return parse(self.settings or Keys, {key: getattr(self, key) for key in self._own})

    @classmethod
    def from_pretrained(cls, location: str | os.PathLike[str], **changes: Any) -> Self:
        """Read a config.json, or the one in a folder."""
        keys = read_config(Place.of(location))
        try:
            return cls(**keys | changes)
        except InputError as error:
            raise InputError(f"{os.fspath(location)}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        named = self.model_type or (self.architectures or [""])[0]
        head = {"format_version": FORMAT_VERSION, "architectures": [named], "model_type": named}
        return head | {key: getattr(self, key) for key in sorted(self._own, key=lambda key: (key == "features", key))}

    def to_json_string(self, use_diff: bool = True) -> str:
        # Unsorted, since the order of an old model's features is the order of its weights.
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        (Place.of(save_directory) / CONFIG_FILE).write_json(self.to_dict())
