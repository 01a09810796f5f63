"""A folder that 0.1.2 wrote, or 0.2.0 through this package, as a model folder of today. The original is only read."""

import atexit
import shutil
import tempfile
from functools import cache

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from scarabs.core import checksums
from scarabs.core.errors import InputError, disk_errors, quoted
from scarabs.core.storage import Place
from scarabs.nova.config import KEYS_FILE, read_keys
from scarabs.nova.model import NovaModel
from scarabs.nova.models import MODEL_CLASSES


def converted_folder(folder: Place) -> Place:
    """A temporary one, which lasts as long as this process."""
    config, weights = folder / "config.json", folder / "model.safetensors"
    if not weights.exists():
        raise InputError(f"{folder} has no {weights.name}. Pickles are never loaded: convert them to safetensors.")
    checksums.verify(folder)
    target = _scratch() / (checksums.file_checksum(config) + checksums.file_checksum(weights)) / folder.name
    if not (target / KEYS_FILE).exists():  # which is written last
        with torch.random.fork_rng([]), disk_errors(target):
            _read_model(folder).save_pretrained(target.path)
    return target


@cache
def _scratch() -> Place:
    path = tempfile.mkdtemp(prefix="scarabs-converted-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Place.of(path)


def _read_model(folder: Place) -> NovaModel:
    keys = read_keys(folder)
    name = str((keys.get("architectures") or [keys.get("model_type")])[0])  # 0.1.2 saved FiBiNET with NFM's type
    if name not in MODEL_CLASSES:
        raise InputError(f"{folder} holds a {quoted(name)}, which is none of the models of scarabs 0.1.2.")
    try:
        model = MODEL_CLASSES[name](MODEL_CLASSES[name].config_class(**keys))
        model.load_state_dict(load((folder / "model.safetensors").read_bytes()))
    except SafetensorError as error:
        raise InputError(f"{folder / 'model.safetensors'} is damaged: {error}. Copy it again.") from None
    except InputError as error:
        raise InputError(f"{folder} holds a {name}. {error}") from None
    return model
