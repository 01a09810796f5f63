"""Taking users' registered code to Ray's workers, which may have neither its files nor its notebook."""

import pickle
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from ray import cloudpickle

import scarabs
from scarabs import plugins
from scarabs.errors import InputError
from scarabs.job import Job


def send_by_value() -> None:
    """The modules that registered something, and those in their folders. Installed ones are on every node."""
    files = {name: Path(text) for name, module in list(sys.modules.items()) if (text := _file_of(module))}
    installed = [Path(path) for path in (*sysconfig.get_paths().values(), *scarabs.__path__)]
    own = {name: file for name, file in files.items() if not any(map(file.is_relative_to, installed))}
    folders = {own[owner.__module__].parent for owner in plugins.owners() if owner.__module__ in own}
    for name, file in own.items():
        if any(map(file.is_relative_to, folders)) and "site-packages" not in file.parts:
            cloudpickle.register_pickle_by_value(sys.modules[name])


def _file_of(module: object) -> str | None:
    return vars(module).get("__file__") if isinstance(module, ModuleType) else None


def bundle(job: Job) -> bytes:
    used = (
        {name: task for name, task in plugins.TASKS.items() if name == job.task},
        plugins.MODELS if job.needs_code or job.starts_from_folder else {},
        {name: plugins.METRICS[name] for name in job.train.metrics},
        {name: plugins.CALLBACKS[name] for name in job.train.callbacks},
    )
    try:
        return cloudpickle.dumps((job.code, *used))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"Your registered code cannot be sent to the workers: {error}. Create that object inside a method."
        ) from None


def install(bundled: bytes) -> None:
    files, tasks, models, metrics, callbacks = pickle.loads(bundled)  # from this run's driver, never from a file
    plugins.IMPORTED.update(files)
    plugins.TASKS.update(tasks)
    plugins.METRICS.update(metrics)
    plugins.CALLBACKS.update(callbacks)
    for name, (model, settings) in models.items():
        sys.modules.setdefault(model.__module__, ModuleType(model.__module__))  # transformers looks there
        plugins.register_model(name, **settings)(model)
