"""Finding a model's folder, and the fitted task in it."""

import json
import os
from contextlib import suppress
from importlib import import_module

from scarabs.core import checksums, plugins
from scarabs.core.errors import InputError, check_version, quoted
from scarabs.core.storage import Place
from scarabs.core.task_registry import TASKS, new_task
from scarabs.training.model_folder import PREPROCESSING_FILE
from scarabs.training.tasks.task import FORMAT_VERSION, Task


def is_in_old_format(folder: Place) -> bool:
    """0.1.2, and 0.2.0 for the models of `scarabs.nova`, kept the features and their vocabularies in config.json."""
    with suppress(OSError, ValueError, AttributeError):
        return isinstance((folder / "config.json").read_json().get("features"), dict)
    return False


def find_model(location: str | os.PathLike[str]) -> Place:
    """A model or checkpoint folder. A run's folder stands for its model, and one in an old format for a converted copy.

    Its files are checked, except for weights in an object store, which are checked once they have been downloaded.
    """
    folder = Place.of(location)
    candidates = [folder, folder / "model"] if folder.is_folder() else []
    for candidate in candidates:
        # A program's own config.json has `features` too, and may lie beside its `model` folder.
        has_weights = any((candidate / name).exists() for name in ("model.safetensors", "pytorch_model.bin"))
        if has_weights and is_in_old_format(candidate):
            return import_module("scarabs.nova.conversion").converted_folder(candidate)  # which lies above training
        if (candidate / PREPROCESSING_FILE).exists() or (candidate / checksums.CHECKSUMS_FILE).exists():
            with suppress(OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):  # damage is named below
                file = candidate / PREPROCESSING_FILE
                check_version(file.read_json()["format_version"], FORMAT_VERSION, file)
            checksums.verify(candidate, with_weights=candidate.is_local)
            return candidate
    problem = f"has no {PREPROCESSING_FILE}, so it is not a scarabs model" if folder.exists() else "does not exist"
    raise InputError(f"{folder} {problem}. Name the 'model' folder of a finished run, or one of its checkpoints.")


def load_task(folder: Place) -> Task:
    file = folder / PREPROCESSING_FILE
    try:
        described = file.read_json()
        check_version(described["format_version"], FORMAT_VERSION, file)
        for name in described.get("needs_code", ()):
            if name not in plugins.TASKS | plugins.MODELS:
                raise InputError(
                    f"{folder} needs the code that registers {quoted(name)}. Import it, or pass code=FILE."
                )
        if described["task"] == "nova":  # a checkpoint of a job that 0.2.0 began from a model of 0.1.2
            raise InputError(f"The run of {folder} cannot continue. Start a new one, with that folder as model.name.")
        if described["task"] not in (*TASKS, *plugins.TASKS):
            raise InputError(f"{folder} is for the task {described['task']!r}. Upgrade scarabs to open it.")
        return new_task(described["task"]).restored(described, folder)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The preprocessing in {folder} is damaged: {error}. Copy the whole folder again.") from None
