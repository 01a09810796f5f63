"""A config.json of the 0.1.2 kind, read without importing torch."""

import json
from importlib import import_module
from typing import TYPE_CHECKING, Any

from scarabs.core.checksums import checksum, file_checksum
from scarabs.core.errors import InputError, check_version, quoted
from scarabs.core.storage import Place

if TYPE_CHECKING:
    from scarabs.nova.models.base import NovaModel

FORMAT_VERSION = 1  # 0.1.2 wrote none
CONFIG_FILE = "config.json"
_CHECKSUMS = "checksums"
_RANKING = "AFM AFN AOANet AutoInt DCN DCNV2 DESTINE DNN DSSM DeepFM DeepIM EDCN FFM FM FMFM FWFM FiBiNET FinalMLP"
_RANKING += " FinalNet HOFM LR MaskNet NFM PNN SAM WideDeep XDeepFM"
CLASSIFIER = "ClassificationWithDNN"
MODEL_NAMES = (*(f"CtrWith{name}" for name in _RANKING.split()), CLASSIFIER, "RecallWithDCL", "RecallWithDSSM")


def read_config(place: Place) -> dict[str, Any]:
    """Without the checksums, which hold only for the folder that they were saved in."""
    return {key: value for key, value in _read_whole(place).items() if key != _CHECKSUMS}


def with_checksums(keys: dict[str, Any], weights: bytes) -> dict[str, Any]:
    """They lie in the config, so that a folder has the files of 0.1.2. The settings stay free to edit."""
    return keys | {_CHECKSUMS: {"weights": checksum(weights), "vocabularies": _checksum_of_vocabularies(keys)}}


def check_saved_together(folder: Place, weights: Place) -> None:
    keys = _read_whole(folder)
    if not isinstance(stored := keys.get(_CHECKSUMS), dict):
        return
    if stored.get("weights") != file_checksum(weights):
        problem = f"{weights} is damaged, or belongs to another model"
    elif stored.get("vocabularies") != _checksum_of_vocabularies(keys):
        problem = f"The vocabularies in {folder / CONFIG_FILE} are not those that its weights were saved with"
    else:
        return
    raise InputError(
        f"{problem}. Copy the whole folder again. If you changed it on purpose, delete {_CHECKSUMS!r} from its "
        f"{CONFIG_FILE}."
    )


def _checksum_of_vocabularies(keys: dict[str, Any]) -> str:
    vocabularies = {name: entry.get("vocab") for name, entry in keys["features"].items()}
    return checksum(json.dumps(vocabularies, sort_keys=True).encode())


def _read_whole(place: Place) -> dict[str, Any]:
    file = place / CONFIG_FILE if place.is_folder() else place
    try:
        keys = file.read_json()
    except FileNotFoundError:
        raise InputError(f"{file} does not exist. Name a {CONFIG_FILE}, or the folder that holds it.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file} as JSON: {error}. Correct or restore it.") from None
    if not isinstance(keys, dict):
        raise InputError(f"{file} must hold one JSON object, with the model's settings and `features`.")
    check_version(keys.get("format_version", FORMAT_VERSION), FORMAT_VERSION, file)
    return keys


def model_name(keys: dict[str, Any], folder: Place) -> str:
    """`model_type` cannot tell, since 0.1.2 saved FiBiNET under the type of NFM."""
    named = keys.get("architectures") or [keys.get("model_type")]
    if named[0] not in MODEL_NAMES:
        raise InputError(f"{folder} holds a {quoted(named[0])}, which is none of the models of scarabs 0.1.2.")
    return named[0]


def module_name(model: str) -> str:
    return f"scarabs.nova.models.{model.lower().replace('with', '_with_')}"


def model_class(name: str) -> "type[NovaModel]":
    return getattr(import_module(module_name(name)), name)
